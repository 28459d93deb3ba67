"""From a config to a network, an optimizer and a training step."""

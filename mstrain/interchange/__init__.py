"""Importing and exporting weights and graphs: safetensors, MindSpore's `.ckpt`, timm and ONNX."""

from mstrain.interchange.checkpoints import load_checkpoint, load_param_into_net, save_checkpoint
from mstrain.interchange.weights import load_weights
from mstrain.system.hub import is_hub_name

__all__ = [
    "is_hub_name",
    "load_checkpoint",
    "load_param_into_net",
    "load_weights",
    "save_checkpoint",
]

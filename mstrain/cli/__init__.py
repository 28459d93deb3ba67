"""The command line."""

from mstrain.cli import commands, comparing, finished, generating, starting, tuning
from mstrain.cli.program import main

__all__ = ["commands", "comparing", "finished", "generating", "main", "starting", "tuning"]

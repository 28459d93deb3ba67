"""The command line."""

from mstrain.cli import commands, comparing, finished, tuning
from mstrain.cli.program import main

__all__ = ["commands", "comparing", "finished", "main", "tuning"]

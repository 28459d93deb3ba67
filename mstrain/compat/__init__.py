"""Run programs that import `mindspore` on mstrain."""

from mstrain.compat.importer import as_mindspore, mindspore_on_demand

__all__ = ["as_mindspore", "mindspore_on_demand"]

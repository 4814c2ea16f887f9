"""`mh.save` and `mh.load`: a model and its optimizers in one atomic checkpoint."""

from manyhot.saving.checkpoint import load, save

__all__ = ["load", "save"]

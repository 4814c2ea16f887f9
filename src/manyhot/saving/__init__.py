"""`mh.save` and `mh.load`: a model and its optimizers in one atomic checkpoint.

Tables pass through in parts of bounded size. All else becomes JSON and arrays, so that loading
runs no code.
"""

from manyhot.saving.loading import load, unpack
from manyhot.saving.writing import packed, save

__all__ = ["load", "packed", "save", "unpack"]

"""Where the classes are that pickles of format version 1 name.

A pickle names each class by its module, so those module names are part of what users saved.
"""

import functools
import sys
from importlib import import_module
from types import ModuleType
from typing import Any

_ESTIMATOR_PARTS = "manyhot.serving.pickles_version_1"
# A module of version 1, and the module that has its pickled names now.
_MOVED = {
    "manyhot.api.estimator": "manyhot.estimators",
    "manyhot.api.model": _ESTIMATOR_PARTS,
    "manyhot.api.predictor": _ESTIMATOR_PARTS,
    "manyhot.data.schema": _ESTIMATOR_PARTS,
    "manyhot.deep": "manyhot.models.deep",
    "manyhot.deep.layers": "manyhot.models.deep.layers",
    "manyhot.deep.models": "manyhot.models.deep.networks",
    "manyhot.deep.scorer": _ESTIMATOR_PARTS,
    "manyhot.online.scorer": _ESTIMATOR_PARTS,
}


def register_pickled_modules() -> None:
    """Let `pickle` import the old modules. Each loads its successor only once a name is asked."""
    for old, new in _MOVED.items():
        module = ModuleType(old)
        vars(module)["__getattr__"] = functools.partial(_find, new)
        sys.modules[old] = module


def _find(module: str, name: str) -> Any:
    # Tools that go through all loaded modules ask each for __file__ and the like.
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(import_module(module), name)

"""Learning from features too many to list."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from manyhot.extras import needing
from manyhot.pickled import register_pickled_modules

if TYPE_CHECKING:
    from manyhot.estimators import Classifier as Classifier
    from manyhot.estimators import Regressor as Regressor
    from manyhot.estimators.recommender import Recommender as Recommender
    from manyhot.frozen import freeze as freeze
    from manyhot.nn.hashing import hash_ids as hash_ids
    from manyhot.nn.parameter import split_parameters as split_parameters
    from manyhot.ops.attention import csr_attention as csr_attention
    from manyhot.ops.ftrl import sparse_apply_ftrl as sparse_apply_ftrl
    from manyhot.ops.fun_hash import fun_hash as fun_hash
    from manyhot.ops.fuse import fuse as fuse
    from manyhot.ops.fuse import rows as rows
    from manyhot.ops.pooling import pool as pool
    from manyhot.ops.softmax import csr_softmax as csr_softmax
    from manyhot.ops.softmax import sparse_matrix_softmax as sparse_matrix_softmax
    from manyhot.ragged import Ragged as Ragged
    from manyhot.saving import load as load
    from manyhot.saving import save as save
    from manyhot.table.entry import CountFilterEntry as CountFilterEntry
    from manyhot.table.entry import Entry as Entry
    from manyhot.table.entry import ProbabilityEntry as ProbabilityEntry

# Names load on first use: torch takes seconds to import, and the command line does without it.
_WITHOUT_TORCH = {
    "Classifier": "manyhot.estimators",
    "Regressor": "manyhot.estimators",
    "Recommender": "manyhot.estimators.recommender",
    "CountFilterEntry": "manyhot.table.entry",
    "Entry": "manyhot.table.entry",
    "ProbabilityEntry": "manyhot.table.entry",
}
_HOMES = _WITHOUT_TORCH | {
    "Ragged": "manyhot.ragged",
    "csr_attention": "manyhot.ops.attention",
    "csr_softmax": "manyhot.ops.softmax",
    "fun_hash": "manyhot.ops.fun_hash",
    "fuse": "manyhot.ops.fuse",
    "pool": "manyhot.ops.pooling",
    "rows": "manyhot.ops.fuse",
    "sparse_apply_ftrl": "manyhot.ops.ftrl",
    "sparse_matrix_softmax": "manyhot.ops.softmax",
    "freeze": "manyhot.frozen",
    "hash_ids": "manyhot.nn.hashing",
    "load": "manyhot.saving",
    "save": "manyhot.saving",
    "split_parameters": "manyhot.nn.parameter",
}
_SUBPACKAGES = {
    "deep": "manyhot.models.deep",
    "distributed": "manyhot.distributed",
    "lightning": "manyhot.lightning",
    "nn": "manyhot.nn",
    "optim": "manyhot.optim",
}

register_pickled_modules()


def __getattr__(name: str) -> Any:
    if name not in _HOMES and name not in _SUBPACKAGES:
        raise AttributeError(f"module 'manyhot' has no attribute {name!r}")
    with needing("torch"), needing("lightning"):
        if name in _SUBPACKAGES:
            return import_module(_SUBPACKAGES[name])
        value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    """Only what can be imported, since `help` and other tools get every name that is listed."""
    if find_spec("torch") is None:
        return sorted(_WITHOUT_TORCH)
    names = {*_HOMES, *_SUBPACKAGES}
    if find_spec("lightning") is None:
        names.remove("lightning")
    return sorted(names)

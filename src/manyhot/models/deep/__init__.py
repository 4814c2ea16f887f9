"""Deep click models: ordinary `nn.Module`s on growing tables, and how `manyhot train` fits them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from manyhot.extras import needing

if TYPE_CHECKING:
    from manyhot.models.deep.networks import DCN, DIN, FM, DeepFM

__all__ = ["DCN", "DIN", "FM", "DeepFM"]


def __getattr__(name: str) -> Any:
    # The models load on first use, since the scorer beside them does without torch.
    if name not in __all__:
        raise AttributeError(f"module 'manyhot.deep' has no attribute {name!r}")
    with needing("torch"):
        return getattr(import_module("manyhot.models.deep.networks"), name)

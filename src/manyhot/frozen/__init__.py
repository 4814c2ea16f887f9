"""`mh.freeze`: a model's tables as plain tensors and plain torch operations, for export."""

from manyhot.frozen.layers import freeze

__all__ = ["freeze"]

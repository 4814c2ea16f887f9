"""Make the two defaults for padding agree."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyhot.data.kernels.values import EMPTY_ID

# What `hash_ids` gives a missing value.
MISSING_ID = int(EMPTY_ID.view(np.int64))


def with_one_padding(ids: Any, padding_id: int | None, fields: int | None) -> Any:
    """The input of a layer, with the zeros of `Ragged.to_padded` as the padding of hashed IDs.

    No value hashes to 0, so it is free to be padding in a table that pads with MISSING_ID. Input
    without an axis of length has not been padded, and stays as it is.
    """
    if padding_id != MISSING_ID or not isinstance(ids, Tensor) or ids.dtype != torch.int64:
        return ids
    has_length = ids.dim() > (1 if fields is None else 2)
    return ids.masked_fill(ids == 0, MISSING_ID) if has_length else ids

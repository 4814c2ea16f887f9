"""A `state_dict` as JSON and arrays, and back."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyhot.arrays import Array
from manyhot.nn.dtensor import gathered

_SEQUENCES = {"list": list, "tuple": tuple, "set": set}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
_PLAIN = (torch.float16, torch.float32, torch.float64, torch.bool, torch.int8, *_BITS.values())


def encode(value: Any, arrays: dict[str, Array], path: str) -> Any:
    """JSON for `value`. Its tensors are added to `arrays`, under their paths."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        if value.layout != torch.strided:
            layout = str(value.layout).removeprefix("torch.")
            return {"sparse": [layout, _encode_sparse(value, arrays, path)]}
        name = path if path not in arrays else f"{path}#{len(arrays)}"
        tensor = gathered(value.detach()).cpu()
        if tensor.dtype not in _PLAIN:
            # NumPy lacks bfloat16 and its like, so their bits are stored.
            tensor = tensor.contiguous().view(-1).view(_BITS[tensor.itemsize])
        arrays[name] = tensor.numpy()
        return {"tensor": [name, str(value.dtype).removeprefix("torch."), list(value.shape)]}
    if isinstance(value, Mapping):
        items = [
            [encode(key, arrays, path), encode(item, arrays, f"{path}/{key}")]
            for key, item in value.items()
        ]
        return {"counter" if isinstance(value, Counter) else "dict": items}
    for kind, sequence in _SEQUENCES.items():
        if isinstance(value, sequence):
            return {kind: [encode(item, arrays, f"{path}/{i}") for i, item in enumerate(value)]}
    raise TypeError(
        f"cannot save {path}, a {type(value).__name__}, without pickle; a checkpoint may hold "
        "tensors, numbers, strings, None, and lists, tuples, sets and dicts of them"
    )


def decode(encoded: Any, arrays: Mapping[str, Array]) -> Any:
    if not isinstance(encoded, dict):
        return encoded
    ((kind, content),) = encoded.items()
    if kind == "float":
        return float(content)
    if kind == "tensor":
        name, dtype, shape = content
        return torch.from_numpy(arrays[name]).view(getattr(torch, dtype)).reshape(shape)
    if kind == "sparse":
        layout, parts = content
        tensor = torch.sparse_coo_tensor(*decode(parts, arrays), check_invariants=True).coalesce()
        return tensor.to_sparse(layout=getattr(torch, layout))
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode(item, arrays) for item in content)
    items = {decode(key, arrays): decode(item, arrays) for key, item in content}
    return Counter(items) if kind == "counter" else items


def _encode_sparse(tensor: Tensor, arrays: dict[str, Array], path: str) -> Any:
    entries = tensor.detach().to_sparse().coalesce()
    return encode((entries.indices(), entries.values(), tuple(entries.shape)), arrays, path)

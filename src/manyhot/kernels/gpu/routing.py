"""Send each ID to the rank that owns it, by the CPU's hash and in its keys."""

import torch
import triton.language as tl
from torch import Tensor

from manyhot.kernels.gpu.hashing import combine, scale_down, unsigned
from manyhot.kernels.gpu.jit import blocks, kernel, own_items, run

_BLOCK = 512


def find_owners(fields: Tensor, ids: Tensor, ranks: int) -> Tensor:
    owners = torch.empty_like(ids)
    run(_find_owners, blocks(len(ids), _BLOCK), fields, ids, len(ids), ranks, owners, _BLOCK)
    return owners


def join_keys(fields: Tensor, ids: Tensor, repeats: Tensor) -> Tensor:
    """The CPU's `KEY`s, each as a row of two int64."""
    return torch.stack([ids, repeats << 32 | fields], 1)


def split_keys(keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The fields, IDs and repeats that `join_keys` joined."""
    ids, rest = keys.T.contiguous()
    return (rest & 2**32 - 1).int(), ids, rest >> 32


@kernel("count", "ranks")
def _find_owners(
    fields: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    ranks: tl.tensor,
    owners: tl.tensor,
    size: tl.constexpr,
) -> None:
    i = own_items(size)
    live = i < count
    field = tl.load(fields + i, live, 0)
    bits = combine(combine(unsigned(field * 0), field), tl.load(ids + i, live, 0))
    tl.store(owners + i, scale_down(bits, ranks), live)

"""Send each ID to the rank that owns it, by the CPU's hash and in its keys."""

import torch
import triton.language as tl
from torch import Tensor

from manyhot.kernels.gpu.hashing import GOLDEN, combine, scale_down, unsigned
from manyhot.kernels.gpu.index import CLOCK, SEED
from manyhot.kernels.gpu.jit import blocks, inline, kernel, own_items, run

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
    owner = _owner(tl.load(fields + i, live, 0), tl.load(ids + i, live, 0), ranks)
    tl.store(owners + i, owner, live)


@inline
def _owner(field: tl.tensor, id_: tl.tensor, ranks: tl.tensor) -> tl.tensor:
    return scale_down(combine(combine(unsigned(field * 0), field), id_), ranks)


@inline
def noise_row(
    header: tl.tensor, fields: tl.tensor, ids: tl.tensor, live: tl.tensor, levels: tl.constexpr
) -> tl.tensor:
    """Where an ID's rounding noise starts at this step. `halves.noise_salt` has the salt."""
    salt = unsigned(tl.load(header + SEED)) + unsigned(tl.load(header + CLOCK)) * GOLDEN
    salted = unsigned(tl.load(ids, live, 0)) ^ (salt << 1 >> 1)
    return _owner(tl.load(fields, live, 0), salted, levels)

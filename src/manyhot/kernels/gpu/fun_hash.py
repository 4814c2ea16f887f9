"""Products with a matrix that is read out of a weight vector, by the hash of the CPU's kernels."""

import torch
import triton.language as tl
from torch import Tensor

from manyhot.kernels.gpu.hashing import GOLDEN, combine, mix, unsigned
from manyhot.kernels.gpu.jit import blocks, inline, kernel, own_items, run
from manyhot.kernels.gpu.segments import Tile, map_entries, reduce_rows, sum_columns

_BLOCK = 512
# In deterministic mode this many terms of the weights' gradient exist at a time.
_MOST_TERMS = 2**24


def fun_hash(
    values: Tensor,
    keys: Tensor,
    offsets: Tensor,
    weight: Tensor,
    alpha: Tensor,
    seed: int,
    block: int,
    out: Tensor,
) -> None:
    """out[row] = the row's sum of values[entry] * matrix[keys[entry]]."""
    states = _states(keys, seed, len(alpha))
    arguments = values, states, len(alpha), alpha, weight, len(weight), block
    reduce_rows(_scaled_row, arguments, offsets, len(keys), out)


def fun_hash_products(
    grad: Tensor, keys: Tensor, offsets: Tensor, weight: Tensor, seed: int, block: int, out: Tensor
) -> None:
    """out[entry, k] = dot(grad[row], the signed weights that hash k gives keys[entry])."""
    hashes, width = out.shape[1], grad.shape[1]
    arguments = grad, width, _states(keys, seed, hashes), hashes, weight, len(weight), block
    sum_columns(_product, arguments, offsets, width, 1.0, out)


def fun_hash_weight_gradient(
    grad: Tensor,
    values: Tensor,
    keys: Tensor,
    offsets: Tensor,
    alpha: Tensor,
    seed: int,
    block: int,
    out: Tensor,
) -> None:
    """Add the weights' gradient to `out`: atomically, or in deterministic mode by torch's sort."""
    width, hashes = grad.shape[1], len(alpha)
    states = _states(keys, seed, hashes)
    if not torch.are_deterministic_algorithms_enabled():
        arguments = grad, width, values, states, hashes, alpha, out, len(out), block
        map_entries(_deposit, arguments, offsets, out[:1].expand(len(keys), width), keep=False)
        return
    step = max(_MOST_TERMS // width, 1)
    for start in range(0, len(keys), step):
        shape = min(step, len(keys) - start), width
        slots, terms, shifted = keys.new_empty(shape), out.new_empty(shape), offsets - start
        for number in range(hashes):
            own = states[start : start + step, number].clone(memory_format=torch.contiguous_format)
            factors = values[start : start + step] * alpha[number]
            map_entries(
                _listed, (grad, width, factors, own, slots, len(out), block), shifted, terms
            )
            out.index_add_(0, slots.flatten(), terms.flatten())


def _states(keys: Tensor, seed: int, hashes: int) -> Tensor:
    states = keys.new_empty(len(keys), hashes)
    count = states.numel()
    run(_fill_states, blocks(count, _BLOCK), keys, states, count, hashes, seed, _BLOCK)
    return states


@kernel("count", "seed")
def _fill_states(
    keys: tl.tensor,
    states: tl.tensor,
    count: tl.tensor,
    hashes: tl.tensor,
    seed: tl.tensor,
    size: tl.constexpr,
) -> None:
    i = own_items(size)
    prefix = combine(combine(unsigned(i * 0), seed), i % hashes)
    state = combine(prefix, tl.load(keys + i // hashes, i < count, 0))
    tl.store(states + i, state.to(tl.int64), i < count)


@inline
def _slot(state: tl.tensor, output: tl.tensor, size: tl.tensor, block: tl.tensor) -> tl.tensor:
    bits, count = mix(state + unsigned(output // block + 1) * GOLDEN), unsigned(size)
    first = ((bits >> 32) * count + (((bits & 0xFFFFFFFF) * count) >> 32)) >> 32
    slot = first + unsigned(output % block)
    return tl.where(slot >= count, slot - count, slot).to(tl.int64)


@inline
def _signed(state: tl.tensor, output: tl.tensor, value: tl.tensor) -> tl.tensor:
    bits = mix(state - unsigned((output >> 6) + 1) * GOLDEN) >> unsigned(output & 63)
    return tl.where((bits & 1) != 0, value * -1.0, value)


@inline
def _fetch(
    at: Tile, state_at: tl.tensor, weight: tl.tensor, size: tl.tensor, block: tl.tensor
) -> tl.tensor:
    state = unsigned(tl.load(state_at, at.live, 0))
    value = tl.load(weight + _slot(state, at.column, size, block), at.mask, 0)
    return _signed(state, at.column, value)


@inline
def _scaled_row(
    at: Tile,
    values: tl.tensor,
    states: tl.tensor,
    hashes: tl.tensor,
    alpha: tl.tensor,
    weight: tl.tensor,
    size: tl.tensor,
    block: tl.tensor,
) -> tl.tensor:
    own = states + at.entry * hashes
    total = _fetch(at, own, weight, size, block) * tl.load(alpha)
    for number in range(1, hashes):
        total += _fetch(at, own + number, weight, size, block) * tl.load(alpha + number)
    return total * tl.load(values + at.entry, at.live, 0)


@inline
def _product(
    at: Tile,
    number: tl.tensor,
    grad: tl.tensor,
    width: tl.tensor,
    states: tl.tensor,
    hashes: tl.tensor,
    weight: tl.tensor,
    size: tl.tensor,
    block: tl.tensor,
) -> tl.tensor:
    incoming = tl.load(grad + at.row * width + at.column, at.mask, 0)
    return incoming * _fetch(at, states + at.entry * hashes + number, weight, size, block)


@inline
def _deposit(
    at: Tile,
    grad: tl.tensor,
    width: tl.tensor,
    values: tl.tensor,
    states: tl.tensor,
    hashes: tl.tensor,
    alpha: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    block: tl.tensor,
) -> tl.tensor:
    incoming = tl.load(grad + at.row * width + at.column, at.mask, 0)
    incoming *= tl.load(values + at.entry, at.live, 0)
    for number in range(hashes):
        state = unsigned(tl.load(states + at.entry * hashes + number, at.live, 0))
        term = _signed(state, at.column, incoming * tl.load(alpha + number))
        tl.atomic_add(out + _slot(state, at.column, size, block), term, at.mask, sem="relaxed")
    return incoming


@inline
def _listed(
    at: Tile,
    grad: tl.tensor,
    width: tl.tensor,
    factors: tl.tensor,
    states: tl.tensor,
    slots: tl.tensor,
    size: tl.tensor,
    block: tl.tensor,
) -> tl.tensor:
    """One hash's terms of the gradient. Their places go to `slots`."""
    state = unsigned(tl.load(states + at.entry, at.live, 0))
    tl.store(slots + at.entry * width + at.column, _slot(state, at.column, size, block), at.mask)
    incoming = tl.load(grad + at.row * width + at.column, at.mask, 0)
    return _signed(state, at.column, incoming * tl.load(factors + at.entry, at.live, 0))

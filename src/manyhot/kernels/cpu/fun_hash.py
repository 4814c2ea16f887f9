"""Products with a matrix that is read out of a weight vector by hashing.

The hash is part of the saved format, and docs/operators.md states it. For a key and a hash
number, `_state` starts two SplitMix64 streams: the rising one gives each block of outputs its
first slot, and the falling one gives the outputs their signs, 64 to a word.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler import parallel, simd
from manyhot.kernels.compiler.access import add_at, gather, lanes_for, prefetch_each, read, write
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.cpu.hashing import GOLDEN, combine, mix

_LOW_HALF, _HALF = np.uint64(2**32 - 1), np.uint64(32)
# Outputs are gathered this many at a time, unless a run of their weights are neighbours.
_GATHER_LANES, _SHORTEST_RUN, _LONGEST_RUN = 16, 4, 32
_ENTRIES_AHEAD, _GATHERS_AHEAD = 16, 3
# Beyond this many, it pays to hash twice in order to prefetch.
_CACHED_WEIGHTS = 2**21
# The copies of the weights' gradient, into which threads sum apart.
_MOST_PARTS, _MOST_PART_BYTES = 16, 2**26


class _Kernels(NamedTuple):
    forward: Callable[..., None]
    products: Callable[..., None]
    weight_gradient: Callable[..., None]


def fun_hash(
    values: Array,
    keys: Array,
    offsets: Array,
    weight: Array,
    alpha: Array,
    seed: int,
    block: int,
    out: Array,
    *,
    threads: int,
) -> None:
    """out[row] = the row's sum of values[entry] * matrix[keys[entry]]."""
    states = _states(keys, seed, len(alpha), threads)
    threads = parallel.threads_for(states.size * out.shape[1], threads)
    arguments = values, states, offsets, weight, alpha, block, out
    parallel.run(_select(out, block).forward, len(out), threads, *arguments)


def fun_hash_products(
    grad: Array,
    keys: Array,
    offsets: Array,
    weight: Array,
    seed: int,
    block: int,
    out: Array,
    *,
    threads: int,
) -> None:
    """out[entry, k] = dot(grad[row], the signed weights that hash k gives keys[entry])."""
    states = _states(keys, seed, out.shape[1], threads)
    threads = parallel.threads_for(states.size * grad.shape[1], threads)
    arguments = grad, states, offsets, weight, block, out
    parallel.run(_select(grad, block).products, len(grad), threads, *arguments)


def fun_hash_weight_gradient(
    grad: Array,
    values: Array,
    keys: Array,
    offsets: Array,
    alpha: Array,
    seed: int,
    block: int,
    out: Array,
    *,
    threads: int,
) -> None:
    """Add the weights' gradient to `out`."""
    states = _states(keys, seed, len(alpha), threads)
    work = states.size * grad.shape[1]
    # Any row may touch any weight, so parts of the rows sum into copies of their own. The sizes
    # alone fix their number, which makes the rounding the same for any number of threads.
    worthwhile = work // (len(out) * _run_length(block) + parallel.MIN_WORK)
    affordable = min(_MOST_PARTS, 1 + _MOST_PART_BYTES // out.nbytes)
    parts = 1 << (max(1, min(worthwhile, affordable)).bit_length() - 1)
    bounds = np.searchsorted(offsets, np.arange(parts + 1) * len(keys) // parts)
    copies = np.empty((parts - 1, len(out)), out.dtype)
    arguments = bounds, grad, values, states, offsets, alpha, block, out, copies
    parallel.run(_select(grad, block).weight_gradient, parts, threads, *arguments)
    if parts > 1:
        parallel.run(_add_copies, len(out), parallel.threads_for(copies.size, threads), copies, out)


def _states(keys: Array, seed: int, hashes: int, threads: int) -> Array:
    states = np.empty((len(keys), hashes), np.uint64)
    threads = parallel.threads_for(states.size, threads)
    parallel.run(_fill_states, len(keys), threads, keys, seed, states)
    return states


@kernel
def _fill_states(start: int, stop: int, keys: Array, seed: int, states: Array) -> None:
    for number in range(states.shape[1]):
        prefix = combine(combine(np.uint64(0), seed), number)
        for entry in range(start, stop):
            states[entry, number] = combine(prefix, keys[entry])


@kernel
def _add_copies(start: int, stop: int, copies: Array, out: Array) -> None:
    piece = out[start:stop]
    for part in range(len(copies)):
        copy = copies[part, start:stop]
        for slot in range(len(piece)):
            piece[slot] += copy[slot]


@inline
def _first_slot(state: Any, step: Any, size: np.uint64) -> Any:
    """floor(hash * size / 2**64), by halves because vectors have no wider product."""
    bits, size = mix(state + step), size & _LOW_HALF
    return ((bits >> _HALF) * size + (((bits & _LOW_HALF) * size) >> _HALF)) >> _HALF


@inline
def _signs(state: np.uint64, output: int) -> np.uint64:
    """Bit i is set where `output + i` is negated, up to the next multiple of 64."""
    return mix(state - GOLDEN * np.uint64((output >> 6) + 1)) >> np.uint64(output & 63)


@inline
def _chunk(output: int, block: int, numbers: Any) -> Any:
    """For the outputs from `output` on: their blocks' steps along the stream, and places within.

    First for that one output, and then for one output in each lane.
    """
    index, place = (output, 0) if block == 1 else divmod(output, block)
    indices, places = numbers + index, numbers & 0
    if block > 1:
        indices, places = places + index, numbers + place
        while simd.bitmask(places >= block):
            indices = simd.where(places >= block, indices + 1, indices)
            places = simd.where(places >= block, places - block, places)
    return np.uint64(index + 1) * GOLDEN, np.uint64(place), (indices + 1) * GOLDEN, places


@inline
def _wrap(slots: Any, size: np.uint64) -> Any:
    return simd.where(slots >= size, slots - size, slots)


@inline
def _fetch(weight: Array, state: np.uint64, chunk: Any, is_run: bool, zeros: Any) -> Any:
    step, place, steps, places = chunk
    size, lanes = np.uint64(len(weight)), simd.lane_count(zeros)
    if is_run:
        slot = _first_slot(state, step, size) + place
        if slot + np.uint64(lanes) <= size:
            return read(weight, slot, lanes, zeros)
    return gather(weight, _wrap(_first_slot(state, steps, size) + places, size), lanes, zeros)


@inline
def _deposit(weight: Array, state: np.uint64, chunk: Any, is_run: bool, terms: Any) -> None:
    step, place, steps, places = chunk
    size, lanes = np.uint64(len(weight)), simd.lane_count(terms)
    if is_run:
        slot = _first_slot(state, step, size) + place
        if slot + np.uint64(lanes) <= size:
            write(weight, slot, lanes, read(weight, slot, lanes, terms) + terms)
            return
    add_at(weight, _wrap(_first_slot(state, steps, size) + places, size), terms)


@inline
def _prefetch(
    weight: Array, states: Array, entry: int, number: int, chunk: Any, is_run: bool, zeros: Any
) -> None:
    """Ask for the weights that a later entry will meet."""
    step, place, steps, places = chunk
    size, lanes = np.uint64(len(weight)), simd.lane_count(zeros)
    if is_run:
        state = states[min(entry + _ENTRIES_AHEAD, len(states) - 1), number]
        slot = np.int64(_first_slot(state, step, size) + place)
        simd.prefetch(weight, slot)
        simd.prefetch(weight, slot + lanes // 2)
        simd.prefetch(weight, slot + lanes - 1)
    elif len(weight) > _CACHED_WEIGHTS:
        state = states[min(entry + _GATHERS_AHEAD, len(states) - 1), number]
        prefetch_each(weight, _first_slot(state, steps, size) + places)


def _run_length(block: int) -> int:
    """How many outputs one vector can read as neighbours; 1 where it must gather them."""
    run = math.gcd(block, _LONGEST_RUN)
    return run if run >= _SHORTEST_RUN else 1


def _select(dense: Array, block: int) -> _Kernels:
    run = _run_length(block)
    lanes = run if run > 1 else max(lanes_for(dense.shape[1], _GATHER_LANES), _SHORTEST_RUN)
    return _kernels(dense.dtype, lanes, run > 1)


@functools.cache
def _kernels(dtype: np.dtype, lanes: int, is_run: bool) -> _Kernels:
    real = dtype.type

    @kernel
    def forward(
        start: int,
        stop: int,
        values: Array,
        states: Array,
        offsets: Array,
        weight: Array,
        alpha: Array,
        block: int,
        out: Array,
    ) -> None:
        width, zeros = out.shape[1], simd.splat(real(0), lanes)
        numbers = simd.lane_numbers(simd.splat(np.uint64(0), lanes))
        for row in range(start, stop):
            for output in range(0, width, lanes):
                chunk, total = _chunk(output, block, numbers), zeros
                for number in range(len(alpha)):
                    for entry in range(offsets[row], offsets[row + 1]):
                        _prefetch(weight, states, entry, number, chunk, is_run, zeros)
                        state = states[entry, number]
                        fetched = _fetch(weight, state, chunk, is_run, zeros)
                        signed = simd.negate_by_bits(fetched, _signs(state, output))
                        total = simd.multiply_add(signed, values[entry] * alpha[number], total)
                write(out, row * width + output, width - output, total)

    @kernel
    def products(
        start: int,
        stop: int,
        grad: Array,
        states: Array,
        offsets: Array,
        weight: Array,
        block: int,
        out: Array,
    ) -> None:
        width, zeros = grad.shape[1], simd.splat(real(0), lanes)
        numbers = simd.lane_numbers(simd.splat(np.uint64(0), lanes))
        for row in range(start, stop):
            for output in range(0, width, lanes):
                chunk = _chunk(output, block, numbers)
                incoming = read(grad, row * width + output, width - output, zeros)
                for number in range(out.shape[1]):
                    for entry in range(offsets[row], offsets[row + 1]):
                        _prefetch(weight, states, entry, number, chunk, is_run, zeros)
                        state = states[entry, number]
                        terms = _fetch(weight, state, chunk, is_run, zeros) * incoming
                        terms = simd.where(numbers < width - output, terms, zeros)
                        total = simd.lane_sum(simd.negate_by_bits(terms, _signs(state, output)))
                        out[entry, number] = total + (out[entry, number] if output else real(0))

    @kernel
    def weight_gradient(
        start: int,
        stop: int,
        bounds: Array,
        grad: Array,
        values: Array,
        states: Array,
        offsets: Array,
        alpha: Array,
        block: int,
        out: Array,
        copies: Array,
    ) -> None:
        width, zeros = grad.shape[1], simd.splat(real(0), lanes)
        numbers = simd.lane_numbers(simd.splat(np.uint64(0), lanes))
        for part in range(start, stop):
            sums = copies[part - 1] if part else out
            for slot in range(len(sums) if part else 0):
                sums[slot] = 0
            for row in range(bounds[part], bounds[part + 1]):
                for output in range(0, width, lanes):
                    chunk = _chunk(output, block, numbers)
                    incoming = read(grad, row * width + output, width - output, zeros)
                    for number in range(len(alpha)):
                        for entry in range(offsets[row], offsets[row + 1]):
                            _prefetch(sums, states, entry, number, chunk, is_run, zeros)
                            state = states[entry, number]
                            terms = incoming * (values[entry] * alpha[number])
                            terms = simd.where(numbers < width - output, terms, zeros)
                            terms = simd.negate_by_bits(terms, _signs(state, output))
                            _deposit(sums, state, chunk, is_run, terms)

    return _Kernels(forward, products, weight_gradient)

"""Reduce each row's entries to one. `values` is (entries, width), and `weights` (entries,)."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler import parallel, simd
from manyhot.kernels.compiler.access import lanes_for, read, write
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.cpu import modes

_MOST_LANES = 64
# Most bags fit one such vector, and then take no branch that could mispredict.
_ROW_LANES = 32


def pool(
    values: Array,
    weights: Array | None,
    offsets: Array,
    mode: str,
    pad_value: float,
    out: Array,
    *,
    threads: int,
) -> None:
    threads = parallel.threads_for(values.size, threads)
    if mode == "max" and values.shape[1] == 1:
        parallel.run(_max_of_numbers, len(out), threads, values, offsets, pad_value, out)
        return
    forward, _ = _kernels(values.dtype, lanes_for(values.shape[1], _MOST_LANES))
    arguments = values, weights, offsets, modes.NUMBERS[mode], pad_value, out
    parallel.run(forward, len(out), threads, *arguments)


def pool_backward(
    grad: Array,
    values: Array,
    weights: Array | None,
    offsets: Array,
    mode: str,
    grad_values: Array,
    grad_weights: Array,
    *,
    threads: int,
) -> None:
    threads = parallel.threads_for(values.size, threads)
    if mode == "max" and values.shape[1] == 1:
        arrays = grad, values, offsets, grad_values
        parallel.run(_max_of_numbers_backward, len(grad), threads, *arrays)
        return
    _, backward = _kernels(values.dtype, lanes_for(values.shape[1], _MOST_LANES))
    arguments = grad, values, weights, offsets, modes.NUMBERS[mode], grad_values, grad_weights
    parallel.run(backward, len(grad), threads, *arguments)


@inline
def _winner(values: Array, first: int, end: int) -> int:
    """The first NaN of a row of single numbers, else its first largest. Lanes run along the row."""
    lowest = simd.splat(values.dtype.type(-np.inf), _ROW_LANES)
    largest = lowest
    for at in range(first, end, _ROW_LANES):
        value = read(values, at, end - at, lowest)
        nans = simd.bitmask(value != value)
        if nans:
            return int(at + simd.lowest_bit(nans))
        largest = simd.where(value > largest, value, largest)
    maximum = simd.lane_max(largest)
    for at in range(first, end, _ROW_LANES):
        found = simd.bitmask(read(values, at, end - at, lowest) == maximum)
        if found:
            return int(at + simd.lowest_bit(found))
    return first


@kernel
def _max_of_numbers(
    start: int, stop: int, values: Array, offsets: Array, pad_value: float, out: Array
) -> None:
    for row in range(start, stop):
        first, end = offsets[row], offsets[row + 1]
        out[row, 0] = values[_winner(values, first, end), 0] if first < end else pad_value


@kernel
def _max_of_numbers_backward(
    start: int, stop: int, grad: Array, values: Array, offsets: Array, grad_values: Array
) -> None:
    for entry in range(offsets[start], offsets[stop]):
        grad_values[np.uint64(entry), 0] = 0
    for row in range(start, stop):
        first, end = offsets[row], offsets[row + 1]
        if first < end:
            grad_values[_winner(values, first, end), 0] = grad[row, 0]


@inline
def _scale(weights: Array | None, first: int, end: int, mode: int) -> float:
    """What a row's weighted sum is multiplied by. Weights that sum to zero give zero."""
    if mode == modes.SUM:
        return 1.0
    total = float(end - first)
    if weights is not None:
        total = 0.0
        for entry in range(first, end):
            total += modes.divisor_term(np.float64(weights[entry]), mode)
    return modes.scale_for(total, mode)


@inline
def _largest(values: Array, first: int, end: int, column: int, zeros: Any) -> Any:
    width, largest = values.shape[1], zeros - np.inf
    for entry in range(first, end):
        value = read(values, entry * width + column, width - column, zeros)
        largest = simd.where(modes.beats(value, largest), value, largest)
    return largest


@functools.cache
def _kernels(dtype: np.dtype, lanes: int) -> tuple[Callable[..., None], Callable[..., None]]:
    real = dtype.type

    @kernel
    def forward(
        start: int,
        stop: int,
        values: Array,
        weights: Array | None,
        offsets: Array,
        mode: int,
        pad_value: float,
        out: Array,
    ) -> None:
        width, zeros = values.shape[1], simd.splat(real(0), lanes)
        for row in range(start, stop):
            first, end = offsets[row], offsets[row + 1]
            scale = _scale(weights, first, end, mode) if mode < modes.MAX else 1.0
            for column in range(0, width, lanes):
                count, result = width - column, zeros
                if first == end:
                    result += pad_value
                elif mode < modes.MAX:
                    for entry in range(first, end):
                        value = read(values, entry * width + column, count, zeros)
                        if weights is not None:
                            value = value * weights[entry]
                        result += value
                elif mode == modes.MAX:
                    result = _largest(values, first, end, column, zeros)
                else:
                    entry = first if mode == modes.FIRST else end - 1
                    result = read(values, entry * width + column, count, zeros)
                write(out, row * width + column, count, result * (1.0 if first == end else scale))

    @kernel
    def backward(
        start: int,
        stop: int,
        grad: Array,
        values: Array,
        weights: Array | None,
        offsets: Array,
        mode: int,
        grad_values: Array,
        grad_weights: Array,
    ) -> None:
        width, zeros = values.shape[1], simd.splat(real(0), lanes)
        for row in range(start, stop):
            first, end = offsets[row], offsets[row + 1]
            scale = _scale(weights, first, end, mode) if mode < modes.MAX else 1.0
            for column in range(0, width, lanes):
                count = width - column
                incoming = read(grad, row * width + column, count, zeros) * scale
                largest = (
                    _largest(values, first, end, column, zeros) if mode == modes.MAX else zeros
                )
                for entry in range(first, end):
                    at, share = entry * width + column, incoming
                    if mode == modes.MAX:
                        value = read(values, at, count, zeros)
                        wins = (value == largest) | (value != value)
                        # The first winner takes all, and leaves nothing to those that tie.
                        share = simd.where(wins, incoming, zeros)
                        incoming = simd.where(wins, zeros, incoming)
                    elif mode > modes.MAX and entry != (first if mode == modes.FIRST else end - 1):
                        share = zeros
                    if weights is not None:
                        product = simd.lane_sum(incoming * read(values, at, count, zeros))
                        grad_weights[entry] = product + (grad_weights[entry] if column else real(0))
                        share = share * weights[entry]
                    write(grad_values, at, count, share)
            if weights is not None:
                _add_divisor_gradient(weights, first, end, mode, scale, grad_weights)

    return forward, backward


@inline
def _add_divisor_gradient(
    weights: Array, first: int, end: int, mode: int, scale: float, grad_weights: Array
) -> None:
    if mode == modes.SUM:
        return
    through_result = 0.0
    for entry in range(first, end):
        through_result += weights[entry] * grad_weights[entry]
    for entry in range(first, end):
        derivative = 1.0 if mode == modes.MEAN else weights[entry] * scale
        grad_weights[entry] -= through_result * scale * derivative

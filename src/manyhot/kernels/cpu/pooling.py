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
    forward, _ = _kernels(values.dtype, lanes_for(values.shape[1], _MOST_LANES))
    arguments = values, weights, offsets, modes.NUMBERS[mode], pad_value, out
    parallel.run(forward, len(out), parallel.threads_for(values.size, threads), *arguments)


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
    _, backward = _kernels(values.dtype, lanes_for(values.shape[1], _MOST_LANES))
    arguments = grad, values, weights, offsets, modes.NUMBERS[mode], grad_values, grad_weights
    parallel.run(backward, len(grad), parallel.threads_for(values.size, threads), *arguments)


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
    """A NaN wins, as in torch."""
    width, largest = values.shape[1], zeros - np.inf
    for entry in range(first, end):
        value = read(values, entry * width + column, width - column, zeros)
        largest = simd.where((value > largest) | (value != value), value, largest)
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
        slope = 1.0 if mode == modes.MEAN else weights[entry] * scale
        grad_weights[entry] -= through_result * scale * slope

"""Softmax over each row's entries. Arrays are (entries, heads), and `out` may be the first."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler import parallel, simd
from manyhot.kernels.compiler.access import lanes_for, read, write
from manyhot.kernels.compiler.elementary import exp_nonpositive
from manyhot.kernels.compiler.jit import inline, kernel

# Most rows of a sparse matrix fit one such vector, and then take no branch that could mispredict.
_ROW_BYTES = 128
_MOST_HEADS = 16


def csr_softmax(values: Array, offsets: Array, out: Array, *, threads: int) -> None:
    forward, _ = _kernels(values)
    threads = parallel.threads_for(values.size, threads)
    parallel.run(forward, len(offsets) - 1, threads, values, offsets, out)


def csr_softmax_backward(
    grad: Array, result: Array, offsets: Array, out: Array, *, threads: int
) -> None:
    _, backward = _kernels(grad)
    threads = parallel.threads_for(grad.size, threads)
    parallel.run(backward, len(offsets) - 1, threads, grad, result, offsets, out)


def _kernels(values: Array) -> tuple[Callable[..., None], Callable[..., None]]:
    real: Any = values.dtype.type
    heads = values.shape[1]
    if heads == 1:
        return _along_rows(real, _ROW_BYTES // values.itemsize)
    return _across_heads(real, lanes_for(heads, _MOST_HEADS))


@inline
def _larger(left: Any, right: Any) -> Any:
    return simd.where(left > right, left, right)


@inline
def _shift(largest: Any, zero: Any) -> Any:
    """A row that is all -inf is not shifted, so that its total is 0 and not NaN."""
    return simd.where(largest == -np.inf, zero, largest)


@inline
def _reciprocal(total: Any, one: Any) -> Any:
    return one / simd.where(total == 0, one, total)


@inline
def _spare_end(first: Array, out: Array, offsets: Array, stop: int) -> int:
    """Up to here a store may run over its row's end, since later rows of this piece mend that.

    Masked stores are slow without AVX-512.
    """
    return 0 if first.ctypes.data == out.ctypes.data else int(offsets[stop])


@inline
def _read_tail(values: Array, at: int, end: int, fill: Any) -> Any:
    lanes = simd.lane_count(fill)
    if at + lanes > len(values):
        return read(values, at, end - at, fill)
    return simd.where(simd.lane_numbers(fill) < end - at, read(values, at, lanes, fill), fill)


@inline
def _write_tail(out: Array, at: int, end: int, spare_end: int, tail: Any) -> None:
    if at + simd.lane_count(tail) <= spare_end:
        simd.store(out, at, tail)
    else:
        write(out, at, end - at, tail)


@functools.cache
def _along_rows(real: Any, lanes: int) -> tuple[Callable[..., None], Callable[..., None]]:
    """For one head: the lanes hold neighbouring entries."""

    @kernel
    def forward(start: int, stop: int, values: Array, offsets: Array, out: Array) -> None:
        lowest, zeros = simd.splat(real(-np.inf), lanes), simd.splat(real(0), lanes)
        spare_end = _spare_end(values, out, offsets, stop)
        for row in range(start, stop):
            first, end = offsets[row], offsets[row + 1]
            # The row's last vector, which may be partial, stays in registers throughout.
            last = first + max(end - first - 1, 0) // lanes * lanes
            tail = _read_tail(values, last, end, lowest)
            largest = tail
            for at in range(first, last, lanes):
                largest = _larger(largest, simd.load(values, at, lanes))
            shift = _shift(simd.lane_max(largest), real(0))
            tail = exp_nonpositive(tail - shift)
            total = zeros
            for at in range(first, last, lanes):
                term = exp_nonpositive(simd.load(values, at, lanes) - shift)
                simd.store(out, at, term)
                total += term
            scale = _reciprocal(simd.lane_sum(total + tail), real(1))
            for at in range(first, last, lanes):
                simd.store(out, at, simd.load(out, at, lanes) * scale)
            _write_tail(out, last, end, spare_end, tail * scale)

    @kernel
    def backward(
        start: int, stop: int, grad: Array, result: Array, offsets: Array, out: Array
    ) -> None:
        zeros, spare_end = simd.splat(real(0), lanes), _spare_end(grad, out, offsets, stop)
        for row in range(start, stop):
            first, end = offsets[row], offsets[row + 1]
            last = first + max(end - first - 1, 0) // lanes * lanes
            tail_grad = _read_tail(grad, last, end, zeros)
            tail = _read_tail(result, last, end, zeros)
            total = tail_grad * tail
            for at in range(first, last, lanes):
                total += simd.load(grad, at, lanes) * simd.load(result, at, lanes)
            mean = simd.lane_sum(total)
            for at in range(first, last, lanes):
                centred = simd.load(grad, at, lanes) - mean
                simd.store(out, at, centred * simd.load(result, at, lanes))
            _write_tail(out, last, end, spare_end, (tail_grad - mean) * tail)

    return forward, backward


@functools.cache
def _across_heads(real: Any, lanes: int) -> tuple[Callable[..., None], Callable[..., None]]:
    """For several heads: the lanes hold the heads of one entry."""

    @kernel
    def forward(start: int, stop: int, values: Array, offsets: Array, out: Array) -> None:
        heads, zeros = values.shape[1], simd.splat(real(0), lanes)
        for row in range(start, stop):
            for head in range(0, heads, lanes):
                first, end, count = offsets[row], offsets[row + 1], heads - head
                largest = zeros - np.inf
                for entry in range(first, end):
                    largest = _larger(largest, read(values, entry * heads + head, count, zeros))
                shift, total = _shift(largest, zeros), zeros
                for entry in range(first, end):
                    at = entry * heads + head
                    term = exp_nonpositive(read(values, at, count, zeros) - shift)
                    write(out, at, count, term)
                    total += term
                scale = _reciprocal(total, real(1))
                for entry in range(first, end):
                    at = entry * heads + head
                    write(out, at, count, read(out, at, count, zeros) * scale)

    @kernel
    def backward(
        start: int, stop: int, grad: Array, result: Array, offsets: Array, out: Array
    ) -> None:
        heads, zeros = grad.shape[1], simd.splat(real(0), lanes)
        for row in range(start, stop):
            for head in range(0, heads, lanes):
                first, end, count = offsets[row], offsets[row + 1], heads - head
                mean = zeros
                for entry in range(first, end):
                    at = entry * heads + head
                    mean += read(grad, at, count, zeros) * read(result, at, count, zeros)
                for entry in range(first, end):
                    at = entry * heads + head
                    centred = read(grad, at, count, zeros) - mean
                    write(out, at, count, centred * read(result, at, count, zeros))

    return forward, backward

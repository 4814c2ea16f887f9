"""The two products of sparse attention. Dense arrays are (rows, heads, depth)."""

import functools
import math
from collections.abc import Callable
from typing import Any

from manyhot.arrays import Array
from manyhot.kernels.compiler import parallel, simd
from manyhot.kernels.compiler.access import lanes_for, prefetch_span, read, write
from manyhot.kernels.compiler.jit import kernel

# Eight AVX-512 registers, which leaves room for the other operand.
_VECTOR_BYTES = 512
_ENTRIES_AHEAD = 12


def entry_products(
    left: Array,
    right: Array,
    offsets: Array,
    columns: Array,
    scale: float,
    out: Array,
    *,
    threads: int,
) -> None:
    """out[entry, head] = scale * dot(left[row, head], right[column, head])."""
    body = _products_kernel(*_vector_shape(right))
    threads = parallel.threads_for(out.size * right.shape[2], threads)
    parallel.run(body, len(offsets) - 1, threads, left, right, offsets, columns, scale, out)


def weighted_sums(
    weights: Array,
    dense: Array,
    offsets: Array,
    columns: Array,
    order: Array | None,
    scale: float,
    out: Array,
    *,
    threads: int,
) -> None:
    """out[row, head] = scale * the row's sum of weights[entry, head] * dense[column, head].

    Where `order` is given, an entry's weights are weights[order[entry]].
    """
    body = _sums_kernel(*_vector_shape(dense))
    threads = parallel.threads_for(weights.size * dense.shape[2], threads)
    arguments = weights, dense, offsets, columns, order, scale, out
    parallel.run(body, len(offsets) - 1, threads, *arguments)


def _vector_shape(dense: Array) -> tuple[Any, int, int]:
    """The type, the heads that share a vector, and its lanes."""
    _, heads, depth = dense.shape
    most = _VECTOR_BYTES // dense.itemsize
    lanes = lanes_for(depth, most)
    group = math.gcd(heads, most // lanes) if lanes == depth else 1
    return dense.dtype.type, group, group * lanes


@functools.cache
def _products_kernel(real: Any, group: int, lanes: int) -> Callable[..., None]:
    @kernel
    def products(
        start: int,
        stop: int,
        left: Array,
        right: Array,
        offsets: Array,
        columns: Array,
        scale: float,
        out: Array,
    ) -> None:
        _, heads, depth = right.shape
        zeros, per_head = simd.splat(real(0), lanes), simd.splat(real(0), group)
        span = lanes if group > 1 else depth
        for row in range(start, stop):
            for entry in range(offsets[row], offsets[row + 1]):
                column = columns[entry]
                coming = columns[min(entry + _ENTRIES_AHEAD, len(columns) - 1)]
                for head in range(0, heads, group):
                    total = zeros
                    for at in range(0, span, lanes):
                        prefetch_span(right, (coming * heads + head) * depth + at, lanes)
                        ours = read(left, (row * heads + head) * depth + at, span - at, zeros)
                        other = read(right, (column * heads + head) * depth + at, span - at, zeros)
                        total = simd.multiply_add(ours, other, total)
                    simd.store(out, entry * heads + head, simd.group_sums(total, per_head) * scale)

    return products


@functools.cache
def _sums_kernel(real: Any, group: int, lanes: int) -> Callable[..., None]:
    @kernel
    def sums(
        start: int,
        stop: int,
        weights: Array,
        dense: Array,
        offsets: Array,
        columns: Array,
        order: Array | None,
        scale: float,
        out: Array,
    ) -> None:
        _, heads, depth = dense.shape
        zeros, width = simd.splat(real(0), lanes), heads * depth
        span = lanes if group > 1 else depth
        for row in range(start, stop):
            for head in range(0, heads, group):
                for at in range(0, span, lanes):
                    within, total = head * depth + at, zeros
                    for entry in range(offsets[row], offsets[row + 1]):
                        coming = min(entry + _ENTRIES_AHEAD, len(columns) - 1)
                        prefetch_span(dense, columns[coming] * width + within, lanes)
                        source = entry
                        if order is not None:
                            simd.prefetch(weights, order[coming] * heads + head)
                            source = order[entry]
                        weight = simd.spread(
                            simd.load(weights, source * heads + head, group), zeros
                        )
                        term = read(dense, columns[entry] * width + within, span - at, zeros)
                        total = simd.multiply_add(weight, term, total)
                    write(out, row * width + within, span - at, total * scale)

    return sums

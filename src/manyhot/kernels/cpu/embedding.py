"""Read rows into bags, and merge the bags' gradients into one row per ID.

`inverse` leads from a position to a distinct ID, and has AHEAD spare zeros at its end. A kernel
handles `lanes` columns, from `column` on, as one vector.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from manyhot.arrays import Array
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import instruction, lane_sum, load, prefetch, splat, store, where
from manyhot.kernels.cpu.distinct import Bags, position_of, source_of
from manyhot.kernels.cpu.index import PADDING

AHEAD = 64
_BAGS_AHEAD = 8
# A row for each ID; a scaled sum; a weighted one; and one ID's value in each column.
EACH, SUM, WEIGHTED, CHOOSE = range(4)
MAX, FIRST, LAST = range(3)


@instruction
def _per_line(_: Any, array: Any) -> Any:
    """A constant, unlike `64 // array.itemsize`, so that a loop by it unrolls."""
    count = 512 // array.dtype.bitwidth
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, count)


@inline
def fetch(array: Array, start: int, count: int) -> None:
    """Prefetch `count` neighbouring elements."""
    for i in range(0, count, _per_line(array)):
        prefetch(array, start + i)


@functools.cache
def pool(kind: int, lanes: int, real: type) -> Callable[..., None]:
    """A kernel over bags. CHOOSE writes the position that each value came from to `winners`."""

    def pool_bags(
        start: int,
        stop: int,
        bags: Bags,
        inverse: Array,
        rows: Array,
        matrix: Array,
        column: int,
        weights: Array,
        scales: Array,
        choice: int,
        winners: Array,
        out: Array,
    ) -> None:
        stride, width = matrix.shape[1], out.shape[1]
        zero = splat(real(0), lanes)
        field, sample = divmod(start, bags.samples)
        for bag in range(start, stop):
            first, source = position_of(bags, bag), source_of(bags, field, sample)
            target = (sample * bags.fields + field) * width + column
            fetch(out, target + _BAGS_AHEAD * bags.fields * width, lanes)
            total, winner, seen = zero, splat(np.int32(-1), lanes), False
            for i in range(position_of(bags, bag + 1) - first):
                ahead = rows[np.uint32(inverse[np.uint64(first + i + AHEAD)])]
                fetch(matrix, ahead * stride + column, lanes)
                row = rows[np.uint32(inverse[np.uint64(first + i)])]
                value = load(matrix, row * stride + column, lanes) if row >= 0 else zero
                if kind == EACH:
                    store(out, (source + i) * width + column, value)
                elif kind == SUM:
                    total += value
                elif row == PADDING:
                    continue
                elif kind == WEIGHTED:
                    total += value * weights[np.uint64(source + i)]
                elif not seen or choice == LAST:
                    total, winner, seen = value, splat(np.int32(first + i), lanes), True
                elif choice == MAX:
                    wins = (value > total) | ((value != value) & (total == total))
                    total, winner = where(wins, value, total), where(wins, first + i, winner)
            if kind == CHOOSE:
                store(winners, bag * width + column, winner)
            if kind != EACH:
                store(out, target, total * scales[bag] if len(scales) else total)
            field, sample = (field, sample + 1) if sample + 1 < bags.samples else (field + 1, 0)

    return kernel(pool_bags)


@functools.cache
def merge(kind: int, lanes: int, real: type) -> Callable[..., None]:
    """A kernel over fields, which sums in the order of the batch whatever the number of threads.

    Distinct ID i sums into row `places[i]` of `merged`, or nowhere if that is negative. A field's
    rows lie between its entries in `starts`, in order of first occurrence, and start from zero.
    Any other row is added to.
    """

    def merge_gradients(
        start: int,
        stop: int,
        bags: Bags,
        inverse: Array,
        places: Array,
        starts: Array,
        grad: Array,
        column: int,
        weights: Array,
        scales: Array,
        winners: Array,
        merged: Array,
    ) -> None:
        width = grad.shape[1]
        zero = splat(real(0), lanes)
        for field in range(start, stop):
            unused, end = starts[field], starts[field + 1]
            for sample in range(bags.samples):
                bag = field * bags.samples + sample
                first, source = position_of(bags, bag), source_of(bags, field, sample)
                origin = (sample * bags.fields + field) * width + column
                fetch(grad, origin + _BAGS_AHEAD * bags.fields * width, lanes)
                shared = zero if kind == EACH else load(grad, origin, lanes)
                if len(scales):
                    shared = shared * scales[bag]
                for i in range(position_of(bags, bag + 1) - first):
                    ahead = places[np.uint32(inverse[np.uint64(first + i + AHEAD)])]
                    fetch(merged, ahead * width + column, lanes)
                    place = places[np.uint32(inverse[np.uint64(first + i)])]
                    if place < 0:
                        continue
                    # Rows come into use in their order. Zeroing each just then saves a pass.
                    if unused < end:
                        store(merged, unused * width + column, zero)
                    unused += place == unused
                    share = shared
                    if kind == EACH:
                        share = load(grad, (source + i) * width + column, lanes)
                    elif kind == WEIGHTED:
                        share = shared * weights[np.uint64(source + i)]
                    elif kind == CHOOSE:
                        won = load(winners, bag * width + column, lanes) == first + i
                        share = where(won, shared, zero)
                    target = place * width + column
                    store(merged, target, load(merged, target, lanes) + share)

    return kernel(merge_gradients)


@functools.cache
def add_dots(lanes: int) -> Callable[..., None]:
    """A kernel over bags: add the product of each ID's row and its bag's gradient to `dots`."""

    def add_dots_of_bags(
        start: int,
        stop: int,
        bags: Bags,
        inverse: Array,
        rows: Array,
        matrix: Array,
        column: int,
        grad: Array,
        dots: Array,
    ) -> None:
        for bag in range(start, stop):
            field, sample = divmod(bag, bags.samples)
            first, source = position_of(bags, bag), source_of(bags, field, sample)
            shared = load(grad, (sample * bags.fields + field) * grad.shape[1] + column, lanes)
            for i in range(position_of(bags, bag + 1) - first):
                fetch(matrix, rows[inverse[first + i + AHEAD]] * matrix.shape[1] + column, lanes)
                row = rows[inverse[first + i]]
                if row >= 0:
                    value = load(matrix, row * matrix.shape[1] + column, lanes)
                    dots[source + i] += lane_sum(value * shared)

    return kernel(add_dots_of_bags)


@kernel
def scale_bags(
    start: int,
    stop: int,
    bags: Bags,
    inverse: Array,
    rows: Array,
    weights: Array,
    root: bool,
    scales: Array,
) -> None:
    """1 / Σw for a mean, or 1 / √Σw² with `root`, leaving padding out; 0 in place of 1 / 0."""
    for bag in range(start, stop):
        field, sample = divmod(bag, bags.samples)
        first, source = position_of(bags, bag), source_of(bags, field, sample)
        total = 0.0
        for i in range(position_of(bags, bag + 1) - first):
            weight = float(weights[source + i]) if len(weights) else 1.0
            if rows[inverse[first + i]] != PADDING:
                total += weight * weight if root else weight
        scales[bag] = 0 if total == 0 else 1 / (np.sqrt(total) if root else total)


@kernel
def through_scales(
    start: int,
    stop: int,
    bags: Bags,
    inverse: Array,
    rows: Array,
    weights: Array,
    root: bool,
    scales: Array,
    dots: Array,
) -> None:
    """Turn `dots` into the gradient of weights that also set their bag's scale."""
    for bag in range(start, stop):
        field, sample = divmod(bag, bags.samples)
        first, source = position_of(bags, bag), source_of(bags, field, sample)
        length, scale, pooled = position_of(bags, bag + 1) - first, scales[bag], 0.0
        for i in range(length):
            if rows[inverse[first + i]] != PADDING:
                pooled += scale * weights[source + i] * dots[source + i]
        for i in range(length):
            if rows[inverse[first + i]] != PADDING:
                slope = scale * weights[source + i] if root else 1
                dots[source + i] = scale * (dots[source + i] - pooled * slope)

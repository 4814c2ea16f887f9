"""Read rows into bags, and merge the bags' gradients into one row per ID.

`inverse` leads from a position to a distinct ID, and has AHEAD spare zeros at its end. `rows`
leads on to the ID's row; where it is None, `inverse` holds the rows themselves. A kernel
handles `lanes` columns, from `column` on, as one vector. A `mode` is a number from `modes`.
It computes in `real`; the `matrix`, `out` and `grad` may hold halves.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.access import prefetch_span, read, write
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import lane_sum, splat, where
from manyhot.kernels.cpu import modes
from manyhot.kernels.cpu.distinct import Bags, place_in_batch, position_of, source_of, span_of
from manyhot.kernels.cpu.index import PADDING

# How far ahead the rows of IDs, and those of the bags, are asked for.
AHEAD = 64
_BAGS_AHEAD = 24
# The kinds of kernel: a row for each ID; a scaled sum; a weighted one; one ID's value per column.
EACH, SUM, WEIGHTED, CHOOSE = range(4)


@inline
def _of_id(per_id: Array | None, inverse: Array, position: int) -> Any:
    """What `per_id` holds for the ID at this position. Unsigned indices spare a test of sign."""
    number = inverse[np.uint64(position)]
    if per_id is None:
        return np.int64(number)
    return per_id[np.uint32(number)]


def _vector_size(lanes: int) -> int:
    """A power of two, since LLVM takes a vector of any other size apart wherever it branches."""
    return 1 << (lanes - 1).bit_length()


@functools.cache
def copy_rows(lanes: int, real: type) -> Callable[..., None]:
    """A kernel over samples, for bags of one ID. It writes `out` in order, which is quicker."""
    size = _vector_size(lanes)

    def copy_rows_of_samples(
        start: int,
        stop: int,
        bags: Bags,
        inverse: Array,
        rows: Array | None,
        matrix: Array,
        column: int,
        out: Array,
    ) -> None:
        stride = matrix.shape[1]
        width = out.shape[1]
        zero = splat(real(0), size)
        ahead = -(-AHEAD // bags.fields)
        for sample in range(start, stop):
            for field in range(bags.fields):
                position = field * bags.samples + sample
                coming = _of_id(rows, inverse, position + ahead)
                prefetch_span(matrix, coming * stride + column, lanes)
                row = _of_id(rows, inverse, position)
                value = read(matrix, row * stride + column, lanes, zero) if row >= 0 else zero
                write(out, (sample * bags.fields + field) * width + column, lanes, value)

    return kernel(copy_rows_of_samples)


@functools.cache
def pool(kind: int, lanes: int, real: type) -> Callable[..., None]:
    """A kernel over bags. CHOOSE writes the position that each value came from to `winners`."""
    size = _vector_size(lanes)

    def pool_bags(
        start: int,
        stop: int,
        bags: Bags,
        inverse: Array,
        rows: Array | None,
        matrix: Array,
        column: int,
        weights: Array,
        scales: Array,
        mode: int,
        winners: Array,
        out: Array,
    ) -> None:
        stride = matrix.shape[1]
        width = out.shape[1]
        zero = splat(real(0), size)
        no_winner = splat(np.int32(-1), size)
        field, sample = divmod(start, bags.samples)
        for bag in range(start, stop):
            first = position_of(bags, bag)
            source = source_of(bags, field, sample)
            target = place_in_batch(bags, field, sample) * width + column
            prefetch_span(out, target + place_in_batch(bags, 0, _BAGS_AHEAD) * width, lanes)
            total = zero
            winner = no_winner
            has_winner = False
            for i in range(position_of(bags, bag + 1) - first):
                coming = _of_id(rows, inverse, first + i + AHEAD)
                prefetch_span(matrix, coming * stride + column, lanes)
                row = _of_id(rows, inverse, first + i)
                value = read(matrix, row * stride + column, lanes, zero) if row >= 0 else zero
                if kind == EACH:
                    write(out, (source + i) * width + column, lanes, value)
                elif kind == SUM:
                    total += value
                elif row == PADDING:
                    continue
                elif kind == WEIGHTED:
                    total += value * weights[np.uint64(source + i)]
                elif not has_winner or mode == modes.LAST:
                    total = value
                    winner = splat(np.int32(first + i), size)
                    has_winner = True
                elif mode == modes.MAX:
                    wins = modes.beats(value, total)
                    total = where(wins, value, total)
                    winner = where(wins, first + i, winner)
            if kind == CHOOSE:
                write(winners, bag * width + column, lanes, winner)
            if kind != EACH:
                write(out, target, lanes, total * scales[bag] if len(scales) else total)
            sample += 1
            if sample == bags.samples:
                sample = 0
                field += 1

    return kernel(pool_bags)


@functools.cache
def merge(kind: int, lanes: int, real: type) -> Callable[..., None]:
    """A kernel over spaces, which sums in the order of the batch whatever the number of threads.

    Distinct ID i sums into row `places[i]` of `merged`, or nowhere if that is negative. A space's
    rows lie between its entries in `starts`, in order of first occurrence, and start from zero.
    Any other row is added to.
    """
    size = _vector_size(lanes)

    def merge_gradients(
        start: int,
        stop: int,
        bags: Bags,
        bounds: Array,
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
        zero = splat(real(0), size)
        no_winner = splat(np.int32(-1), size)
        for space in range(start, stop):
            unused = starts[space]
            end = starts[space + 1]
            field = bounds[space]
            sample = -1
            for bag in range(field * bags.samples, bounds[space + 1] * bags.samples):
                sample += 1
                if sample == bags.samples:
                    sample = 0
                    field += 1
                first = position_of(bags, bag)
                source = source_of(bags, field, sample)
                origin = place_in_batch(bags, field, sample) * width + column
                prefetch_span(grad, origin + place_in_batch(bags, 0, _BAGS_AHEAD) * width, lanes)
                shared = zero if kind == EACH else read(grad, origin, lanes, zero)
                if len(scales):
                    shared = shared * scales[bag]
                for i in range(position_of(bags, bag + 1) - first):
                    ahead = _of_id(places, inverse, first + i + AHEAD)
                    prefetch_span(merged, ahead * width + column, lanes)
                    place = _of_id(places, inverse, first + i)
                    if place < 0:
                        continue
                    # Rows come into use in their order. Zeroing each just then saves a pass.
                    if unused < end:
                        write(merged, unused * width + column, lanes, zero)
                    unused += place == unused
                    share = shared
                    if kind == EACH:
                        share = read(grad, (source + i) * width + column, lanes, zero)
                    elif kind == WEIGHTED:
                        share = shared * weights[np.uint64(source + i)]
                    elif kind == CHOOSE:
                        won = read(winners, bag * width + column, lanes, no_winner) == first + i
                        share = where(won, shared, zero)
                    target = place * width + column
                    write(merged, target, lanes, read(merged, target, lanes, zero) + share)

    return kernel(merge_gradients)


@functools.cache
def add_dots(lanes: int, real: type) -> Callable[..., None]:
    """A kernel over bags: add the product of each ID's row and its bag's gradient to `dots`."""

    def add_dots_of_bags(
        start: int,
        stop: int,
        bags: Bags,
        inverse: Array,
        rows: Array | None,
        matrix: Array,
        column: int,
        grad: Array,
        dots: Array,
    ) -> None:
        stride = matrix.shape[1]
        zero = splat(real(0), lanes)
        for bag in range(start, stop):
            field, sample = divmod(bag, bags.samples)
            first, source, length = span_of(bags, bag)
            origin = place_in_batch(bags, field, sample) * grad.shape[1] + column
            shared = read(grad, origin, lanes, zero)
            for i in range(length):
                coming = _of_id(rows, inverse, first + i + AHEAD)
                prefetch_span(matrix, coming * stride + column, lanes)
                row = _of_id(rows, inverse, first + i)
                if row >= 0:
                    value = read(matrix, row * stride + column, lanes, zero)
                    dots[source + i] += lane_sum(value * shared)

    return kernel(add_dots_of_bags)


@kernel
def scale_bags(
    start: int,
    stop: int,
    bags: Bags,
    inverse: Array,
    rows: Array | None,
    weights: Array,
    mode: int,
    scales: Array,
) -> None:
    """Each bag's factor in a mean or sqrtn, leaving padding out."""
    for bag in range(start, stop):
        first, source, length = span_of(bags, bag)
        total = 0.0
        for i in range(length):
            weight = float(weights[source + i]) if len(weights) else 1.0
            if _of_id(rows, inverse, first + i) != PADDING:
                total += modes.divisor_term(weight, mode)
        scales[bag] = modes.scale_for(total, mode)


@kernel
def through_scales(
    start: int,
    stop: int,
    bags: Bags,
    inverse: Array,
    rows: Array | None,
    weights: Array,
    mode: int,
    scales: Array,
    dots: Array,
) -> None:
    """Turn `dots` into the gradient of weights that also set their bag's scale."""
    for bag in range(start, stop):
        first, source, length = span_of(bags, bag)
        scale = scales[bag]
        pooled = 0.0
        for i in range(length):
            if _of_id(rows, inverse, first + i) != PADDING:
                pooled += scale * weights[source + i] * dots[source + i]
        for i in range(length):
            if _of_id(rows, inverse, first + i) != PADDING:
                derivative = scale * weights[source + i] if mode == modes.SQRTN else 1
                dots[source + i] = scale * (dots[source + i] - pooled * derivative)

"""A batch of IDs in bags, and its distinct IDs."""

import functools
from dataclasses import dataclass

import numpy as np

from manyhot.arrays import Array
from manyhot.bags import check_offsets
from manyhot.kernels.compiler import parallel
from manyhot.kernels.cpu import distinct
from manyhot.kernels.cpu.distinct import Bags, Spaces
from manyhot.kernels.cpu.embedding import AHEAD

MAX_BATCH = 2**31 - 1 - AHEAD
# Hashing an ID takes about as long as reading this many numbers.
_WORK_PER_ID = 4
_UNUSED = np.empty(0, np.int64)


def even_bags(samples: int, fields: int, length: int, *, by_field: bool = False) -> Bags:
    return Bags(samples, fields, length, _UNUSED, _UNUSED, by_field)


@functools.lru_cache(maxsize=1024)
def spaces_of(numbers: tuple[int, ...] | range) -> Spaces:
    """The spaces of bags whose fields look up these of the table's, which never fall."""
    array = np.array(numbers, np.int32)
    return Spaces(array, np.append(np.flatnonzero(np.diff(array, prepend=-1)), len(array)))


def uneven_bags(offsets: Array, fields: int, size: int, *, by_field: bool = False) -> Bags:
    """Bags from the offsets of `size` IDs, checked and copied, so that kernels can trust them."""
    offsets = offsets.astype(np.int64)
    check_offsets("offsets", offsets, size)
    samples = (len(offsets) - 1) // fields
    if by_field:
        return Bags(samples, fields, -1, offsets, offsets, by_field)
    positions = np.zeros(len(offsets), np.int64)
    np.cumsum(np.diff(offsets).reshape(samples, fields).T, out=positions[1:])
    sources = offsets[:-1].reshape(samples, fields).T.flatten()
    return Bags(samples, fields, -1, positions, sources, by_field)


def field_starts(bags: Bags) -> Array:
    """The first position of each field, and the end of the last."""
    first_bags = np.arange(bags.fields + 1) * bags.samples
    return first_bags * bags.length if bags.length >= 0 else bags.positions[first_bags]


@dataclass
class Positions:
    """A batch of `size` IDs, with a number in `inverse` for each position, and AHEAD zeros."""

    bags: Bags
    spaces: Spaces
    size: int
    inverse: Array


@dataclass
class DistinctIds(Positions):
    """Each distinct (field, ID) once, field by field, and how often it occurs.

    A space's IDs start at its entry in `starts`. `inverse` says which is at each position.
    """

    fields: Array
    ids: Array
    repeats: Array
    starts: Array


def find_distinct(
    ids: Array, bags: Bags, threads: int, spaces: Spaces | None = None
) -> DistinctIds:
    """List the distinct `ids`, a contiguous int64 vector that `bags` covers exactly."""
    size = len(ids)
    if size > MAX_BATCH:
        raise ValueError(f"one lookup takes at most {MAX_BATCH:,} IDs")
    threads = parallel.threads_for(size * _WORK_PER_ID, threads)
    spaces = spaces or spaces_of(range(bags.fields))
    count = len(spaces.bounds) - 1
    workers = min(threads, count)
    longest = bags.samples * bags.length
    if bags.length < 0 or count < bags.fields:
        longest = int(np.diff(field_starts(bags)[spaces.bounds]).max())
    scratch = np.empty((workers, distinct.slots_for(longest)), np.int32)
    blocks = np.empty((workers, 2, distinct.BLOCK), np.int64)
    found = np.empty(size, np.int64)
    counts = np.empty(size, np.int32)
    starts = np.zeros(count + 1, np.int64)
    inverse = np.empty(size + AHEAD, np.int32)
    inverse[size:] = 0
    sizes = starts[1:]
    parallel.run(
        distinct.find_distinct,
        workers,
        threads,
        bags,
        spaces.bounds,
        ids,
        scratch,
        blocks,
        found,
        counts,
        sizes,
        inverse,
    )

    total = int(np.add.accumulate(starts, out=starts)[-1])
    fields = np.empty(total, np.int32)
    packed_ids = np.empty(total, np.int64)
    repeats = np.empty(total, np.int32)
    parallel.run(
        distinct.pack,
        count,
        threads,
        bags,
        spaces,
        found,
        counts,
        starts,
        inverse,
        fields,
        packed_ids,
        repeats,
    )
    return DistinctIds(bags, spaces, size, inverse, fields, packed_ids, repeats, starts)

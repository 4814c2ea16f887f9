"""A batch of IDs in bags, and its distinct IDs."""

from dataclasses import dataclass

import numpy as np

from manyhot.arrays import Array
from manyhot.bags import check_offsets
from manyhot.kernels.compiler import parallel
from manyhot.kernels.cpu import distinct
from manyhot.kernels.cpu.distinct import Bags
from manyhot.kernels.cpu.embedding import AHEAD

MAX_BATCH = 2**31 - 1 - AHEAD
# Hashing an ID takes about as long as reading this many numbers.
_WORK_PER_ID = 4
_UNUSED = np.empty(0, np.int64)


def even_bags(samples: int, fields: int, length: int) -> Bags:
    return Bags(samples, fields, length, _UNUSED, _UNUSED)


def uneven_bags(offsets: Array, fields: int, size: int) -> Bags:
    """Bags from the offsets of `size` IDs, checked and copied, so that kernels can trust them."""
    offsets = offsets.astype(np.int64)
    check_offsets("offsets", offsets, size)
    samples = (len(offsets) - 1) // fields
    positions = np.zeros(len(offsets), np.int64)
    np.cumsum(np.diff(offsets).reshape(samples, fields).T, out=positions[1:])
    return Bags(samples, fields, -1, positions, offsets[:-1].reshape(samples, fields).T.flatten())


@dataclass
class Positions:
    """A batch of `size` IDs, with a number in `inverse` for each position, and AHEAD zeros."""

    bags: Bags
    size: int
    inverse: Array


@dataclass
class DistinctIds(Positions):
    """Each distinct (field, ID) once, field by field, and how often it occurs.

    A field's IDs start at its entry in `starts`. `inverse` says which is at each position.
    """

    fields: Array
    ids: Array
    repeats: Array
    starts: Array


def find_distinct(ids: Array, bags: Bags, threads: int) -> DistinctIds:
    """`ids` is a contiguous int64 vector that `bags` covers exactly."""
    size = len(ids)
    if size > MAX_BATCH:
        raise ValueError(f"one lookup takes at most {MAX_BATCH:,} IDs")
    threads = parallel.threads_for(size * _WORK_PER_ID, threads)
    workers = min(threads, bags.fields)
    longest = bags.samples * bags.length
    if bags.length < 0:
        longest = int(np.diff(bags.positions[:: bags.samples]).max()) if size else 0
    scratch = np.empty((workers, distinct.slots_for(longest)), np.int32)
    blocks = np.empty((workers, 2, distinct.BLOCK), np.int64)
    found = np.empty(size, np.int64)
    counts = np.empty(size, np.int32)
    starts = np.zeros(bags.fields + 1, np.int64)
    inverse = np.empty(size + AHEAD, np.int32)
    inverse[size:] = 0
    sizes = starts[1:]
    parallel.run(
        distinct.find_distinct,
        workers,
        threads,
        bags,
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
        bags.fields,
        threads,
        bags,
        found,
        counts,
        starts,
        inverse,
        fields,
        packed_ids,
        repeats,
    )
    return DistinctIds(bags, size, inverse, fields, packed_ids, repeats, starts)

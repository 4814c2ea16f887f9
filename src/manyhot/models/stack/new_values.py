"""The note that the network is given for a value that has no rows yet."""

from collections.abc import Sequence

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.kernels.cpu.serving import NEW, TYPICAL
from manyhot.models.learner import Setup
from manyhot.models.linear.layout import Examples
from manyhot.models.stand_ins import Sighting, StandIns, measure

# Where this share of the rows brings a new value, the network learns what an empty note means.
_OFTEN_NEW = 0.01
# An ID whose rows weigh less than this has had one row.
_ONE_ROW = 1.5
# Up to so many of a round's rows move the stand-ins for the next, and at most one in so many.
_SAMPLED_ROWS = 256
_LEAST_STRIDE = 8


def sample_of(examples: Sequence[Examples]) -> Batch:
    """Rows from all over a piece. Their IDs are places among its beliefs."""
    stride = max(sum(len(rows.labels) for rows in examples) // _SAMPLED_ROWS, _LEAST_STRIDE)
    taken, passed = [], 0
    for rows in examples:
        features = rows.fields, rows.places, rows.values
        batch = Batch(rows.offsets, *features, rows.labels, rows.weights.astype(np.float64))
        taken.append(batch.take(np.arange(-passed % stride, len(batch), stride)))
        passed += len(batch)
    return Batch.join(taken)


def stand_ins_for(rows: Batch, places: Array, notes: Array, seen: Array, setup: Setup) -> StandIns:
    """A new value has the weight of its column's newest. `seen` is each ID's count.

    The rest of its note is empty where values are often new. Elsewhere the network has hardly met
    an empty note and would answer at random, so it is given a usual one.
    """
    is_single = (seen > 0) & (seen < _ONE_ROW)
    sighting = Sighting(rows, places, np.column_stack([notes, is_single]), 1 / np.maximum(seen, 1))
    found = measure(sighting, setup.schema, setup.ranks).vectors
    vectors, new_shares = found[..., :-1].copy(), found[:, TYPICAL, :, -1:]
    lists = np.flatnonzero([column.holds_many for column in setup.schema.columns])
    new_shares[lists] = new_shares[lists].sum(1, keepdims=True)
    outputs = notes.shape[1] // 2
    vectors[:, NEW, :, outputs:] *= np.clip(1 - new_shares / _OFTEN_NEW, 0, 1)
    return StandIns(vectors)

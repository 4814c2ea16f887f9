"""Predict with a trained stack."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.kernels.cpu.serving import TYPICAL_ID
from manyhot.models.saved import WEIGHTS
from manyhot.models.stack.network import HIDDEN, Layers, Standards, forward
from manyhot.models.stack.notes import note_width
from manyhot.models.stack.slots import TYPICAL_PLACE, Slots
from manyhot.models.stand_ins import StandIns
from manyhot.table.serving import ServingTable

_NUMBERS_AT_ONCE = 1 << 18

# It gives the place of each of a batch's features, or -1, and the notes that those places index.
FindNotes = Callable[[Batch], tuple[Array, Array]]


class StackScorer:
    """The linear outputs, plus the share of the corrections that is trusted. Threads may share it.

    Both are in the linear model's units, which `origin` and `unit` turn into outputs.
    """

    def __init__(self, dense: Mapping[str, Array], find_notes: FindNotes) -> None:
        self._find_notes = find_notes
        self._slots = slots_of(dense)
        # Copies, so that mapped and loaded arrays use the same compiled kernels.
        self._biases = np.array(dense["bias"])
        self._layers = Layers.of(np.array(dense["network"]), len(self._biases))
        self._standards = Standards(np.array(dense["centres"]), np.array(dense["factors"]))
        self.stand_ins = StandIns.from_saved(dense, note_width(len(self._biases)))
        self._share = float(dense["trust"])
        self._origin = dense["origin"]
        self._unit = dense["unit"]

    @staticmethod
    def over_tables(
        dense: Mapping[str, Array], tables: Mapping[str, ServingTable]
    ) -> "StackScorer":
        return StackScorer(dense, partial(_notes_in, tables[WEIGHTS]))

    def outputs(self, batch: Batch) -> Array:
        return self.finished(self.raw(batch, *self._find_notes(batch)), batch)

    def raw(self, batch: Batch, places: Array, notes: Array) -> Array:
        linear, corrections = self.parts(batch, places, notes, with_network=self._share > 0)
        raw: Array = linear + self._share * corrections
        return raw

    def finished(self, raw: Array, batch: Batch) -> Array:
        outputs = self._origin + self._unit * raw
        return batch.with_bases(outputs if len(self._biases) > 1 else outputs[:, 0])

    def parts(
        self, batch: Batch, places: Array, notes: Array, *, with_network: bool = True
    ) -> tuple[Array, Array]:
        """The linear outputs, and the whole corrections."""
        linear, corrections = np.zeros((2, len(batch), len(self._biases)))
        step = max(_NUMBERS_AT_ONCE // self._slots.inputs, 1)
        places = np.where(batch.ids == TYPICAL_ID, TYPICAL_PLACE, places)
        features = batch.fields, places, batch.values
        stand_ins = self.stand_ins.vectors
        for start in range(0, len(batch), step):
            rows = slice(start, start + step)
            offsets = batch.offsets[start : start + step + 1]
            linear[rows], inputs = self._slots.fill(
                offsets, features, notes, stand_ins, self._biases
            )
            if with_network:
                hidden = np.empty((len(inputs), HIDDEN), np.float32)
                forward(inputs, self._standards, self._layers, hidden, corrections[rows])
        return linear, corrections


def slots_of(dense: Mapping[str, Array]) -> Slots:
    return Slots(len(dense["bias"]), int(dense["slots"]), np.array(dense["spans"]))


def _notes_in(table: ServingTable, batch: Batch) -> tuple[Array, Array]:
    rows = table.find(batch.fields, batch.ids)
    if table.rows.dtype == np.float32:
        return rows, table.rows
    known = np.flatnonzero(rows >= 0)
    notes = table.rows.take(rows[known], 0).astype(np.float32)
    rows[known] = np.arange(len(known))
    return rows, notes

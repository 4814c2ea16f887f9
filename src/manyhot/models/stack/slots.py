"""Where the notes on a row's features stand among the network's inputs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from manyhot.arrays import Array
from manyhot.data.buffers import recycled
from manyhot.data.features.schema import Column, Schema
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import prefetch
from manyhot.kernels.cpu.serving import find_stand_in
from manyhot.models.stack.notes import NO_NOTE, least_spreads, note_width

# Past this many inputs, fields share slots.
_MAX_INPUTS = 1024
_AHEAD = 32

# Each feature's field, the place of its note, and its value. The place is -1 if it has no note,
# and TYPICAL_PLACE if it stands for a typical value.
Features = tuple[Array, Array, Array]
TYPICAL_PLACE = -2


@dataclass(frozen=True)
class Slots:
    """A slot holds one note. The inputs are the linear model's outputs, and then the slots.

    A field has a slot for each feature of a usual cell. Any further ones are added to its last.

    Attributes:
        spans: each field's first and last slot.
    """

    outputs: int
    count: int
    spans: Array

    @staticmethod
    def for_schema(schema: Schema, outputs: int) -> "Slots":
        return Slots(outputs, 0, np.empty((0, 2), np.int32)).with_more(slots_wanted(schema))

    def with_more(self, wanted: Array) -> "Slots":
        """With further fields, which get the slots that they want for as long as any are left."""
        most = max(_MAX_INPUTS // note_width(self.outputs), 1)
        firsts = (self.count + np.cumsum(wanted) - wanted) % most
        lasts = np.minimum(firsts + wanted, most) - 1
        spans = np.concatenate([self.spans, np.column_stack([firsts, lasts])], dtype=np.int32)
        return Slots(self.outputs, min(self.count + int(wanted.sum()), most), spans)

    @property
    def inputs(self) -> int:
        return self.outputs + self.count * note_width(self.outputs)

    @property
    def least_spreads(self) -> Array:
        """For each input."""
        of_note = least_spreads(self.outputs)
        return np.concatenate([of_note[self.outputs : -1], np.tile(of_note, self.count)])

    def fill(
        self, offsets: Array, features: Features, notes: Array, stand_ins: Array, biases: Array
    ) -> tuple[Array, Array]:
        """The rows' linear outputs and their inputs."""
        count = len(offsets) - 1
        linear = np.empty((count, self.outputs))
        inputs = recycled((count, self.inputs), np.float32)
        fill_slots = _fill_kernel(self.outputs)
        fill_slots(offsets, features, notes, stand_ins, self.spans, biases, linear, inputs)
        return linear, inputs


def slots_wanted(schema: Schema) -> Array:
    """For each field."""
    return np.array([*map(_usual_features, schema.columns)] + [1] * len(schema.crosses), int)


def _usual_features(column: Column) -> int:
    """As `data.kernels.features` writes them. A list counts as one."""
    if column.role == "integer":
        return 3 if column.bits else 2
    if column.role == "time":
        return 5 if column.has_months else 3
    return 3 if column.role in ("amount", "open") else 1


@functools.cache
def _fill_kernel(outputs: int) -> Callable[..., None]:
    width = note_width(outputs)

    @inline
    def add_note(note: Array, value: float, linear: Array, inputs: Array, at: int) -> None:
        for k in range(outputs):
            linear[k] += np.float64(value) * note[k]
        for column in range(width):
            inputs[np.uint64(at + column)] += value * note[column]

    @kernel
    def fill_slots(
        offsets: Array,
        features: Features,
        notes: Array,
        stand_ins: Array,
        spans: Array,
        biases: Array,
        linear: Array,
        inputs: Array,
    ) -> None:
        fields, places, values = features
        last_feature = np.uint64(len(places) - 1)
        for row in range(len(inputs)):
            own = inputs[row]
            for column in range(len(own)):
                own[column] = 0
            for k in range(outputs):
                linear[row, k] = biases[k]
            field, slot = -1, 0
            for i in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
                prefetch(notes, places[min(i + np.uint64(_AHEAD), last_feature)] * width)
                span = spans[np.uint64(fields[i])]
                slot = min(slot + 1, span[1]) if fields[i] == field else span[0]
                field = fields[i]
                place, at = places[i], outputs + slot * width
                if place >= 0 and notes[np.uint64(place), width - 1] != NO_NOTE:
                    add_note(notes[np.uint64(place)], values[i], linear[row], own, at)
                elif values[i] == 1 and field < len(stand_ins):
                    first, is_typical = offsets[row], place == TYPICAL_PLACE
                    found = find_stand_in(stand_ins, fields, first, int(np.int64(i)), is_typical)
                    add_note(stand_ins[found], values[i], linear[row], own, at)
            for k in range(outputs):
                own[k] = linear[row, k]

    return fill_slots

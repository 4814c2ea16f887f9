"""Turn blocks of cells into batches, by a schema."""

from collections.abc import Iterator

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.buffers import recycled
from manyhot.data.cells import LIST_SEPARATOR, BadRow, Cells, excerpt, number_room
from manyhot.data.features.labels import LabelReader, empty_cells, read_weights
from manyhot.data.features.schema import Schema
from manyhot.data.features.times import TimeColumn
from manyhot.data.kernels import features
from manyhot.data.kernels.features import MAX_ROW_FEATURES
from manyhot.data.kernels.tokens import Out
from manyhot.errors import InputError

_ROLE_CODES = {
    "id": features.AS_ID,
    "integer": features.AS_INTEGER,
    "amount": features.AS_AMOUNT,
    "multi": features.AS_MULTI,
    "vector": features.AS_VECTOR,
    "weighted": features.AS_WEIGHTED,
    "time": features.AS_TIME,
}
CELLS_AT_ONCE = 512


def feature_plan(schema: Schema) -> tuple[Array, Array]:
    """The columns and the crosses, as `write_features` takes them."""
    plan = np.zeros(len(schema.columns), features.PLAN)
    plan["column"] = np.arange(len(plan))
    plan["role"] = [_ROLE_CODES[column.role] for column in schema.columns]
    plan["separator"] = [ord(column.separator or "\0") for column in schema.columns]
    plan["bits"] = [column.bits for column in schema.columns]
    plan["time"] = np.cumsum(plan["role"] == features.AS_TIME) - 1
    places = {name: place for place, name in enumerate(schema.names)}
    widest = max(map(len, schema.crosses), default=0)
    crosses = np.full((len(schema.crosses), widest), -1, np.int64)
    for row, members in zip(crosses, schema.crosses, strict=True):
        row[: len(members)] = [places[name] for name in members]
    return plan, crosses


class Encoder:
    """Turns cells into batches. With `labels` it reads labels and weights too.

    A row with no label gets weight 0. Threads share an encoder, so whatever a log's earlier rows
    settle for its later ones is settled after `background.wait_for_earlier`.
    """

    def __init__(self, schema: Schema, labels: LabelReader | None = None) -> None:
        self._schema = schema
        self._labels = labels
        self._names = schema.names
        self._plan, self._crosses = feature_plan(schema)
        self._most_in_row = features.MAX_PER_CELL * len(schema.columns) + len(schema.crosses)
        if any(column.holds_many for column in schema.columns):
            self._most_in_row = MAX_ROW_FEATURES
        self._optional_targets = schema.layout.format == "vw"
        self._times = [TimeColumn(c.name, c.date_order) for c in schema.columns if c.role == "time"]
        self._checked_source: str | None = None

    def encode_rows(self, cells: Cells) -> Iterator[tuple[Cells, Batch] | BadRow]:
        """Each batch beside its own rows of cells, and between them the rows that are bad."""
        while len(cells):
            try:
                for batch in self.encode(cells):
                    if len(batch) == len(cells):
                        yield cells, batch
                        return
                    yield cells.slice(0, len(batch)), batch
                    cells = cells.slice(len(batch))
            except BadRow as bad:
                row = int(cells.records.searchsorted(bad.record))
                yield from self.encode_rows(cells.slice(0, row))
                yield bad.with_traceback(None)
                cells = cells.slice(row + 1)

    def encode(self, cells: Cells) -> Iterator[Batch]:
        if cells.source != self._checked_source:
            self._check_forms(cells)
        labels, weights = self._targets(cells)
        times = np.empty((len(cells), len(self._times)))
        for place, column in enumerate(self._times):
            times[:, place] = column.seconds(cells)
        plan = self._plan.copy()
        plan["column"] = [cells.columns[name] for name in self._names]
        width = cells.spans.shape[1]
        short = np.empty((3, max(CELLS_AT_ONCE // width, 1) * width), np.int64)
        done = 0
        while done < len(cells):
            offsets = np.empty(len(cells) - done + 1, np.int64)
            out = self._room(len(cells) - done)
            rows, fault = features.write_features(
                cells.text,
                cells.spans[done:],
                times[done:],
                plan,
                self._crosses,
                cells.number_style,
                number_room(),
                short,
                offsets,
                out,
            )
            if fault != features.NO_FAULT:
                problem = "whose comma could mark decimals or thousands; pass --decimal , or ."
                raise cells.fault(done + rows, self._names[fault], problem)
            if rows == 0:
                raise BadRow(
                    f"{cells.source}, record {cells.records[done]}: its many-valued cells and "
                    f"crosses pass the limit of {MAX_ROW_FEATURES:,} features in a row",
                    cells.records[done],
                )
            fields, ids, values = (array[: offsets[rows]] for array in out)
            taken = slice(done, done + rows)
            yield Batch(offsets[: rows + 1], fields, ids, values, labels[taken], weights[taken])
            done += rows

    def _room(self, rows: int) -> Out:
        """Arrays for fields, IDs and values. A small block must not hold on to a large one's."""
        size = min((rows + 1) * self._most_in_row, MAX_ROW_FEATURES)
        memory = recycled((4, size), np.int32)
        return memory[2], memory[:2].reshape(-1).view(np.int64), memory[3].view(np.float32)

    def _targets(self, cells: Cells) -> tuple[Array, Array]:
        if self._labels is None:
            return np.zeros(len(cells), np.float32), np.ones(len(cells))
        unlabelled = np.zeros(len(cells), bool)
        if self._optional_targets:
            unlabelled = empty_cells(cells, self._schema.label)
        labels = self._labels.read(cells, self._schema.label, unlabelled)
        weights = np.ones(len(cells))
        if self._schema.weight is not None:
            weights = read_weights(cells, self._schema.weight, may_be_empty=self._optional_targets)
        weights[unlabelled] = 0
        return labels, weights

    def _check_forms(self, cells: Cells) -> None:
        """Many values read as one would be an unknown ID, and no error would show."""
        for column in self._schema.columns:
            name = excerpt(column.name)
            if cells.forms is None and column.separator == LIST_SEPARATOR:
                raise InputError(
                    f"{cells.source}: the model reads lists in column {name}, and knows no "
                    "separator for text; give Parquet, or train with --multi"
                )
            if cells.forms and column.name in cells.forms and not column.holds_many:
                raise InputError(
                    f"{cells.source}: column {name} holds many values, but the model reads one"
                )
        self._checked_source = cells.source

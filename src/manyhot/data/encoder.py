"""Turn blocks of cells into batches, by a schema."""

from collections.abc import Iterator

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.cells import Cells, number_room
from manyhot.data.schema import Schema
from manyhot.errors import InputError
from manyhot.kernels.cpu import cells_features as features
from manyhot.kernels.cpu.text_values import DECIMAL, FALSE_ID, INTEGER, TRUE_ID

MAX_ROW_FEATURES = 1 << 20
_ROLE_CODES = {
    "id": features.AS_ID,
    "integer": features.AS_INTEGER,
    "amount": features.AS_AMOUNT,
    "multi": features.AS_MULTI,
}
_CELLS_AT_ONCE = 512
_MAX_WEIGHT = 1e30


class Encoder:
    """Reads the label and the weight from blocks that have those columns."""

    def __init__(self, schema: Schema, *, labelled: bool) -> None:
        self._schema = schema
        self._labelled = labelled
        self._names = schema.names
        self._plan = np.zeros(len(schema.columns), features.PLAN)
        self._plan["role"] = [_ROLE_CODES[column.role] for column in schema.columns]
        self._plan["separator"] = [ord(column.separator or "\0") for column in schema.columns]
        self._plan["bits"] = [column.bits for column in schema.columns]
        widest = max(map(len, schema.crosses), default=0)
        self._crosses = np.full((len(schema.crosses), widest), -1, np.int64)
        for row, members in zip(self._crosses, schema.crosses, strict=True):
            row[: len(members)] = [self._names.index(name) for name in members]
        self._negative: float | None = None

    def encode(self, cells: Cells) -> Iterator[Batch]:
        labels = self._labels(cells) if self._labelled else np.zeros(len(cells), np.float32)
        weighted = self._labelled and self._schema.weight is not None
        weights = self._weights(cells) if weighted else np.ones(len(cells))
        plan = self._plan.copy()
        plan["column"] = [cells.columns[name] for name in self._names]
        width = cells.spans.shape[1]
        short = np.empty((3, max(_CELLS_AT_ONCE // width, 1) * width), np.int64)
        done = 0
        while done < len(cells):
            offsets = np.empty(len(cells) - done + 1, np.int64)
            fields, ids, values = (np.empty(MAX_ROW_FEATURES, kind) for kind in ("i4", "i8", "f4"))
            out = fields, ids, values
            rows, fault = features.write_features(
                cells.text,
                cells.spans[done:],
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
                raise InputError(
                    f"{cells.source}, record {cells.records[done]}: its many-valued cells and "
                    f"crosses pass the limit of {MAX_ROW_FEATURES:,} features in a row"
                )
            fields, ids, values = (array[: offsets[rows]] for array in out)
            taken = slice(done, done + rows)
            yield Batch(offsets[: rows + 1], fields, ids, values, labels[taken], weights[taken])
            done += rows

    def _labels(self, cells: Cells) -> Array:
        column = self._schema.label
        kinds, amounts, ids = cells.numbers(column)
        amounts[(kinds != INTEGER) & (kinds != DECIMAL)] = np.nan
        amounts[ids == TRUE_ID], amounts[ids == FALSE_ID] = 1, 0
        # Both 0 and -1 in one log would be three classes, so the first of them settles it.
        if self._negative is None and len(found := amounts[(amounts == 0) | (amounts == -1)]):
            self._negative = found[0]
        valid = (amounts == 1) | (amounts == self._negative)
        if not valid.all():
            problem = "which is not a label; labels are 0 and 1, -1 and 1, or true and false"
            raise cells.fault(int(valid.argmin()), column, problem)
        labels: Array = (amounts == 1).astype(np.float32)
        return labels

    def _weights(self, cells: Cells) -> Array:
        assert self._schema.weight is not None
        kinds, amounts, _ = cells.numbers(self._schema.weight)
        valid = (
            ((kinds == INTEGER) | (kinds == DECIMAL)) & (amounts >= 0) & (amounts <= _MAX_WEIGHT)
        )
        if not valid.all():
            problem = f"which is not a weight; weights are numbers from 0 to {_MAX_WEIGHT}"
            raise cells.fault(int(valid.argmin()), self._schema.weight, problem)
        return amounts

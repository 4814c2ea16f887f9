"""A model ready to score."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema
from manyhot.models.linear.scorer import Scorer
from manyhot.models.saved import open_model, serving_tables
from manyhot.serving.requests import RequestReader, Row
from manyhot.table.serving import ServingTable


class Scores(Protocol):
    def logits(self, batch: Batch) -> Array: ...


@dataclass
class Predictor:
    """Outputs are logits, or for regression the predictions. Threads may share it.

    `table` has the IDs that the model knows. A model with hashed weights has none. `state` is
    that of the checkpoint that it was loaded from.
    """

    schema: Schema
    scorer: Scores
    table: ServingTable | None = None
    state: Mapping[str, Any] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Predictor, (self.schema, self.scorer, self.table, self.state)

    @staticmethod
    def load(directory: Path) -> "Predictor":
        with open_model(directory) as (checkpoint, schema):
            (dense,) = checkpoint.parts("dense")
            tables = serving_tables(checkpoint, dense)
        state = checkpoint.state
        if state["model"] == "linear":
            return Predictor(schema, Scorer(tables["table"], dense), tables["table"], state)
        from manyhot.models.deep.scorer import DeepScorer

        return Predictor(schema, DeepScorer(state, dense, tables), tables.get("table"), state)

    def outputs(self, batches: Iterable[Batch]) -> Array:
        return np.concatenate([np.empty(0), *map(self.scorer.logits, batches)])

    def request_outputs(self, rows: Sequence[Row]) -> Array:
        reader, scorer = self._requests, self.scorer
        if not reader.read_quickly(rows):
            return self.outputs(reader.read(rows))
        work = reader.workspace
        if isinstance(scorer, Scorer):
            return scorer.score(len(rows), work.offsets, work.features, work.spare_rows)
        return scorer.logits(work.batch(len(rows)))

    @functools.cached_property
    def _requests(self) -> RequestReader:
        return RequestReader(self.schema)

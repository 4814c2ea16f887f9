"""A saved model, loaded for scoring."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.labels import LabelReader
from manyhot.data.features.schema import Schema
from manyhot.models.kinds import saved_kind
from manyhot.models.learner import Scorer
from manyhot.models.linear.scorer import LinearScorer
from manyhot.models.losses import loss_of
from manyhot.models.losses.loss import Loss
from manyhot.models.saved import DENSE, WEIGHTS, ModelState, PackedModel, SavedModel, open_model
from manyhot.models.stand_ins import StandIns
from manyhot.table.serving import ServingTable


@dataclass(frozen=True)
class ScoringModel:
    """The part of a model that an export holds. It needs no torch, and threads may share it."""

    state: ModelState
    dense: Mapping[str, Array]
    tables: Mapping[str, ServingTable]
    scorer: Scorer
    digest: str | None = None

    @staticmethod
    def load(directory: Path) -> "ScoringModel":
        with open_model(directory) as saved:
            return ScoringModel.of(saved)

    @staticmethod
    def of(
        saved: SavedModel, dtype: str = "float32", *, drop_zeros: bool = False
    ) -> "ScoringModel":
        kind = saved_kind(saved.state.kind)
        dense = saved.dense()
        # In a field that has a stand-in, an ID without its row would be taken for a new value.
        has_new = StandIns.from_saved(dense, 0).has_new
        tables = saved.serving_tables(dtype, np.flatnonzero(has_new) if drop_zeros else None)
        scorer = kind.scorer(saved.state, dense, tables)
        return ScoringModel(saved.state, dense, tables, scorer, saved.digest)

    @property
    def kind(self) -> str:
        return self.state.kind

    @property
    def schema(self) -> Schema:
        return self.state.schema

    @functools.cached_property
    def loss(self) -> Loss:
        return loss_of(self.schema)

    @property
    def known_ids(self) -> ServingTable | None:
        """The IDs that have a weight. A model with hashed weights has no such table."""
        return self.tables.get(WEIGHTS)

    def label_reader(self) -> LabelReader:
        return self.loss.label_reader(self.schema)

    def outputs_and_rows(self, batch: Batch) -> tuple[Array, Array | None]:
        """The outputs, and each feature's row among the `known_ids`, with -1 if it has none."""
        if self.known_ids is None:
            return self.scorer.outputs(batch), None
        if not isinstance(self.scorer, LinearScorer):
            return self.scorer.outputs(batch), self.known_ids.find(batch.fields, batch.ids)
        # Finding the rows is nearly all of its work, so it is not done twice.
        rows = np.empty(len(batch.ids), np.int64)
        features = batch.fields, batch.ids, batch.values
        outputs = self.scorer.score(len(batch), batch.offsets, features, rows)
        return batch.with_bases(outputs), rows

    def as_export(self, dtype: str) -> PackedModel:
        """`dtype` is that of the tables."""
        groups: dict[str, list[Mapping[str, Array]]] = {DENSE: [self.dense]}
        groups |= {name: [table.arrays()] for name, table in self.tables.items()}
        origin = self.state.provenance.exported_from or self.digest
        provenance = replace(self.state.provenance, exported_from=origin)
        state = replace(
            self.state, provenance=provenance, export=dtype, finished=None, unfinished=None
        )
        return PackedModel(state, groups)

    def __reduce__(self) -> tuple[Any, ...]:
        return ScoringModel.of, (self.as_export(self.state.export or "float32"),)

"""Score batches and requests with a model."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.models.linear.scorer import LinearScorer
from manyhot.models.model import Model
from manyhot.models.scoring import ScoringModel
from manyhot.serving.requests import RequestReader, Row


class Predictor:
    """A model's outputs for batches and for lists of dicts. Threads may share it."""

    def __init__(self, model: Model | ScoringModel) -> None:
        self.model = model
        self.schema = model.schema
        self._scorer = model.scorer

    def __reduce__(self) -> tuple[Any, ...]:
        return Predictor, (self.model,)

    def outputs(self, batches: Iterable[Batch]) -> Array:
        return np.concatenate([np.empty(0), *map(self._scorer.outputs, batches)])

    def request_outputs(self, rows: Sequence[Row]) -> Array:
        reader, scorer = self._requests, self._scorer
        if not reader.read_quickly(rows):
            return self.outputs(reader.read(rows))
        work = reader.workspace
        if isinstance(scorer, LinearScorer):
            # Making a batch would take as long as scoring one row.
            return scorer.score(len(rows), work.offsets, work.features, work.spare_rows)
        return scorer.outputs(work.batch(len(rows)))

    @functools.cached_property
    def _requests(self) -> RequestReader:
        return RequestReader(self.schema)

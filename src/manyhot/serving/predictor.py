"""Score batches and requests with a model."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.crossing import Crossing, without_late_crosses
from manyhot.errors import InputError
from manyhot.models.kinds import saved_kind
from manyhot.models.learner import Scorer
from manyhot.models.linear.scorer import LinearScorer, LiveScorer
from manyhot.models.model import Model
from manyhot.models.scoring import ScoringModel
from manyhot.serving.choosing import Chooser
from manyhot.serving.context import Division, empty_rows, with_context
from manyhot.serving.explanation import Explainer
from manyhot.serving.requests import RequestReader, Row, with_offsets

Score = Callable[[Batch], Array]

# Each holds the working space of two readers, and a service sends few shapes of request.
_DIVISIONS_KEPT = 16
_MOST_KEYS_KEPT = 4096
# Up to so many cells, copying a context into each row is quicker than reading it apart.
_MOST_COPIED_CELLS = 600


class Predictor:
    """A model's outputs for batches and for lists of dicts. Threads may share it."""

    def __init__(self, model: Model | ScoringModel) -> None:
        self.model = model
        self.schema = model.schema
        self.is_additive = saved_kind(model.kind).is_additive
        # Crosses are added once a context has joined the rows, so that it is read only once.
        self._uncrossed = self.schema if self.is_additive else without_late_crosses(self.schema)
        self._crossing = Crossing(self._uncrossed, self.schema)
        self._lists = {column.name for column in self.schema.columns if column.may_hold_many}
        self._kept_division = functools.lru_cache(_DIVISIONS_KEPT)(
            functools.partial(Division, self._uncrossed)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Predictor, (self.model,)

    @functools.cached_property
    def scorer(self) -> Scorer:
        """Made at first use, since a model on a GPU copies its tables to the host for it."""
        return self.model.scorer

    @functools.cached_property
    def base(self) -> Array:
        """The output of a row without features."""
        base: Array = self.scorer.outputs(empty_rows(1))[0]
        return base

    @functools.cached_property
    def explainer(self) -> Explainer:
        return Explainer(self.schema, self.scorer, is_additive=self.is_additive)

    @functools.cached_property
    def chooser(self) -> Chooser:
        return Chooser(self.model)

    @functools.cached_property
    def requests(self) -> RequestReader:
        return RequestReader(self.schema)

    def outputs(self, batches: Iterable[Batch]) -> Array:
        return self.joined(map(self.scorer.outputs, batches))

    def request_outputs(self, rows: Sequence[Row], context: Row | None = None) -> Array:
        whole = rows if context is None else self.whole_rows(context, rows)
        reader, scorer = self.requests, self.scorer
        if whole is not None and self.schema.offset is None and reader.read_quickly(whole):
            work = reader.workspace
            if isinstance(scorer, (LinearScorer, LiveScorer)):
                # Making a batch would take as long as scoring one row.
                return scorer.score(len(rows), work.offsets, work.features, work.spare_rows)
            return scorer.outputs(work.batch(len(rows)))
        if context is None:
            return self.outputs(with_offsets(reader.read(rows), self.schema, rows))
        return self.candidate_outputs(self.division(context, rows), context, rows)

    def whole_rows(self, context: Row, rows: Sequence[Row]) -> list[Row] | None:
        """The rows with the context in each, if that is the quicker way to score them."""
        if type(context) is not dict or type(rows) is not list:
            return None
        if len(context) * len(rows) > _MOST_COPIED_CELLS or not self._lists.isdisjoint(context):
            return None
        try:
            return [{**context, **row} for row in rows]
        except TypeError:  # The other way names the fault.
            return None

    def division(self, context: Row, rows: Sequence[Row]) -> Division:
        kinds = {type(context), *map(type, rows)}
        if not all(issubclass(kind, Mapping) for kind in kinds):
            raise InputError("a context is a dict, and goes with rows that are a list of dicts")
        keys = frozenset(context), frozenset().union(*rows)
        if sum(map(len, keys)) > _MOST_KEYS_KEPT:
            return Division(self._uncrossed, *keys)
        return self._kept_division(*keys)

    def candidate_outputs(
        self, division: Division, context: Row, rows: Sequence[Row], score: Score | None = None
    ) -> Array:
        """The outputs of rows that share a context. `score` may stand in for the scorer."""
        score = score or self.scorer.outputs
        shared, batches = division.read(context, rows)
        if not self.is_additive:
            whole = (piece for own in batches for piece in with_context(shared, own))
            return self.joined(score(self._crossing(piece)) for piece in whole)
        # The weight says how many rows this one stands for.
        shared_output = score(replace(shared, weights=shared.weights * len(rows)))[0]
        outputs: Array = self.joined(map(score, batches)) + (shared_output - self.base)
        return outputs

    def joined(self, pieces: Iterable[Array], score: Score | None = None) -> Array:
        """The pieces as one array. `score` is what made them, unless the scorer did."""
        held = list(pieces)
        if len(held) == 1:
            return held[0]
        return np.concatenate(held) if held else (score or self.scorer.outputs)(empty_rows(0))

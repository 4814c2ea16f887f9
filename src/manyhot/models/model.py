"""A model in memory, of any kind."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.checkpoint.part import Part
from manyhot.checkpoint.store import RankParts
from manyhot.data.features.schema import Schema
from manyhot.errors import CheckpointError
from manyhot.models.fields import FieldChange
from manyhot.models.kinds import saved_kind
from manyhot.models.learner import Learner, Scorer, Setup
from manyhot.models.losses import loss_of
from manyhot.models.losses.loss import Loss
from manyhot.models.provenance import Provenance
from manyhot.models.saved import WEIGHTS, ModelState, PackedModel, SavedModel


@dataclass
class Model:
    """A learner, with the name of its kind and what it has been through.

    Attributes:
        digest: that of the saved model which it is, or which it has gone on from.
        unseen: as in `ModelState`.
    """

    kind: str
    learner: Learner
    rows: int = 0
    curve: list[dict[str, Any]] = field(default_factory=list)
    provenance: Provenance = field(default_factory=Provenance)
    digest: str | None = None
    unseen: dict[str, list[float]] = field(default_factory=dict)

    @staticmethod
    def restore(saved: SavedModel, setup: Setup | None = None) -> "Model":
        """A saved model that can go on learning. By default it does so on the CPU, alone."""
        state = saved.state
        check_trainable(saved)
        setup = setup or Setup(state.schema, state.settings)
        kind = saved_kind(state.kind)
        digest = saved.digest
        if setup.schema.field_members != state.schema.field_members:
            saved = kind.with_fields(saved, FieldChange.between(state.schema, setup.schema))
        learner = kind.load_learner(setup, saved)
        curve, unseen = list(state.curve), dict(state.unseen)
        return Model(state.kind, learner, state.rows, curve, state.provenance, digest, unseen)

    @property
    def schema(self) -> Schema:
        return self.learner.setup.schema

    @functools.cached_property
    def loss(self) -> Loss:
        return loss_of(self.schema)

    @property
    def scorer(self) -> Scorer:
        """A scorer that holds only until more is learned."""
        return self.learner.scorer()

    def outline(self) -> ModelState:
        with self.packed() as packed:
            return packed.state

    @contextlib.contextmanager
    def packed(self) -> Iterator[PackedModel]:
        with self.learner.packed() as learner:
            state = ModelState(
                kind=self.kind,
                schema=self.schema,
                settings=self.learner.setup.settings,
                rows=self.rows,
                curve=self.curve,
                unseen=self.unseen,
                tables=learner.tables,
                learner=learner.state,
                provenance=self.provenance,
            )
            yield PackedModel(state, learner.groups)

    def set_aside(self) -> SavedModel:
        with self.packed() as packed:
            return packed.set_aside()

    def save(
        self,
        directory: Path,
        *,
        overwrite: bool = False,
        finished: dict[str, Any] | None = None,
        source: Path | None = None,
    ) -> int:
        """Returns the number of weights that are not zero, which are counted on the way out."""
        ranks = self.learner.setup.ranks
        nonzero = []

        def counted(parts: Iterable[Part]) -> Iterator[Part]:
            for part in parts:
                if "weight" in part:
                    nonzero.append(int(np.count_nonzero(own_weights(part["weight"], self.schema))))
                yield part

        with self.packed() as packed:
            groups = dict(packed.groups)
            if WEIGHTS in groups:
                groups[WEIGHTS] = RankParts(counted(groups[WEIGHTS]))
            state = replace(packed.state, finished=finished)
            PackedModel(state, groups).write(
                directory, overwrite=overwrite, ranks=ranks, source=source
            )
        return ranks.total(sum(nonzero))

    def __reduce__(self) -> tuple[Any, ...]:
        with self.packed() as packed:
            groups = {name: list(parts) for name, parts in packed.groups.items()}
        return Model.restore, (PackedModel(packed.state, groups),)


def own_weights(rows: Array, schema: Schema) -> Array:
    """Each ID's weight for each output, from rows of `WEIGHTS`. A stack's go on with notes."""
    return rows[:, : loss_of(schema).output_count]


def check_trainable(saved: SavedModel) -> None:
    if saved.state.export:
        raise CheckpointError(
            f"{saved.source.name} is an export, which lacks the optimizer state and the "
            "counters that training needs; use the model that it was exported from"
        )

"""A model in memory, of any kind."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeAlias, cast

from manyhot.arrays import Array
from manyhot.checkpoint.part import Part
from manyhot.checkpoint.store import Checkpoint, Shard, read_checkpoint, write_checkpoint
from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema
from manyhot.data.spool import Spool
from manyhot.errors import CheckpointError
from manyhot.models.linear.learner import Learner as LinearLearner
from manyhot.models.linear.sharded import ShardedLearner
from manyhot.models.settings import Settings
from manyhot.models.targets import Targets
from manyhot.ranks import SINGLE_PROCESS, Ranks
from manyhot.serving.predictor import Scores
from manyhot.training.options import MODELS

Packed: TypeAlias = tuple[dict[str, Any], Mapping[str, Iterable[Part]]]


class Learner(Protocol):
    """What `online.learner.Learner` and `deep.learner.DeepLearner` have in common."""

    settings: Settings
    targets: Targets
    ranks: Ranks

    def learn(
        self,
        batches: Iterable[Batch],
        *,
        fresh: bool = True,
        overlap: bool = False,
        span: tuple[int, int] | None = None,
    ) -> Iterator[tuple[Batch, Array]]: ...
    def whole_steps(self, rows: int, *, fresh: bool) -> int: ...
    def logits(self, batch: Batch) -> Array: ...
    def finish(self) -> None: ...
    def sizes(self) -> dict[str, int]: ...
    def nonzero_weights(self, part: Part) -> int: ...
    def scorer(self) -> Scores: ...
    def packed(self) -> AbstractContextManager[Packed]: ...


@dataclass
class Model:
    kind: str
    schema: Schema
    learner: Learner
    rows: int = 0
    curve: list[dict[str, Any]] = field(default_factory=list)

    def scorer(self) -> Scores:
        """It reads the model's own tables, so it holds only until the model learns again."""
        return self.learner.scorer()

    def save(
        self, directory: Path, *, overwrite: bool = False, run: Mapping[str, Any] | None = None
    ) -> int:
        """Returns the number of non-zero linear weights, counted on the way out."""
        nonzero, ranks = [], self.learner.ranks

        def counted(parts: Iterable[Part]) -> Iterator[Part]:
            for part in parts:
                nonzero.append(self.learner.nonzero_weights(part) if "weight" in part else 0)
                yield part

        with self.packed() as (state, groups):
            groups = {x: Shard(counted(y)) if x == "table" else y for x, y in groups.items()}
            write_checkpoint(
                directory, state | {"run": run}, groups, replace=overwrite, ranks=ranks
            )
        return ranks.total(sum(nonzero))

    @contextlib.contextmanager
    def packed(self) -> Iterator[Packed]:
        """The state and the groups of a checkpoint."""
        with self.learner.packed() as (learner, groups):
            known = {"model": self.kind, "schema": self.schema.to_json(), "rows": self.rows}
            yield known | {"curve": self.curve, "learner": learner}, groups

    def __reduce__(self) -> tuple[Any, ...]:
        with self.packed() as (state, groups):
            return _unpickled, (state, {name: list(parts) for name, parts in groups.items()})


class Snapshot:
    """A checkpoint in a temporary file, so that keeping a model takes no second copy in memory."""

    def __init__(self, state: Mapping[str, Any], groups: Mapping[str, Iterable[Part]]) -> None:
        self.state: dict[str, Any] = json.loads(json.dumps(state))
        self._spool = Spool()
        self.sharded = [name for name, parts in groups.items() if isinstance(parts, Shard)]
        self.groups = {name: [*map(self._spool.put, parts)] for name, parts in groups.items()}

    @staticmethod
    def of(model: Model) -> "Snapshot":
        with model.packed() as packed:
            return Snapshot(*packed)

    def parts(self, group: str, shard: int | None = None) -> Iterator[dict[str, Array]]:
        return map(self._spool.get, self.groups[group])


def load_trained(directory: Path, device: str = "cpu") -> Model:
    """A saved model that can go on learning."""
    with read_checkpoint(directory) as checkpoint:
        check_trainable(checkpoint)
        return restore(checkpoint, device)


def check_trainable(checkpoint: Checkpoint) -> None:
    if checkpoint.state.get("model") not in MODELS:
        raise CheckpointError(
            f"{checkpoint.directory} holds a checkpoint, but not one from manyhot train"
        )
    if checkpoint.state.get("export"):
        raise CheckpointError(
            f"{checkpoint.directory} is an export, which lacks the optimizer state and the "
            "counters that training needs; use the model that it was exported from"
        )


def linear_type(ranks: Ranks) -> type[LinearLearner]:
    return LinearLearner if ranks.size == 1 else ShardedLearner


def restore(
    saved: Checkpoint | Snapshot,
    device: str,
    settings: Settings | None = None,
    ranks: Ranks = SINGLE_PROCESS,
) -> Model:
    checkpoint, state = cast(Checkpoint, saved), saved.state
    settings = settings or Settings(**state["learner"]["settings"])
    learner: Learner
    if state["model"] == "linear":
        learner = linear_type(ranks).load(checkpoint, settings, ranks)
    else:
        from manyhot.models.deep.learner import DeepLearner  # Only deep models need torch.

        learner = DeepLearner.load(checkpoint, settings, device, ranks)
    schema = Schema.from_json(state["schema"])
    return Model(state["model"], schema, learner, state["rows"], list(state["curve"]))


def _unpickled(state: Mapping[str, Any], groups: Mapping[str, Iterable[Part]]) -> Model:
    return restore(Snapshot(state, groups), "cpu")

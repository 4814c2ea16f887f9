"""The kinds of model. Each imports its code only when it is used, since torch takes seconds."""

import contextlib
import importlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from manyhot.errors import CheckpointError
from manyhot.extras import needing

if TYPE_CHECKING:
    from manyhot.arrays import Array
    from manyhot.data.batch import Batch
    from manyhot.models.deep.learner import Design
    from manyhot.models.fields import FieldChange
    from manyhot.models.learner import Learner, Scorer, Setup
    from manyhot.models.saved import ModelState, SavedModel
    from manyhot.table.serving import ServingTable


class Kind(ABC):
    """A kind of model: how to make it, load it and score with it, and what it does by default.

    Attributes:
        own_options: those that it takes of the options that not every kind does.
        makes_passes: whether it validates and searches for crosses unasked, or streams once.
        is_additive: whether its output is a sum over the features.
        has_beliefs: whether its weights are Gaussian beliefs, for which a row may count as many.
        averages_passes: whether each pass starts anew, and the model is the mean of them.
        follows_time: whether its passes go by the clock, if there is one.
        hold_out: which rows validate it, unless the user or a clock says.
        crosses_freely_up_to: the rows up to which it takes the likeliest crosses untried.
        streams_from: the rows from which it streams once, though it makes passes on fewer.
    """

    own_options: tuple[str, ...] = ()
    makes_passes = False
    is_additive = False
    has_beliefs = False
    averages_passes = False
    follows_time = False
    hold_out = "random"
    crosses_freely_up_to = 0
    streams_from: int | None = None

    def most_passes(self, rows: int) -> int | None:
        """Its own limit for a log of so many rows, if it has one."""
        return None

    def start_importing(self) -> None:  # noqa: B027
        """Begin, on another thread, any slow import that a learner will need."""

    @abstractmethod
    def new_learner(self, setup: "Setup", sample: Callable[[int], "Batch"]) -> "Learner":
        """`sample(n)` gives up to n of the first rows, which will still be learned."""

    @abstractmethod
    def load_learner(self, setup: "Setup", saved: "SavedModel") -> "Learner": ...

    @abstractmethod
    def with_fields(self, saved: "SavedModel", change: "FieldChange") -> "SavedModel":
        """The model for `load_learner`, with fields added or dropped and all else as it is."""

    @abstractmethod
    def scorer(
        self,
        state: "ModelState",
        dense: Mapping[str, "Array"],
        tables: Mapping[str, "ServingTable"],
    ) -> "Scorer": ...


class Linear(Kind):
    has_beliefs = True
    is_additive = True
    follows_time = True

    def new_learner(self, setup: "Setup", sample: Callable[[int], "Batch"]) -> "Learner":
        from manyhot.models.linear.learner import SAMPLE_ROWS, LinearLearner

        return LinearLearner.new(setup, sample(SAMPLE_ROWS))

    def load_learner(self, setup: "Setup", saved: "SavedModel") -> "Learner":
        from manyhot.models.linear.learner import LinearLearner

        return LinearLearner.load(setup, saved)

    def with_fields(self, saved: "SavedModel", change: "FieldChange") -> "SavedModel":
        from manyhot.models.linear.fields import with_fields

        return with_fields(saved, change)

    def scorer(
        self,
        state: "ModelState",
        dense: Mapping[str, "Array"],
        tables: Mapping[str, "ServingTable"],
    ) -> "Scorer":
        from manyhot.models.linear.scorer import LinearScorer

        return LinearScorer(dense, tables)


class Stack(Kind):
    makes_passes = True
    has_beliefs = True
    averages_passes = True
    # Shuffled, a row's notes would tell of the hours after it, as they never can in use.
    follows_time = True
    # Its network finds whatever neighbouring rows give away, which a random hold-out would reward.
    hold_out = "time"
    crosses_freely_up_to = 500_000
    streams_from = 1_000_000
    _MAX_PASSES = 8
    # The order of the rows matters less, the more there are. From this many on, one will do.
    _ROWS_FOR_ONE_PASS = 3_000_000

    def most_passes(self, rows: int) -> int:
        return min(max(round((self._ROWS_FOR_ONE_PASS / rows) ** 0.5), 1), self._MAX_PASSES)

    def new_learner(self, setup: "Setup", sample: Callable[[int], "Batch"]) -> "Learner":
        from manyhot.models.linear.learner import SAMPLE_ROWS
        from manyhot.models.stack.learner import StackLearner

        return StackLearner.new(setup, sample(SAMPLE_ROWS))

    def load_learner(self, setup: "Setup", saved: "SavedModel") -> "Learner":
        from manyhot.models.stack.learner import StackLearner

        return StackLearner.load(setup, saved)

    def with_fields(self, saved: "SavedModel", change: "FieldChange") -> "SavedModel":
        from manyhot.models.stack.fields import with_fields

        return with_fields(saved, change)

    def scorer(
        self,
        state: "ModelState",
        dense: Mapping[str, "Array"],
        tables: Mapping[str, "ServingTable"],
    ) -> "Scorer":
        from manyhot.models.stack.scorer import StackScorer

        return StackScorer.over_tables(dense, tables)


@dataclass(frozen=True)
class Deep(Kind):
    """A network over embeddings. It picks its class from `deep.networks` and from `deep.scorer`."""

    network_class: Callable[[Any], Any]
    scorer_class: Callable[[Any], Any]
    own_options: tuple[str, ...] = ("dim", "hashed_weights", "device")
    makes_passes = True

    def start_importing(self) -> None:
        def import_torch() -> None:
            # The learner's own import reports any fault.
            with contextlib.suppress(ImportError, OSError):
                importlib.import_module("torch")

        threading.Thread(target=import_torch).start()

    def new_learner(self, setup: "Setup", sample: Callable[[int], "Batch"]) -> "Learner":
        with needing("torch"):
            from manyhot.models.deep.learner import DeepLearner

        return DeepLearner.new(self._design(), setup, sample)

    def load_learner(self, setup: "Setup", saved: "SavedModel") -> "Learner":
        with needing("torch"):
            from manyhot.models.deep.learner import DeepLearner

        return DeepLearner.load(self._design(), setup, saved)

    def with_fields(self, saved: "SavedModel", change: "FieldChange") -> "SavedModel":
        with needing("torch"):
            from manyhot.models.deep.fields import with_fields

        return with_fields(self._design(), saved, change)

    def scorer(
        self,
        state: "ModelState",
        dense: Mapping[str, "Array"],
        tables: Mapping[str, "ServingTable"],
    ) -> "Scorer":
        from manyhot.models.deep import scorer

        made: Scorer = self.scorer_class(scorer)(state.learner["shape"], dense, tables)
        return made

    def _design(self) -> "Design":
        from manyhot.models.deep import networks, scorer
        from manyhot.models.deep.learner import Design

        return Design(self.network_class(networks), self.scorer_class(scorer))


DEFAULT_KIND = "linear"
KINDS: dict[str, Kind] = {
    "linear": Linear(),
    "stack": Stack(),
    "fm": Deep(lambda networks: networks.FM, lambda scorer: scorer.FMScorer),
    "deepfm": Deep(lambda networks: networks.DeepFM, lambda scorer: scorer.DeepFMScorer),
    "dcn": Deep(lambda networks: networks.DCN, lambda scorer: scorer.DCNScorer),
    "din": Deep(
        lambda networks: networks.DIN,
        lambda scorer: scorer.DINScorer,
        own_options=(*Deep.own_options, "history", "item"),
    ),
}


def saved_kind(name: str) -> Kind:
    if name not in KINDS:
        raise CheckpointError(f"this manyhot knows no model of the kind {name!r}; upgrade it")
    return KINDS[name]

"""The kinds of model. Each imports its code only when it is used, since torch takes seconds."""

import contextlib
import importlib
import pkgutil
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from manyhot.errors import CheckpointError
from manyhot.extras import needing

if TYPE_CHECKING:
    from manyhot.arrays import Array
    from manyhot.data.batch import Batch
    from manyhot.models.fields import FieldChange
    from manyhot.models.learner import Learner, Scorer, Setup
    from manyhot.models.saved import ModelState, SavedModel


@dataclass
class Kind:
    """A kind of model: how to make it, load it and score with it, and what it does by default.

    Attributes:
        package: has its modules `learner`, `scorer` and `fields`.
        learner_name, scorer_name: its classes in the first two, or what makes them.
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

    package: str
    learner_name: str
    scorer_name: str

    own_options: ClassVar[tuple[str, ...]] = ()
    makes_passes = False
    is_additive = False
    has_beliefs = False
    averages_passes = False
    follows_time = False
    hold_out = "random"
    crosses_freely_up_to = 0
    streams_from: ClassVar[int | None] = None

    def most_passes(self, rows: int) -> int | None:
        """Its own limit for a log of so many rows, if it has one."""
        return None

    def start_importing(self) -> None:
        """Begin, on another thread, any slow import that a learner will need."""

    def new_learner(self, setup: "Setup", sample: Callable[[int], "Batch"]) -> "Learner":
        """`sample(n)` gives up to n of the first rows, which will still be learned."""
        learner: type[Learner] = self._find("learner", self.learner_name)
        return learner.new(setup, sample(learner.sample_rows))

    def load_learner(self, setup: "Setup", saved: "SavedModel") -> "Learner":
        learner: type[Learner] = self._find("learner", self.learner_name)
        return learner.load(setup, saved)

    def with_fields(self, saved: "SavedModel", change: "FieldChange") -> "SavedModel":
        """The model for `load_learner`, with fields added or dropped and all else as it is."""
        changed: SavedModel = self._find("fields", "with_fields")(saved, change)
        return changed

    def scorer(
        self, state: "ModelState", dense: Mapping[str, "Array"], tables: Mapping[str, Any]
    ) -> "Scorer":
        """The scorer of a saved model. Only a network has a shape."""
        shape = {"shape": state.learner["shape"]} if "shape" in state.learner else {}
        scorer: Scorer = self._find("scorer", self.scorer_name)(dense=dense, tables=tables, **shape)
        return scorer

    def _find(self, module: str, name: str) -> Any:
        with needing("torch"):
            return pkgutil.resolve_name(f"manyhot.models.{self.package}.{module}:{name}")


class Linear(Kind):
    has_beliefs = True
    is_additive = True
    follows_time = True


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


class Deep(Kind):
    """A network over embeddings."""

    own_options: ClassVar[tuple[str, ...]] = ("dim", "hashed_weights", "device")
    makes_passes = True

    def start_importing(self) -> None:
        def import_torch() -> None:
            # The learner's own import reports any fault.
            with contextlib.suppress(ImportError, OSError):
                importlib.import_module("torch")

        threading.Thread(target=import_torch).start()


class DeepInterest(Deep):
    own_options = (*Deep.own_options, "history", "item")


DEFAULT_KIND = "linear"
KINDS: dict[str, Kind] = {
    "linear": Linear("linear", "LinearLearner", "LinearScorer"),
    "stack": Stack("stack", "StackLearner", "StackScorer.over_tables"),
    "fm": Deep("deep", "FMLearner", "FMScorer"),
    "deepfm": Deep("deep", "DeepFMLearner", "DeepFMScorer"),
    "dcn": Deep("deep", "DCNLearner", "DCNScorer"),
    "din": DeepInterest("deep", "DINLearner", "DINScorer"),
}


def saved_kind(name: str) -> Kind:
    if name not in KINDS:
        raise CheckpointError(f"this manyhot knows no model of the kind {name!r}; upgrade it")
    return KINDS[name]

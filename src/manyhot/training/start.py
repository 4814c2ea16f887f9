"""The model that a training starts from: a new one, a saved one or one in memory."""

from collections.abc import Callable
from typing import Any

from manyhot.checkpoint.store import read_checkpoint
from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema
from manyhot.data.log import Log
from manyhot.errors import InputError
from manyhot.models.model import Learner, Model, Snapshot, check_trainable, linear_type, restore
from manyhot.models.settings import DEEP_ONLY, Settings, option
from manyhot.models.targets import Targets
from manyhot.training.options import Training


class Origin:
    """It checks the options against the model before any row is learned."""

    def __init__(self, log: Log, training: Training, start: Model | None) -> None:
        self._training = training
        self._start: Model | Snapshot | None = start
        self.in_memory = start is not None
        self.is_new = start is None and training.start_from is None
        self.kind, self.rows = training.model or "linear", 0
        self.targets = Targets(squared=False)
        saved: dict[str, Any] = {}
        if start is not None:
            self.kind, self.schema, self.rows = start.kind, start.schema, start.rows
            saved, self.targets = vars(start.learner.settings), start.learner.targets
        elif training.start_from is not None:
            with read_checkpoint(training.start_from) as checkpoint:
                check_trainable(checkpoint)
            state = checkpoint.state
            self.kind, self.rows = state["model"], state["rows"]
            self.schema = Schema.from_json(state["schema"])
            saved, self.targets = (
                state["learner"]["settings"],
                Targets(**state["learner"]["targets"]),
            )
        self.settings = Settings(**saved | dict(training.settings))
        self._check_model_options()
        if self.is_new:
            self.schema = log.infer_schema(training.declared, training.kept_columns)
        else:
            self._check_agrees(saved)
        if self.schema.loss == "squared" and training.negative_rate * training.sampled_at < 1:
            raise InputError(
                "--negative-rate and --sampled-at need two classes, not --loss squared"
            )

    def model(self, schema: Schema, sample: Callable[[], Batch], *, again: bool = False) -> Model:
        """The model before its first row. With `again`, it can be asked for once more."""
        start, device, ranks = self._start, self._training.device, self._training.ranks
        if isinstance(start, Model) and (again or start.learner.settings != self.settings):
            start = self._start = Snapshot.of(start)
        if isinstance(start, Model):
            model = start
        elif start is not None:
            model = restore(start, device, self.settings)
        elif self._training.start_from is not None:
            with read_checkpoint(self._training.start_from, ranks) as checkpoint:
                model = restore(checkpoint, device, self.settings, ranks)
        else:
            model = Model(self.kind, schema, self._new_learner(schema, sample))
        model.learner.targets.negative_rate = (
            self._training.negative_rate * self._training.sampled_at
        )
        return model

    def _new_learner(self, schema: Schema, sample: Callable[[], Batch]) -> Learner:
        device, ranks = self._training.device, self._training.ranks
        if self.kind == "linear":
            return linear_type(ranks)(self.settings, squared=schema.loss == "squared", ranks=ranks)
        from manyhot.models.deep.learner import DeepLearner  # Only deep models need torch.

        return DeepLearner.new(self.kind, schema, self.settings, sample(), device, ranks)

    def _check_model_options(self) -> None:
        device = self._training.device
        if device != "cpu":
            from manyhot.models.deep.learner import find_device

            find_device(device)
        given = [name for name in DEEP_ONLY if getattr(self.settings, name) is not None]
        given += ["device"] * (device != "cpu")
        if self.kind == "linear" and given:
            raise InputError(f"{option(given[0])} is for deep models; add --model deepfm")
        if self.kind != "din" and {"history", "item"} & {*given}:
            raise InputError("--history and --item are for --model din")

    def _check_agrees(self, saved: dict[str, Any]) -> None:
        training = self._training
        name = "the model" if self.in_memory else f"the model in {training.start_from}"
        training.declared.check_agrees(self.schema, name)
        if training.model not in (None, self.kind):
            raise InputError(f"--model differs: {name} is {self.kind}; drop it, or train anew")
        for setting in DEEP_ONLY:
            if getattr(self.settings, setting) != saved[setting]:
                raise InputError(f"{option(setting)} differs from {name}; drop it, or train anew")

"""The model that a training starts from."""

import functools
from collections.abc import Callable
from dataclasses import replace

from manyhot.data.batch import Batch
from manyhot.data.features.declared import check_agrees
from manyhot.data.features.schema import Column, Schema
from manyhot.data.inference.changes import changed_schema
from manyhot.data.inference.clock import likely_clock, named_clock
from manyhot.data.inference.columns import infer_schema
from manyhot.data.selection import folded
from manyhot.errors import InputError
from manyhot.models.diagnostics.unseen import note_unseen
from manyhot.models.kinds import DEFAULT_KIND, KINDS, saved_kind
from manyhot.models.learner import Setup
from manyhot.models.losses import DEFAULT_LOSS, LOSSES, loss_of
from manyhot.models.losses.loss import Loss
from manyhot.models.model import Model, check_trainable
from manyhot.models.provenance import Provenance
from manyhot.models.saved import ModelState, SavedModel, open_model
from manyhot.models.settings import NO_CLOCK, SETTING_NAMES, Settings
from manyhot.options import flag_of
from manyhot.training.job import Job
from manyhot.training.rows.delay import Ripe, ripe_times

_OPTIONS_OF_SOME_KINDS = sorted({name for kind in KINDS.values() for name in kind.own_options})


class StartingModel:
    """The model that a `job` starts from: new, saved or in memory.

    Options that contradict it are refused here, before any row is learned.

    Attributes:
        earlier: the state of the model so far, unless it is new.
        digest: that of the saved model which it is, or which it has gone on from.
    """

    def __init__(self, job: Job, in_memory: Model | None = None) -> None:
        options = job.options
        self.job = job
        self._in_memory: Model | SavedModel | None = in_memory
        self._name = "the model" if in_memory else f"the model in {options.start_from}"
        self.directory = options.start_from
        earlier, self.digest = self._earlier_state()
        self.earlier = earlier
        self.provenance = earlier.provenance if earlier else Provenance()
        self.kind_name = earlier.kind if earlier else options.model or DEFAULT_KIND
        self.kind = saved_kind(self.kind_name)
        self._loss = loss_of(earlier.schema) if earlier else _loss_named(options.loss)
        self.settings = Settings.of(options, earlier.settings if earlier else None)
        self.sampled_at = self.settings.sampled_at or 1.0
        self.rows = earlier.rows if earlier else 0
        self._check_options_suit_kind()
        if earlier:
            self._check_options_agree(earlier)

    @functools.cached_property
    def ripe(self) -> Ripe | None:
        """The times that this run learns, under `--label-delay`."""
        if (delay := self.settings.label_delay) is None:
            return None
        return ripe_times(self.job.log, self.schema, delay, self.provenance.learned_until)

    @property
    def has_nothing_ripe(self) -> bool:
        return self.ripe is not None and self.ripe.until == self.ripe.after

    @functools.cached_property
    def schema(self) -> Schema:
        """How the log is read. A decimal mark that is named holds from now on."""
        schema = self._columns()
        decimal = self.job.log.options.decimal or schema.layout.decimal
        schema = replace(schema, layout=replace(schema.layout, decimal=decimal))
        return replace(schema, clock=self._clock(schema))

    def _clock(self, schema: Schema) -> Column | None:
        log, name, saved = self.job.log, self.settings.time, schema.clock
        if self.provenance.learned_until is not None and saved:
            if name is not None and folded(name) != folded(saved.name):
                raise InputError(
                    f"--time differs: {self._name} has learned up to a time in {saved.name!r}, "
                    "which --label-delay goes by; drop it, or train anew"
                )
            name = saved.name
        if name == NO_CLOCK:
            return None
        # --zone may have changed the feature.
        features = {column.name: column for column in schema.columns if column.role == "time"}
        if saved and folded(name or saved.name) == folded(saved.name):
            if name or saved.name in features or not self.earlier:
                return features.get(saved.name, saved)
        elif name:
            return named_clock(log, schema, name)
        # A new model's columns have come with their clock.
        if not self.earlier or not self._looks_for_clock:
            return None
        # A clock that is no feature, and that nobody has named, may be missing from this log.
        others = [saved.name] if saved and saved.name not in schema.dropped else []
        return likely_clock(log, schema, others or self.job.options.ignored)

    @property
    def _looks_for_clock(self) -> bool:
        """A batch of many is learned as it stands, and needs none."""
        has_use = not self.job.partial or self.settings.label_delay is not None
        return has_use and self.settings.time is None

    def _columns(self) -> Schema:
        """How the log is read: as the model has read others, or as the log's own rows suggest."""
        log, options = self.job.log, self.job.options
        if self.earlier:
            schema = changed_schema(self.earlier.schema, log, options, self._name)
            check_agrees(options, schema, self._name)
            self._check_targets(schema)
            return schema
        if options.added or options.dropped:
            raise InputError(
                "--add and --drop change a model that goes on learning; "
                "for a new one, see --cross and --ignore"
            )
        schema = infer_schema(log, options, self._loss.name, with_clock=self._looks_for_clock)
        self._check_targets(schema)
        if self.job.classes:
            return replace(schema, classes=self.job.classes)
        return self._loss.with_classes(schema, log, options.positives)

    @property
    def is_thinned(self) -> bool:
        return self.job.options.negative_rate * self.sampled_at < 1

    def setup(self, schema: Schema) -> Setup:
        job = self.job
        return Setup(schema, self.settings, job.options.device, job.ranks, job.log.threads)

    def model(
        self,
        schema: Schema,
        sample: Callable[[int], Batch],
        weight_unit: float | None,
        *,
        again: bool = False,
        passes: int | None = 1,
    ) -> Model:
        """The model before its first row. With `again`, it can be asked for once more.

        `Setup` explains `passes`.
        """
        options, setup = self.job.options, self.setup(schema)
        held = self._in_memory
        if isinstance(held, Model) and (again or setup != held.learner.setup):
            held = self._in_memory = held.set_aside()
        if isinstance(held, Model):
            model = held
        elif held is not None:
            model = Model.restore(held, setup)
        elif options.start_from is not None:
            with open_model(options.start_from, setup.ranks) as saved:
                if saved.digest != self.digest:
                    raise InputError(f"{self.directory} was replaced during this run; run it again")
                model = Model.restore(saved, setup)
        else:
            model = Model(
                self.kind_name, self.kind.new_learner(replace(setup, passes=passes), sample)
            )
            model.learner.baseline.weight_unit = weight_unit or 0.0
        if self.earlier:
            note_unseen(model, sample)
        model.learner.baseline.negative_rate = options.negative_rate * self.sampled_at
        return model

    def _earlier_state(self) -> tuple[ModelState | None, str | None]:
        if isinstance(self._in_memory, Model):
            return self._in_memory.outline(), self._in_memory.digest
        if self.directory is None:
            return None, None
        with open_model(self.directory) as saved:
            check_trainable(saved)
            return saved.state, saved.digest

    def _check_targets(self, schema: Schema) -> None:
        loss, has_several = self._loss, len(schema.labels) > 1
        if loss.has_coupled_outputs and (has_several or schema.trials or self.job.options.offset):
            raise InputError(f"--loss {loss.name} takes one label, and no --trials or --offset")
        if self.is_thinned and (has_several or schema.trials or loss.name != DEFAULT_LOSS):
            given = f"--loss {loss.name}" if loss.name != DEFAULT_LOSS else "several, or --trials"
            raise InputError(
                f"--negative-rate and --sampled-at need two classes in one label, not {given}"
            )

    def _check_options_suit_kind(self) -> None:
        options = self.job.options
        for name in _OPTIONS_OF_SOME_KINDS:
            is_given = getattr(options, name) != getattr(type(options), name)
            if not is_given or name in self.kind.own_options:
                continue
            takers = [kind_name for kind_name, kind in KINDS.items() if name in kind.own_options]
            if len(takers) == 1:
                raise InputError(f"{flag_of(name)} is for --model {takers[0]}")
            raise InputError(f"{flag_of(name)} is for deep models; add --model deepfm")

    def _check_options_agree(self, earlier: ModelState) -> None:
        options = self.job.options
        model = self._name
        if options.model not in (None, earlier.kind):
            raise InputError(f"--model differs: {model} is {earlier.kind}; drop it, or train anew")
        if options.loss not in (None, self._loss.name):
            raise InputError(f"--loss differs from that of {model}; drop it, or train anew")
        for name in self.kind.own_options:
            is_kept = name in SETTING_NAMES
            if is_kept and getattr(self.settings, name) != getattr(earlier.settings, name):
                raise InputError(f"{flag_of(name)} differs from {model}; drop it, or train anew")


def _loss_named(name: str | None) -> Loss:
    if name is not None and name not in LOSSES:
        raise InputError(f"--loss must be one of {', '.join(LOSSES)}, not {name!r}")
    return LOSSES[name or DEFAULT_LOSS]

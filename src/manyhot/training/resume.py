"""Checkpoints of an unfinished training, in a folder inside the one for its model.

An earlier model in `--out` therefore stays whole until the new one is finished.
"""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from manyhot.checkpoint.manifest import MANIFEST, OUR_FILE, read_manifest
from manyhot.checkpoint.part import Part
from manyhot.checkpoint.store import RankParts, check_destination
from manyhot.data.inference.clock import likely_clock
from manyhot.errors import InputError
from manyhot.models.learner import Setup
from manyhot.models.model import Model
from manyhot.models.saved import (
    ModelState,
    PackedModel,
    SavedModel,
    is_model,
    open_model,
)
from manyhot.models.storage import SpooledParts
from manyhot.training.command import describe_command, model_digest, what_changed
from manyhot.training.curve import Curve
from manyhot.training.job import Job
from manyhot.training.options import SaveOptions
from manyhot.training.position import Position, TrainingState
from manyhot.training.start import StartingModel
from manyhot.training.trainer import Saving

FOLDER = "checkpoint"
_CURVE = "curve"
_FIRST_WITH_CLOCK = 3  # format version
_BEST = "best "  # before the name of each group of the best model


@dataclass(frozen=True)
class Checkpoints:
    """The checkpoints of one command.

    Attributes:
        start: the digest of the model in `--from`.
        fingerprints: those of the files that it learns.
    """

    job: Job
    out: Path
    options: SaveOptions
    command: dict[str, Any]
    start: str | None
    fingerprints: tuple[str, ...] = ()

    @staticmethod
    def open(job: Job, out: Path, options: SaveOptions) -> "Checkpoints":
        if options.resume and job.reads_a_stream:
            raise InputError(
                "--resume must read the same rows again, which a stream cannot promise"
            )
        # Reading every byte is worth its time only where a training may be resumed.
        with_content = options.resume or options.checkpoint_every is not None
        command = describe_command(job, with_content=with_content)
        start_from = job.options.start_from
        start = None if start_from is None else model_digest(start_from)
        return Checkpoints(job, out, options, command, start)

    @property
    def saving(self) -> Saving | None:
        every = self.options.checkpoint_every
        return None if every is None else Saving(self.save, every)

    def finished(self, summary: dict[str, Any]) -> dict[str, Any]:
        """What the finished model keeps for `finished_summary`."""
        return {"command": self.command, "summary": summary}

    def finished_summary(self, *, overwrite: bool) -> dict[str, Any] | None:
        """The summary of this very command, if it is resumed and has run to its end before."""
        state = _state_in(self.out) if self.options.resume else None
        if state is None or state.finished is None:
            return None
        if (change := self._change(state.finished)) is None:
            leftover = self._unfinished() if self.job.ranks.rank == 0 else None
            if leftover and not self._change(leftover):
                self.delete()
            return dict(state.finished["summary"])
        if not overwrite:
            raise InputError(
                f"{self.out} holds a finished model, and {change} changed since; "
                "pass --overwrite to replace it"
            )
        return None

    def check(self) -> None:
        """Refuse now what would be refused after hours, and protect another run's work."""
        unfinished = self._unfinished()
        if self.saving:
            check_destination(self._folder, replace=unfinished is not None)
        if unfinished is None:
            return
        if not self.options.resume:
            if self.options.overwrite:
                return
            raise InputError(
                f"{self._folder} holds an unfinished training; pass --resume to go on with it, "
                "or --overwrite to start again"
            )
        change = self._change(unfinished)
        if change is None and unfinished["start"] != self.start:
            change = "the model in --from has"
        if change:
            raise InputError(
                f"cannot resume from {self._folder}, since {change} changed; "
                "to start again, pass --overwrite without --resume"
            )

    def load(self, start: StartingModel) -> TrainingState | None:
        unfinished = self._unfinished() if self.options.resume else None
        if unfinished is None:
            return None
        with open_model(self._folder, self.job.ranks) as saved:
            schema = saved.state.schema
            if saved.format_version < _FIRST_WITH_CLOCK:
                schema = replace(schema, clock=likely_clock(self.job.log, schema, ()))
            setup = replace(start.setup(schema), settings=saved.state.settings)
            best = unfinished["best"] and self._load_best(saved, unfinished["best"], setup)
            model = Model.restore(saved, setup)
            curve = Curve(model.loss, list(model.curve))
            curve.restore(next(saved.source.parts(_CURVE)))
        return TrainingState(model, Position.from_saved(unfinished["position"]), curve, best)

    def save(self, state: TrainingState) -> None:
        """The checkpoint is also a model, which `eval` and `predict` can open."""
        unfinished = {
            "command": self.command,
            "start": self.start,
            "position": state.position.to_saved(),
            "best": None,
        }
        groups: dict[str, Iterable[Part]] = {_CURVE: [state.curve.to_saved()]}
        if state.best:
            assert isinstance(state.best.source, SpooledParts)
            best_groups = state.best.source.groups()
            groups |= {_BEST + name: parts for name, parts in best_groups.items()}
            sharded = {name: isinstance(parts, RankParts) for name, parts in best_groups.items()}
            unfinished["best"] = {"state": state.best.state.to_saved(), "sharded": sharded}
        inputs = [source.name for source in self.job.log.sources]
        provenance = state.model.provenance.after_training(inputs, state.model.digest)
        begun = dict.fromkeys((*provenance.partly_learned, *self.fingerprints))
        with state.model.packed() as packed:
            so_far = replace(
                packed.state,
                rows=state.model.learner.baseline.rows,
                curve=state.curve.points,
                provenance=replace(provenance, partly_learned=tuple(begun)),
                unfinished=unfinished,
            )
            checkpoint = PackedModel(so_far, {**packed.groups, **groups})
            source = self.job.options.start_from or self.out
            checkpoint.write(self._folder, overwrite=True, ranks=self.job.ranks, source=source)

    def delete(self) -> None:
        """Only an unfinished training's own files go, and the folder if that empties it."""
        if self.job.ranks.rank > 0:
            return
        if self._unfinished() or (self.saving and self._folder.is_dir()):
            (self._folder / MANIFEST).unlink(missing_ok=True)
            for path in self._folder.iterdir():
                if OUR_FILE.fullmatch(path.name):
                    path.unlink()
            with contextlib.suppress(OSError):
                self._folder.rmdir()

    @property
    def _folder(self) -> Path:
        return self.out / FOLDER

    def _unfinished(self) -> dict[str, Any] | None:
        state = _state_in(self._folder)
        return state.unfinished if state else None

    def _change(self, run: dict[str, Any]) -> str | None:
        return what_changed(run["command"], self.command, self.job)

    def _load_best(self, saved: SavedModel, best: dict[str, Any], setup: Setup) -> SavedModel:
        groups: dict[str, Iterable[Part]] = {}
        for name, is_sharded in best["sharded"].items():
            parts = saved.source.parts(_BEST + name, self.job.ranks.rank if is_sharded else 0)
            groups[name] = RankParts(parts) if is_sharded else parts
        # The best model is in the version of the checkpoint around it.
        found = SavedModel.migrated(best["state"], SpooledParts(groups), saved.format_version)
        return Model.restore(found, setup).set_aside()


def _state_in(folder: Path) -> ModelState | None:
    if not (folder / MANIFEST).exists() or not is_model(read_manifest(folder)["state"]):
        return None
    with open_model(folder) as saved:
        return saved.state

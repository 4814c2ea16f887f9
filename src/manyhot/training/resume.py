"""Checkpoints of an unfinished training, in a folder inside the one for its model.

An earlier model in `--out` therefore stays whole until the new one is finished.
"""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from manyhot.checkpoint.manifest import MANIFEST, OUR_FILE, read_manifest
from manyhot.checkpoint.part import Part
from manyhot.checkpoint.store import RankParts, check_destination
from manyhot.data.inference.clock import likely_clock
from manyhot.errors import InputError
from manyhot.models.learner import Setup
from manyhot.models.model import Model
from manyhot.models.saved import ModelState, PackedModel, SavedModel, is_model, open_model
from manyhot.models.storage import SpooledParts, from_json
from manyhot.training.command import describe_command, model_digest, what_changed
from manyhot.training.job import Job
from manyhot.training.options import SaveOptions
from manyhot.training.start import StartingModel
from manyhot.training.state import Curve, Position, TrainingState

FOLDER = "checkpoint"
_CURVE = "curve"
_FIRST_WITH_CLOCK = 3  # format version
_BEST = "best "  # before the name of each group of the best model


class Checkpoints:
    """The checkpoints of one command.

    Attributes:
        every: how many rows are learned between two, if any are saved.
        fingerprints: those of the files that it learns.
    """

    def __init__(self, job: Job, out: Path, options: SaveOptions) -> None:
        if options.resume and job.reads_a_stream:
            raise InputError(
                "--resume must read the same rows again, which a stream cannot promise"
            )
        self.every = options.checkpoint_every
        self.fingerprints: Sequence[str] = ()
        self._job = job
        self._out = out
        self._folder = out / FOLDER
        self._options = options
        # Reading every byte is worth its time only where a training may be resumed.
        self._command = describe_command(job, with_content=options.resume or bool(self.every))
        self._start = job.options.start_from and model_digest(job.options.start_from)

    def finished(self, summary: dict[str, Any]) -> dict[str, Any]:
        """What the finished model keeps for `finished_summary`."""
        return {"command": self._command, "summary": summary}

    def finished_summary(self, *, overwrite: bool) -> dict[str, Any] | None:
        """The summary of this very command, if it is resumed and has run to its end before."""
        state = _state_in(self._out) if self._options.resume else None
        if state is None or state.finished is None:
            return None
        if (change := self._change(state.finished)) is None:
            leftover = self._unfinished() if self._job.ranks.rank == 0 else None
            if leftover and not self._change(leftover):
                self.delete()
            return dict(state.finished["summary"])
        if not overwrite:
            raise InputError(
                f"{self._out} holds a finished model, and {change} changed since; "
                "pass --overwrite to replace it"
            )
        return None

    def check(self) -> None:
        """Refuse now what would be refused after hours, and protect another run's work."""
        unfinished = self._unfinished()
        if self.every:
            check_destination(self._folder, replace=unfinished is not None)
        if unfinished is None:
            return
        if not self._options.resume:
            if self._options.overwrite:
                return
            raise InputError(
                f"{self._folder} holds an unfinished training; pass --resume to go on with it, "
                "or --overwrite to start again"
            )
        change = self._change(unfinished)
        if change is None and unfinished["start"] != self._start:
            change = "the model in --from has"
        if change:
            raise InputError(
                f"cannot resume from {self._folder}, since {change} changed; "
                "to start again, pass --overwrite without --resume"
            )

    def load(self, start: StartingModel) -> TrainingState | None:
        unfinished = self._unfinished() if self._options.resume else None
        if unfinished is None:
            return None
        with open_model(self._folder, self._job.ranks) as saved:
            schema = saved.state.schema
            if saved.format_version < _FIRST_WITH_CLOCK:
                schema = replace(schema, clock=likely_clock(self._job.log, schema, ()))
            setup = replace(start.setup(schema), settings=saved.state.settings)
            best = unfinished["best"] and self._load_best(saved, unfinished["best"], setup)
            model = Model.restore(saved, setup)
            curve = Curve(model.loss, list(model.curve))
            curve.restore(next(saved.source.parts(_CURVE)))
        position = unfinished["position"]
        if "order" not in position:  # Format versions 1 and 2 did not sort by time.
            position = position | {"order": "shuffled" if position["shuffled"] else "as given"}
        return TrainingState(model, from_json(Position, position), curve, best)

    def save(self, state: TrainingState) -> None:
        """The checkpoint is also a model, which `eval` and `predict` can open."""
        unfinished = {
            "command": self._command,
            "start": self._start,
            "position": asdict(state.position),
            "best": None,
        }
        groups: dict[str, Iterable[Part]] = {_CURVE: [state.curve.to_saved()]}
        if state.best:
            assert isinstance(state.best.source, SpooledParts)
            best_groups = state.best.source.groups()
            groups |= {_BEST + name: parts for name, parts in best_groups.items()}
            sharded = {name: isinstance(parts, RankParts) for name, parts in best_groups.items()}
            unfinished["best"] = {"state": state.best.state.to_saved(), "sharded": sharded}
        inputs = [source.name for source in self._job.log.sources]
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
            source = self._job.options.start_from or self._out
            checkpoint.write(self._folder, overwrite=True, ranks=self._job.ranks, source=source)

    def delete(self) -> None:
        """Delete an unfinished training's own files, and the folder if that empties it."""
        if self._job.ranks.rank > 0:
            return
        if self._unfinished() or (self.every and self._folder.is_dir()):
            (self._folder / MANIFEST).unlink(missing_ok=True)
            for path in self._folder.iterdir():
                if OUR_FILE.fullmatch(path.name):
                    path.unlink()
            with contextlib.suppress(OSError):
                self._folder.rmdir()

    def _unfinished(self) -> dict[str, Any] | None:
        state = _state_in(self._folder)
        return state.unfinished if state else None

    def _change(self, run: dict[str, Any]) -> str | None:
        return what_changed(run["command"], self._command, self._job)

    def _load_best(self, saved: SavedModel, best: dict[str, Any], setup: Setup) -> SavedModel:
        groups: dict[str, Iterable[Part]] = {}
        for name, is_sharded in best["sharded"].items():
            parts = saved.source.parts(_BEST + name, self._job.ranks.rank if is_sharded else 0)
            groups[name] = RankParts(parts) if is_sharded else parts
        # The best model is in the version of the checkpoint around it.
        found = SavedModel.migrated(best["state"], SpooledParts(groups), saved.format_version)
        return Model.restore(found, setup).set_aside()


def _state_in(folder: Path) -> ModelState | None:
    if not (folder / MANIFEST).exists() or not is_model(read_manifest(folder)["state"]):
        return None
    with open_model(folder) as saved:
        return saved.state

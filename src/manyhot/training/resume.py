"""Checkpoints of an unfinished training, in a folder inside the one for its model.

An earlier model in `--out` therefore stays whole until the new one is finished.
"""

import contextlib
import hashlib
import zlib
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from manyhot.checkpoint.manifest import MANIFEST, OUR_FILE, read_manifest
from manyhot.checkpoint.part import Part
from manyhot.checkpoint.store import Shard, check_destination, read_checkpoint, write_checkpoint
from manyhot.data.log import Log
from manyhot.errors import InputError
from manyhot.models.metrics import metrics_for
from manyhot.models.model import Snapshot, restore
from manyhot.training.curve import Curve
from manyhot.training.options import Training
from manyhot.training.trainer import Place, RunState

FOLDER = "checkpoint"


class Checkpoints:
    def __init__(
        self, log: Log, out: Path, training: Training, every: int | None, *, resume: bool
    ) -> None:
        if every is not None and every < 1:
            raise InputError(f"--checkpoint-every must be at least 1, not {every}")
        logs = [log] if training.valid is None else [log, training.valid]
        if resume and any(log.is_stream for log in logs):
            raise InputError(
                "--resume must read the same rows again, which a stream cannot promise"
            )
        self.every, self._resume = every, resume
        self._out, self._folder, self._device = out, out / FOLDER, training.device
        self._ranks = training.ranks
        options = replace(training, valid=None, device="cpu", start_from=None)
        files = [Path(source.path) for log in logs if not log.is_stream for source in log.sources]

        def content() -> str | None:
            # Reading every byte is worth its time only where a training may be resumed.
            wanted = (every or resume) and self._ranks.rank == 0
            return _digest([*map(_checksum, files)]) if wanted else None

        command = {
            "options": _digest([options, log._text, training.start_from is None, len(log.sources)]),
            "stamps": _digest([(x.stat().st_size, x.stat().st_mtime_ns) for x in files]),
            "content": content(),
            "ranks": self._ranks.size,
        }
        self.command: dict[str, Any] = self._ranks.gather("the command", command)[0]
        start = training.start_from
        self._start = start and _digest(read_manifest(start)["groups"])

    def finished(self, *, overwrite: bool) -> dict[str, Any] | None:
        """The summary of this very command, if it is resumed and has run to its end before."""
        if not self._resume or not (self._out / MANIFEST).exists():
            return None
        run = read_manifest(self._out)["state"].get("run")
        if run and (change := self._change(run["command"])) is None:
            leftover = self._ranks.rank == 0 and self._saved_run()
            if leftover and not self._change(leftover["command"]):
                self.delete()
            return dict(run["summary"])
        if run and not overwrite:
            raise InputError(
                f"{self._out} holds a finished model, and {change} changed since; "
                "pass --overwrite to replace it"
            )
        return None

    def check(self, *, overwrite: bool) -> None:
        """Refuse now what would be refused after hours, and protect another run's work."""
        if self.every:
            check_destination(self._folder, replace=bool(self._saved_run()))
        if not (run := self._saved_run()):
            return
        if not self._resume:
            if not overwrite:
                raise InputError(
                    f"{self._folder} holds an unfinished training; pass --resume to go on with it, "
                    "or --overwrite to start again"
                )
        elif change := self._change(run["command"], run["start"] != self._start):
            raise InputError(
                f"cannot resume from {self._folder}, since {change} changed; "
                "to start again, pass --overwrite without --resume"
            )

    def load(self) -> RunState | None:
        if not (self._resume and (run := self._saved_run())):
            return None
        with read_checkpoint(self._folder, self._ranks) as checkpoint:
            model, best = restore(checkpoint, self._device, ranks=self._ranks), None
            metrics = metrics_for(model.schema.loss)
            vars(metrics).update(run["metrics"], **next(checkpoint.parts("metrics")))
            if run["best"]:
                groups: dict[str, Iterable[Part]] = {}
                for name, sharded in run["best_groups"].items():
                    parts = checkpoint.parts(f"best {name}", self._ranks.rank if sharded else 0)
                    groups[name] = Shard(parts) if sharded else parts
                best = Snapshot(run["best"], groups)
        return RunState(model, Place(**run["place"]), Curve(metrics, **run["curve"]), best)

    def save(self, state: RunState) -> None:
        """The checkpoint is also a model, which `eval` and `predict` can open."""
        curve, best = dict(vars(state.curve)), state.best
        metrics = vars(curve.pop("progressive"))
        arrays = {name: x for name, x in metrics.items() if isinstance(x, np.ndarray)}
        run = {
            "command": self.command,
            "start": self._start,
            "place": asdict(state.place),
            "curve": curve,
            "metrics": {name: x for name, x in metrics.items() if name not in arrays},
            "best": best and best.state,
            "best_groups": best and {name: name in best.sharded for name in best.groups},
        }
        own: dict[str, Iterable[Part]] = {"metrics": [arrays]}
        if best:
            own |= {f"best {name}": best.parts(name) for name in best.groups}
            own |= {f"best {name}": Shard(best.parts(name)) for name in best.sharded}
        with state.model.packed() as (saved, groups):
            saved |= {"unfinished": run, "curve": state.curve.points}
            saved["rows"] = state.model.learner.targets.rows
            write_checkpoint(
                self._folder, saved, {**groups, **own}, replace=True, ranks=self._ranks
            )

    def delete(self) -> None:
        """Only an unfinished training's own files go, and the folder if that empties it."""
        if self._ranks.rank == 0 and (self._saved_run() or (self.every and self._folder.is_dir())):
            (self._folder / MANIFEST).unlink(missing_ok=True)
            for path in self._folder.iterdir():
                if OUR_FILE.fullmatch(path.name):
                    path.unlink()
            with contextlib.suppress(OSError):
                self._folder.rmdir()

    def _saved_run(self) -> dict[str, Any]:
        if not (self._folder / MANIFEST).exists():
            return {}
        return dict(read_manifest(self._folder)["state"].get("unfinished", {}))

    def _change(self, saved: dict[str, Any], other_start: bool = False) -> str | None:
        measure = "content" if saved["content"] else "stamps"
        if saved[measure] != self.command[measure]:
            return "the input has"
        if saved["options"] != self.command["options"]:
            return "the options have"
        if saved["ranks"] != self.command["ranks"]:
            return f"the number of ranks, which was {saved['ranks']}, has"
        return "the model in --from has" if other_start else None


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:32]


def _checksum(path: Path) -> tuple[int, int]:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
        return file.tell(), checksum

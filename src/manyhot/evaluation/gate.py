"""Whether a model may replace another. Beating it is not enough where the labels are broken."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from manyhot.arrays import Array
from manyhot.data.fingerprints import Fingerprint, KnownFiles, Likeness
from manyhot.data.log import Log
from manyhot.evaluation import by_label
from manyhot.evaluation.difference import TAIL, Difference
from manyhot.models.losses.loss import Loss
from manyhot.models.provenance import Provenance
from manyhot.wording import printable

# With fewer rows that differ from the usual label, the lowest predictions would always win.
_LEAST_UNUSUAL = 10
# One of several labels may be that rare, unless the other model expects this many of it.
_SURELY_EXPECTED = 30

_log = logging.getLogger(__name__)


def learned_files(provenance: Provenance, directory: Path, log: Log) -> list[str]:
    """The names of the log's files that the model has learned, on which it remarks."""
    if not provenance.fingerprints:
        return []
    known = KnownFiles(map(Fingerprint.from_saved, provenance.fingerprints))
    files = [source for source in log.sources if not source.is_stream]
    names = [source.name for source in files if known.examine(source)[1] is Likeness.SAME]
    if names:
        which = names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
        remark = f"{directory} has learned {which}, so it looks better there than on new rows"
        _log.warning("%s", printable(remark))
    return names


def comparison_faults(result: Mapping[str, Any]) -> Iterator[str]:
    """Why a model of any kind may not replace the one that `result` compares it with."""
    against = result["against"]
    if result["already_learned"]:
        yield "the rows cannot judge, since the model has learned them"
    if not any(x["interval"] for x in by_label(against).values()):
        yield "a single row or group cannot judge"
    for figures, whose in ((result, "this model"), (against, "the other")):
        if reason := figures.get("policy", {}).get("too_thin"):
            yield f"the log is too thin to judge {whose}, since {reason}"
    if against["clearly_worse"]:
        yield "it is clearly worse than the other"


class _Piece(NamedTuple):
    """One label's rows that have a weight."""

    groups: Array | None
    losses: Array
    labels: Array
    weights: Array


class Gate:
    """Judges a model of labels against a constant too.

    It keeps each row's loss, since the best constant is known only after the last.
    """

    def __init__(self, loss: Loss) -> None:
        self._loss = loss
        self._names = loss.names if loss.has_several_labels else ("",)
        self._pieces: list[list[_Piece]] = [[] for _ in self._names]
        self._expected = np.zeros(len(self._names))

    def add(self, groups: Array | None, theirs: Array, *scored: Array) -> None:
        """`theirs` are the other model's outputs, and `scored` our outputs, labels and weights."""
        for place, (outputs, labels, weights) in enumerate(self._loss.by_label(*scored)):
            kept = weights > 0
            losses = self._loss.of_one_label.value(outputs, labels)[kept]
            own_groups = None if groups is None else groups[kept]
            self._pieces[place].append(_Piece(own_groups, losses, labels[kept], weights[kept]))
            if self._loss.has_several_labels and self._loss.has_classes:
                self._expected[place] += self._loss.link(theirs[kept, place]).sum()

    def faults(self, result: Mapping[str, Any]) -> Iterator[str]:
        """Why the model fails, given what `evaluate` has found."""
        yield from comparison_faults(result)
        can_judge = [_unusual_rows(pieces) >= _LEAST_UNUSUAL for pieces in self._pieces]
        for place, name in enumerate(self._names):
            which = f" in {name!r}" if name else ""
            if can_judge[place]:
                if self._is_worse_than_constant(self._pieces[place]):
                    yield f"it is clearly worse than a constant{which}"
            elif not any(can_judge) or self._expected[place] >= _SURELY_EXPECTED:
                yield f"the rows cannot judge, since nearly all have the same label{which}"

    def _is_worse_than_constant(self, pieces: list[_Piece]) -> bool:
        loss = self._loss.of_one_label
        labels = np.concatenate([piece.labels for piece in pieces]).astype(np.float64)
        weights = np.concatenate([piece.weights for piece in pieces])
        if loss.has_coupled_outputs:
            totals = np.bincount(labels.astype(np.int64), weights, loss.output_count)
        else:
            totals = weights @ labels
        constant = loss.unlink(np.array([totals]) / weights.sum())
        difference = Difference()
        for piece in pieces:
            theirs = loss.value(constant.repeat(len(piece.labels), 0), piece.labels)
            difference.add(piece.groups, piece.losses - theirs, piece.weights)
        return bool(difference.summary(TAIL / len(self._names))["clearly_worse"])


def _unusual_rows(pieces: list[_Piece]) -> int:
    labels = np.concatenate([piece.labels for piece in pieces])
    return len(labels) - int(np.unique(labels, return_counts=True)[1].max(initial=0))

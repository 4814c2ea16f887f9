"""Judge a saved model on labelled rows."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.cells import Cells
from manyhot.data.fingerprints import Fingerprint, KnownFiles, Likeness
from manyhot.data.log import Log
from manyhot.errors import InputError
from manyhot.evaluation.classes import ClassMetrics
from manyhot.evaluation.comparison import Comparison
from manyhot.evaluation.gate import Gate
from manyhot.evaluation.groups import GroupMetrics, mean_auc
from manyhot.evaluation.policy import Offers
from manyhot.evaluation.ranking import Ranking
from manyhot.evaluation.unseen import UnseenShares
from manyhot.evaluation.worth import Values, output_values
from manyhot.models.losses.loss import Loss
from manyhot.models.metrics import Metrics, defined
from manyhot.models.scoring import ScoringModel
from manyhot.progress import OnProgress, Progress, ignore_progress
from manyhot.wording import printable

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Block:
    """What a reading thread makes of some rows. `scored` is their outputs, labels and weights."""

    cells: Cells
    scored: tuple[Array, Array, Array]
    groups: Array | None
    chances: Array | None
    unseen: Array


def evaluate(
    directory: Path,
    log: Log,
    on_progress: OnProgress = ignore_progress,
    *,
    group: str | None = None,
    at: int | None = None,
    by: str | None = None,
    against: Path | None = None,
    chance: str | None = None,
    values: Values | None = None,
    with_gate: bool = False,
) -> dict[str, Any]:
    """The metrics of the model in `directory`, as `manyhot eval --json` prints them."""
    model = ScoringModel.load(directory)
    loss = model.loss
    if at is not None and group is None:
        raise InputError("--at ranks the rows within groups; name their column with --group")
    if at is not None and loss.has_coupled_outputs:
        raise InputError("--at ranks rows by one prediction, but this model has one for each class")
    if group is not None and not loss.of_one_label.is_binary and not (at or against or chance):
        raise InputError("--group gives an AUC, which needs two classes; for slices, pass --by")
    offers = _offers(model, group, chance, values)
    gate = Gate(loss) if with_gate else None
    already_learned = _learned_files(model, directory, log)
    metrics = Metrics(loss)
    classes = ClassMetrics(loss.names) if loss.has_coupled_outputs else None
    unseen = UnseenShares(model.schema)
    breakdowns = [_Breakdown(loss.of_one_label, group, at, by) for _ in metrics.labels]
    comparison = None
    if against is not None:
        log = log.repeatable()
        comparison = Comparison(against, log.repeatable(), loss)
        _learned_files(comparison.other, against, log)

    def score(cells: Cells, batch: Batch) -> _Block:
        outputs, rows = model.outputs_and_rows(batch)
        ids = None if group is None else cells.ids(group)
        chances = offers.chances(cells, batch) if offers else None
        scored = outputs, batch.labels, batch.weights
        return _Block(cells, scored, ids, chances, unseen.count(batch, rows))

    keep = [name for name in (group, by, chance) if name is not None]
    skipped = 0
    for block in log.map(model.schema, model.label_reader(), keep, score):
        metrics.add(*block.scored)
        if classes:
            classes.add(loss.link(block.scored[0]), *block.scored[1:])
        skipped += int(np.count_nonzero(block.scored[2] == 0))
        unseen.add(block.unseen)
        for breakdown, scored in zip(breakdowns, loss.by_label(*block.scored), strict=True):
            breakdown.add(block, *scored)
        outputs = [block.scored[0]]
        if comparison:
            outputs.append(comparison.add(block.groups, *block.scored))
        if gate:
            gate.add(block.groups, outputs[-1], *block.scored)
        if offers and block.chances is not None:
            offers.add(block.cells, block.chances, outputs, *block.scored[1:])
        on_progress(Progress("Evaluating", metrics.rows, log.share_read(block.cells), metrics.loss))
    if not metrics.rows:
        raise log.no_rows()
    if metrics.loss is None:
        raise InputError(f"every row of {log.name} has weight 0 or no label")

    result: dict[str, Any] = {"loss": loss.name, "rows": metrics.rows, "skipped_rows": skipped}
    result |= metrics.figures()
    if classes:
        result |= classes.summary()
    result["unseen"] = None if model.known_ids is None else unseen.summary()
    by_label = result["labels"].values() if loss.has_several_labels else [result]
    for figures, breakdown in zip(by_label, breakdowns, strict=True):
        figures |= breakdown.summary()
    if comparison:
        result["against"] = comparison.summary()
    if offers:
        result["policy"], theirs = offers.summary()
        if theirs:
            result["against"] |= {"policy": theirs, "clearly_worse": theirs["clearly_worse"]}
    result["already_learned"] = already_learned
    if gate:
        result["failures"] = [*gate.faults(result)]
    return result


def _offers(
    model: ScoringModel, group: str | None, chance: str | None, values: Values | None
) -> Offers | None:
    if chance is None:
        if values:
            raise InputError("--value weighs the rewards of a log of choices; pass --chance too")
        return None
    if group is None:
        raise InputError("--chance needs each request's candidates; name their column with --group")
    if chance in model.schema.names:
        raise InputError(
            f"the model reads {chance!r}, which shows what was chosen; train it with --ignore"
        )
    of_outputs = output_values(values, model.schema, model.loss, "--value")
    return Offers(model.loss, group, chance, of_outputs)


def _learned_files(model: ScoringModel, directory: Path, log: Log) -> list[str]:
    """The names of the log's files that the model has learned, on which it remarks."""
    if not (learned := model.state.provenance.fingerprints):
        return []
    known = KnownFiles(map(Fingerprint.from_saved, learned))
    files = [source for source in log.sources if not source.is_stream]
    names = [source.name for source in files if known.examine(source)[1] is Likeness.SAME]
    if names:
        which = names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
        remark = f"{directory} has learned {which}, so it looks better there than on new rows"
        _log.warning("%s", printable(remark))
    return names


class _Breakdown:
    """What one label's rows show by group and by slice, as far as that is asked for."""

    def __init__(self, loss: Loss, group: str | None, at: int | None, by: str | None) -> None:
        self._groups = GroupMetrics(loss) if group is not None and loss.is_binary else None
        self._ranking = None if at is None else Ranking(at)
        self._slices = None if by is None else _Slices(loss, by)

    def add(self, block: _Block, *scored: Array) -> None:
        for by_group in (self._groups, self._ranking):
            if by_group and block.groups is not None:
                by_group.add(block.groups, *scored)
        if self._slices:
            self._slices.add(block.cells, *scored)

    def summary(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if self._groups:
            found["group_auc"], found["groups"] = mean_auc(self._groups.result())
        if self._ranking:
            found |= self._ranking.summary()
        if self._slices:
            found["slices"] = self._slices.summary()
        return found


class _Slices:
    def __init__(self, loss: Loss, column: str) -> None:
        self._column = column
        self._metrics = GroupMetrics(loss)
        self._names: dict[int, str] = {}

    def add(self, cells: Cells, *scored: Array) -> None:
        ids = cells.ids(self._column)
        self._metrics.add(ids, *scored)
        for id_, row in zip(*(x.tolist() for x in np.unique(ids, return_index=True)), strict=True):
            if id_ not in self._names:
                self._names[id_] = cells.shown(row, self._column)

    def summary(self) -> list[dict[str, Any]]:
        """The largest first."""
        found = self._metrics.result()
        slices = [
            {"value": self._names[id_], "rows": int(found.rows[place])}
            | {name: defined(values[place]) for name, values in found.metrics.items()}
            for place, id_ in enumerate(found.ids.tolist())
        ]
        return sorted(slices, key=lambda one: (-one["rows"], one["value"]))

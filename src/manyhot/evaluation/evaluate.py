"""Judge a saved model on labelled rows."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.cells import Cells
from manyhot.data.log import Log
from manyhot.errors import InputError
from manyhot.evaluation import by_label
from manyhot.evaluation.classes import ClassMetrics
from manyhot.evaluation.comparison import Comparison
from manyhot.evaluation.gate import Gate, learned_files
from manyhot.evaluation.groups import GroupMetrics, mean_auc
from manyhot.evaluation.options import EvalOptions
from manyhot.evaluation.policy import Offers
from manyhot.evaluation.ranking import Ranking
from manyhot.evaluation.worth import output_values
from manyhot.models.diagnostics.unseen import UnseenShares
from manyhot.models.losses.loss import Loss
from manyhot.models.metrics import Metrics, defined
from manyhot.models.scoring import ScoringModel
from manyhot.progress import OnProgress, Progress, ignore_progress


class _Scored(NamedTuple):
    """What a reading thread makes of some rows."""

    cells: Cells
    outputs: Array
    labels: Array
    weights: Array
    groups: Array | None
    chances: Array | None
    unseen: Array


def evaluate(
    directory: Path,
    log: Log,
    options: EvalOptions,
    on_progress: OnProgress = ignore_progress,
) -> dict[str, Any]:
    """The metrics of the model in `directory`, as `manyhot eval --json` prints them."""
    model = ScoringModel.load(directory)
    loss = model.loss
    _check_fit(options, model, directory)
    offers = None
    if options.group is not None and options.chance is not None:
        values = output_values(options.values, model.schema, loss, "--value")
        offers = Offers(loss, options.group, options.chance, values)
    gate = Gate(loss) if options.fail_if_worse else None
    already_learned = learned_files(model.state.provenance, directory, log)
    metrics = Metrics(loss)
    classes = ClassMetrics(loss.names) if loss.has_coupled_outputs else None
    unseen = UnseenShares(model.schema)
    breakdowns = [_Breakdown(loss.of_one_label, options) for _ in metrics.labels]
    comparison = None
    if options.against is not None:
        log = log.repeatable()
        comparison = Comparison(options.against, log.repeatable(), loss)
        _check_fit(options, comparison.other, options.against)
        learned_files(comparison.other.state.provenance, options.against, log)

    def score(cells: Cells, batch: Batch) -> _Scored:
        outputs, rows = model.outputs_and_rows(batch)
        groups = None if options.group is None else cells.ids(options.group)
        chances = offers.chances(cells, batch) if offers else None
        counts = unseen.count(batch, rows)
        return _Scored(cells, outputs, batch.labels, batch.weights, groups, chances, counts)

    keep = [name for name in (options.group, options.by, options.chance) if name is not None]
    skipped = 0
    for block in log.map(model.schema, model.label_reader(), keep, score):
        cells, outputs, labels, weights, groups, chances, counts = block
        metrics.add(outputs, labels, weights)
        if classes:
            classes.add(loss.link(outputs), labels, weights)
        skipped += int(np.count_nonzero(weights == 0))
        unseen.add(counts)
        for breakdown, own in zip(breakdowns, loss.by_label(outputs, labels, weights), strict=True):
            breakdown.add(cells, groups, *own)
        by_model = [outputs]
        if comparison:
            by_model.append(comparison.add(groups, outputs, labels, weights))
        if gate:
            gate.add(groups, by_model[-1], outputs, labels, weights)
        if offers and chances is not None:
            offers.add(cells, chances, by_model, labels, weights)
        on_progress(Progress("Evaluating", metrics.rows, log.share_read(cells), metrics.loss))
    if not metrics.rows:
        raise log.no_rows()
    if metrics.loss is None:
        raise InputError(f"every row of {log.name} has weight 0 or no label")

    result: dict[str, Any] = {"loss": loss.name, "rows": metrics.rows, "skipped_rows": skipped}
    result |= metrics.figures()
    if classes:
        result |= classes.summary()
    result["unseen"] = None if model.known_ids is None else unseen.summary()
    for figures, breakdown in zip(by_label(result).values(), breakdowns, strict=True):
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


def _check_fit(options: EvalOptions, model: ScoringModel, directory: Path) -> None:
    """Refuse the options that this model, or the other options, leave without a meaning."""
    is_grouped, is_ranked = options.group is not None, options.at is not None
    if is_ranked and not is_grouped:
        raise InputError("--at ranks the rows within groups; name their column with --group")
    if is_ranked and model.loss.has_coupled_outputs:
        raise InputError("--at ranks rows by one prediction, but this model has one for each class")
    needs_groups = is_ranked or options.against or options.chance
    if is_grouped and not model.loss.of_one_label.is_binary and not needs_groups:
        raise InputError("--group gives an AUC, which needs two classes; for slices, pass --by")
    if options.chance is not None and not is_grouped:
        raise InputError("--chance needs each request's candidates; name their column with --group")
    if options.chance in model.schema.names:
        raise InputError(
            f"{directory} reads {options.chance!r}, which shows what was chosen; "
            "train it with --ignore"
        )


class _Breakdown:
    """What one label's rows show by group and by slice, as far as that is asked for."""

    def __init__(self, loss: Loss, options: EvalOptions) -> None:
        self._groups = GroupMetrics(loss) if options.group is not None and loss.is_binary else None
        self._ranking = None if options.at is None else Ranking(options.at)
        self._slices = None if options.by is None else _Slices(loss, options.by)

    def add(self, cells: Cells, groups: Array | None, *scored: Array) -> None:
        """`scored` are the rows' outputs, labels and weights."""
        for by_group in (self._groups, self._ranking):
            if by_group and groups is not None:
                by_group.add(groups, *scored)
        if self._slices:
            self._slices.add(cells, *scored)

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

"""What labelled rows show of a model, for the report."""

from pathlib import Path
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.cells import Cells
from manyhot.data.features.naming import feature_name
from manyhot.data.features.schema import Schema
from manyhot.data.log import Log
from manyhot.errors import InputError
from manyhot.evaluation import by_label
from manyhot.evaluation.classes import ClassMetrics
from manyhot.evaluation.columns import Importance, Reservoir
from manyhot.models.diagnostics.leaks import SUSPICIOUS, strength_alone
from manyhot.models.diagnostics.unseen import UnseenShares
from manyhot.models.kinds import saved_kind
from manyhot.models.linear.scorer import LinearScorer
from manyhot.models.metrics import Metrics
from manyhot.models.scoring import ScoringModel
from manyhot.progress import OnProgress, Progress, ignore_progress

_STRONGEST = 12
_CALIBRATION_BINS = 15
_ROC_POINTS = 200


def examine(directory: Path, log: Log, on_progress: OnProgress = ignore_progress) -> dict[str, Any]:
    model = ScoringModel.load(directory)
    schema, loss, scorer = model.schema, model.loss, model.scorer
    field_names = schema.field_names
    is_additive = saved_kind(model.state.kind).is_additive
    metrics = Metrics(loss)
    classes = ClassMetrics(loss.names) if loss.has_coupled_outputs else None
    sample = Reservoir(1 if is_additive else len(field_names))
    unseen = UnseenShares(schema)
    strongest = None
    if isinstance(scorer, LinearScorer) and not loss.names:
        strongest = _Strongest(schema, scorer)
    for cells, batch in log.read(schema, model.label_reader()):
        outputs, rows = model.outputs_and_rows(batch)
        metrics.add(outputs, batch.labels, batch.weights)
        if classes:
            classes.add(loss.link(outputs), batch.labels, batch.weights)
        sample.add(batch)
        unseen.add(unseen.count(batch, rows))
        if strongest:
            strongest.add(cells, batch)
        on_progress(Progress("Evaluating", metrics.rows, log.share_read(cells), metrics.loss))
    if sample.batch is None:
        raise InputError(f"{log.name} has no rows with a label and a weight above 0")

    columns, shares = [], unseen.summary()
    importance = Importance(sample.batch, scorer.outputs, loss, additive=is_additive)
    for field, name in enumerate(field_names):
        on_progress(Progress("Weighing columns", len(sample.batch), field / len(field_names)))
        crosses = enumerate(schema.crosses, len(schema.columns))
        fields = [field, *(number for number, members in crosses if name in members)]
        alone = strength_alone(sample.batch, field, loss)
        columns.append(
            {
                "name": name,
                "importance": importance.of(fields),
                "alone": alone,
                "suspicious": alone is not None and alone > SUSPICIOUS,
                "unseen": shares.get(name),
            }
        )
    figures = metrics.figures()
    figures |= {"calibration_curve": [], "roc_curve": []}
    if loss.of_one_label.is_binary:
        for own, label in zip(by_label(figures).values(), metrics.labels, strict=True):
            chances, negatives, positives = label.distribution()
            own["calibration_curve"] = _calibration_curve(chances, negatives, positives)
            own["roc_curve"] = _roc_curve(negatives, positives)
    if classes:
        figures |= classes.summary()
        figures["calibration_curve"] = _calibration_curve(*classes.likeliest.distribution())
    return {
        "name": Path(log.name).name,
        "rows": metrics.rows,
        "sampled_rows": len(sample.batch),
        **figures,
        "columns": columns,
        "strongest": strongest.summary() if strongest else [],
    }


def _calibration_curve(chances: Array, negatives: Array, positives: Array) -> list[list[float]]:
    """The predicted and the observed rate, in bins of about equal weight."""
    weights = negatives + positives
    bins = ((np.cumsum(weights) - weights / 2) / weights.sum() * _CALIBRATION_BINS).astype(int)
    totals, predicted, seen = (
        np.bincount(bins, x) for x in (weights, weights * chances, positives)
    )
    return [[predicted[b] / totals[b], seen[b] / totals[b]] for b in np.flatnonzero(totals)]


def _roc_curve(negatives: Array, positives: Array) -> list[list[float]]:
    """False and true positive rates. Empty unless both labels occur."""
    if not negatives.any() or not positives.any():
        return []
    rates = [np.concatenate([[0], np.cumsum(x[::-1]) / x.sum()]) for x in (negatives, positives)]
    # The sum of the two rates is the distance along the curve.
    along = np.searchsorted(rates[0] + rates[1], np.linspace(0, 2, _ROC_POINTS))
    return [[rates[0][at], rates[1][at]] for at in np.unique(np.minimum(along, len(negatives)))]


class _Strongest:
    """The largest weights of each sign among the values that the rows hold."""

    def __init__(self, schema: Schema, scorer: LinearScorer) -> None:
        self._schema, self._scorer = schema, scorer
        self._found: dict[int, dict[tuple[int, int], tuple[float, str]]] = {1: {}, -1: {}}

    def add(self, cells: Cells, batch: Batch) -> None:
        weights = self._scorer.weights(batch.fields, batch.ids)
        for sign, found in self._found.items():
            floor = min(found.values())[0] if len(found) == _STRONGEST else 0
            above = np.flatnonzero(sign * weights > floor)
            keys = batch.ids[above] + batch.fields[above]
            distinct = above[np.unique(keys, return_index=True)[1]]
            for feature in distinct[np.argsort(-sign * weights[distinct])[:_STRONGEST]]:
                key = int(batch.fields[feature]), int(batch.ids[feature])
                if key not in found:
                    name = feature_name(self._schema, cells, batch, feature)
                    found[key] = sign * float(weights[feature]), name
            for key in sorted(found, key=found.__getitem__, reverse=True)[_STRONGEST:]:
                del found[key]

    def summary(self) -> list[dict[str, Any]]:
        names = self._schema.field_names
        entries = [
            (sign * size, names[field], value)
            for sign, found in self._found.items()
            for (field, _), (size, value) in found.items()
        ]
        return [{"column": c, "value": v, "weight": w} for w, c, v in sorted(entries, reverse=True)]

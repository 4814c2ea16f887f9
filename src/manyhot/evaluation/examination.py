"""What labelled rows show of a model, for the report."""

from pathlib import Path
from typing import Any

import numpy as np

from manyhot.data.batch import Batch
from manyhot.data.cells import Cells
from manyhot.data.features.naming import feature_name
from manyhot.data.features.schema import Schema
from manyhot.data.log import Log
from manyhot.errors import InputError
from manyhot.evaluation.classes import ClassMetrics
from manyhot.evaluation.columns import SUSPICIOUS, Importance, Sample, strength_alone
from manyhot.evaluation.curves import calibration_curve, roc_curve
from manyhot.evaluation.unseen import UnseenShares
from manyhot.models.kinds import saved_kind
from manyhot.models.linear.scorer import LinearScorer
from manyhot.models.metrics import Metrics
from manyhot.models.scoring import ScoringModel
from manyhot.progress import OnProgress, Progress, ignore_progress

_STRONGEST = 12


def examine(directory: Path, log: Log, on_progress: OnProgress = ignore_progress) -> dict[str, Any]:
    model = ScoringModel.load(directory)
    schema, loss, scorer = model.schema, model.loss, model.scorer
    field_names = schema.field_names
    is_additive = saved_kind(model.state.kind).is_additive
    metrics = Metrics(loss)
    classes = ClassMetrics(loss.names) if loss.has_coupled_outputs else None
    sample = Sample(1 if is_additive else len(field_names))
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
    by_label = figures["labels"].values() if loss.has_several_labels else [figures]
    figures |= {"calibration_curve": [], "roc_curve": []}
    if loss.of_one_label.is_binary:
        for own, label in zip(by_label, metrics.labels, strict=True):
            chances, negatives, positives = label.distribution()
            own["calibration_curve"] = calibration_curve(chances, negatives, positives)
            own["roc_curve"] = roc_curve(negatives, positives)
    if classes:
        figures |= classes.summary()
        figures["calibration_curve"] = calibration_curve(*classes.likeliest.distribution())
    return {
        "name": Path(log.name).name,
        "rows": metrics.rows,
        "sampled_rows": len(sample.batch),
        **figures,
        "columns": columns,
        "strongest": strongest.summary() if strongest else [],
    }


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

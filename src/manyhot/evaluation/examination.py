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
from manyhot.evaluation.columns import SUSPICIOUS, Importance, Sample, strength_alone
from manyhot.evaluation.curves import calibration_curve, roc_curve
from manyhot.evaluation.unseen import UnseenShares
from manyhot.models.linear.scorer import Scorer
from manyhot.models.metrics import Metrics, metrics_for
from manyhot.progress import Progress, Report, ignore_progress
from manyhot.serving.predictor import Predictor

_STRONGEST = 12


def examine(directory: Path, log: Log, report: Report = ignore_progress) -> dict[str, Any]:
    model = Predictor.load(directory)
    schema = model.schema
    linear, field_names = isinstance(model.scorer, Scorer), schema.field_names
    metrics, sample = metrics_for(schema.loss), Sample(1 if linear else len(field_names))
    unseen = None if model.table is None else UnseenShares(schema, model.table)
    strongest = _Strongest(schema, model.scorer) if isinstance(model.scorer, Scorer) else None
    for cells, batch in log.read(schema, labelled=True):
        metrics.add(model.scorer.logits(batch), batch.labels, batch.weights)
        sample.add(batch)
        if unseen:
            unseen.add(batch)
        if strongest:
            strongest.add(cells, batch)
        report(Progress("Evaluating", metrics.rows, log.share_read(cells), metrics.loss))
    if sample.batch is None:
        raise InputError(f"{log.name} has no rows with a label and a weight above 0")

    columns, shares = [], unseen.summary() if unseen else {}
    importance = Importance(sample.batch, model.scorer.logits, schema.loss, additive=linear)
    for field, name in enumerate(field_names):
        report(Progress("Weighing columns", len(sample.batch), field / len(field_names)))
        crosses = enumerate(schema.crosses, len(schema.columns))
        fields = [field, *(number for number, members in crosses if name in members)]
        alone = strength_alone(sample.batch, field, schema.loss)
        columns.append(
            {
                "name": name,
                "importance": importance.of(fields),
                "alone": alone,
                "suspicious": alone is not None and alone > SUSPICIOUS,
                "unseen": shares.get(name),
            }
        )
    classes = metrics.distribution() if isinstance(metrics, Metrics) else None
    return {
        "name": Path(log.name).name,
        "rows": metrics.rows,
        "sampled_rows": len(sample.batch),
        **metrics.judgement(),
        "calibration_curve": calibration_curve(*classes) if classes else [],
        "roc_curve": roc_curve(*classes[1:]) if classes else [],
        "columns": columns,
        "strongest": strongest.summary() if strongest else [],
    }


class _Strongest:
    """The largest weights of each sign among the values that the rows hold."""

    def __init__(self, schema: Schema, scorer: Scorer) -> None:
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

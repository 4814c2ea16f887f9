"""The remarks of one training, as its summary has them."""

from dataclasses import replace
from typing import Any

import numpy as np

from manyhot.data.features.schema import Schema
from manyhot.data.selection import folded, is_unnamed
from manyhot.models.model import Model
from manyhot.training.job import Job
from manyhot.training.remarks.leaks import leaking_columns
from manyhot.training.remarks.unseen import changed_columns
from manyhot.training.rows.order import label_columns
from manyhot.training.rows.reading import RowCounts, mean_labels
from manyhot.training.start import StartingModel

# A model is clearly worse than a constant from this many times its loss, on this many rows.
_CLEARLY_WORSE, _LEAST_ROWS = 1.05, 1_000
# A rate has jumped if it has changed by this factor, and by this many standard errors.
_JUMP, _SIGNIFICANT = 1.25, 5


def remarks(
    job: Job, start: StartingModel, model: Model, counts: RowCounts, over_constant: float | None
) -> dict[str, Any]:
    """`over_constant` is the model's loss on rows that it has learned, over a constant's."""
    earlier = start.earlier.schema if start.earlier else None
    first_learned = {*model.schema.names} - {*(earlier.names if earlier else ())}
    is_judged = over_constant is not None and counts.kept >= _LEAST_ROWS
    return {
        "leaking_columns": leaking_columns(model.schema, counts.sample.rows, first_learned),
        "new_columns": _new_columns(job, earlier) if earlier else [],
        "changed_columns": changed_columns(model.unseen),
        "constant_labels": list(counts.one_sided),
        "rate_jumps": [] if job.partial or not counts.kept else _rate_jumps(start, model, counts),
        "worse_than_constant": is_judged and not (over_constant or 0) < _CLEARLY_WORSE,
    }


def _rate_jumps(start: StartingModel, model: Model, counts: RowCounts) -> list[dict[str, Any]]:
    """The labels whose mean in this run is far from that of the model's earlier rows."""
    schema, loss = model.schema, model.loss
    if start.earlier is None or schema.offset is not None:
        return []
    baseline = replace(loss.baseline().restore(start.earlier.learner["baseline"]), shift=0.0)
    before = loss.link(np.reshape(baseline.scale_and_offset()[1], (1, *loss.shape))).ravel()
    sample = counts.sample
    rows = sample.weighted(np.ones(len(sample.rows), bool))
    now = mean_labels(loss, rows, model.learner.baseline.negative_rate)
    if loss.has_classes:
        spread = np.sqrt(before * (1 - before))
    else:
        spread = np.nanstd(label_columns(loss, rows.labels), 0)
    noise = spread * np.sqrt(1 / counts.kept + 1 / max(start.rows, 1))
    is_far = np.abs(now - before) > (_JUMP - 1) * np.minimum(np.abs(now), np.abs(before))
    jumped = np.flatnonzero(is_far & (np.abs(now - before) > _SIGNIFICANT * noise))
    names = loss.names or schema.labels
    return [{"label": names[k], "before": float(before[k]), "now": float(now[k])} for k in jumped]


def _new_columns(job: Job, earlier: Schema) -> list[str]:
    """The log's unused columns that the model has never met."""
    met = [*earlier.layout.names, *earlier.names, *earlier.dropped, *job.options.ignored]
    known = {*map(folded, met)}
    return [x for x in job.log.unread_columns if folded(x) not in known and not is_unnamed(x)]

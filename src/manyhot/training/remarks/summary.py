"""The remarks of one training, as its summary has them."""

from manyhot.data.features.schema import Schema
from manyhot.data.selection import folded, is_unnamed
from manyhot.models.model import Model
from manyhot.training.job import Job
from manyhot.training.remarks.leaks import BalancedSample, leaking_columns
from manyhot.training.remarks.unseen import changed_columns


def remarks(
    job: Job, earlier: Schema | None, model: Model, sample: BalancedSample
) -> dict[str, list[str]]:
    """`earlier` is the schema that the training began with, unless the model is new."""
    first_learned = {*model.schema.names} - {*(earlier.names if earlier else ())}
    return {
        "leaking_columns": leaking_columns(model.schema, sample, first_learned),
        "new_columns": _new_columns(job, earlier) if earlier else [],
        "changed_columns": changed_columns(model.unseen),
    }


def _new_columns(job: Job, earlier: Schema) -> list[str]:
    """The log's unused columns that the model has never met."""
    met = [*earlier.layout.names, *earlier.names, *earlier.dropped, *job.options.ignored]
    known = {*map(folded, met)}
    return [x for x in job.log.unread_columns if folded(x) not in known and not is_unnamed(x)]

"""When fields are added or dropped, every kind of model keeps all its other weights."""

from dataclasses import replace

import numpy as np
import pytest
from logs import fitted, write
from training.support import history_rows

from manyhot.data.batch import Batch
from manyhot.data.features.schema import Column
from manyhot.data.log import Log
from manyhot.models.kinds import KINDS
from manyhot.models.model import Model

OPTIONS = [{"model": kind} for kind in KINDS] + [{"model": "deepfm", "hashed_weights": 4096}]


def with_schema(model, schema):
    return Model.restore(model.set_aside(), replace(model.learner.setup, schema=schema))


def rows_of(log, schema, blank=()):
    """The features of the columns in `blank`, and of their crosses, count for nothing."""
    batch = Batch.join([batch for _, batch in Log([log]).read(schema)])
    fields = [n for n, members in enumerate(schema.field_members) if {*members} & {*blank}]
    kept = np.flatnonzero(~np.isin(batch.fields, fields))
    features = {name: getattr(batch, name)[kept] for name in ("fields", "ids", "values")}
    return replace(batch, offsets=kept.searchsorted(batch.offsets), **features)


@pytest.mark.parametrize(
    "options", OPTIONS, ids=lambda options: "-".join(map(str, options.values()))
)
def test_the_other_weights_stay(tmp_path, options):
    rows = [row | {"new": n % 5, "day": n % 7} for n, row in enumerate(history_rows(300))]
    log = write(tmp_path / "log.csv", rows)
    crosses = ["site:item", "item:day"]
    model, _ = fitted(log, label="click", ignore=["new"], cross=crosses, epochs=1, **options)
    old = model.schema
    before = model.scorer.outputs(rows_of(log, old))
    without_site = model.scorer.outputs(rows_of(log, old, blank=["site"]))
    assert np.abs(before - without_site).max() > 1e-3

    wider = replace(old, columns=(*old.columns, Column("new", "id")))
    added = with_schema(model, wider)
    for outputs in (added.scorer.outputs, added.learner.outputs):
        np.testing.assert_allclose(outputs(rows_of(log, wider, ["new"])), before, atol=1e-5)

    narrower = replace(wider, columns=wider.columns[1:], crosses=(("item", "day"),))
    dropped = with_schema(added, narrower)
    found = dropped.scorer.outputs(rows_of(log, narrower, ["new"]))
    np.testing.assert_allclose(found, without_site, atol=1e-5)
    if "hashed_weights" not in options:
        assert dropped.learner.sizes()["ids"] < model.learner.sizes()["ids"]

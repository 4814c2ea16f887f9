"""Carry a saved linear model over to other fields."""

from dataclasses import replace

import numpy as np

from manyhot.models.fields import DROPPED, FieldChange, one_shard
from manyhot.models.linear.layout import BIAS_PRECISION
from manyhot.models.linear.learner import COMMON
from manyhot.models.linear.priors import Priors
from manyhot.models.saved import WEIGHTS, SavedModel
from manyhot.models.stand_ins import StandIns

# A dropped field takes its mean effect with it, so the intercept must be free to move.
_BIAS_PRECISION_ON_DROP = 4.0


def with_fields(saved: SavedModel, change: FieldChange) -> SavedModel:
    """The model with other fields. A new one's prior starts from the term that all fields share."""
    (common,) = saved.source.parts(COMMON)
    fresh = Priors(len(common["slopes"]), change.fields, row_size=1.0).to_saved()
    by_field = "slopes", "least_precisions"
    changed = {name: change.carried(common[name], fresh[name]) for name in by_field}
    for name in ("logs", "squares"):
        own = change.carried(common[name][:, :-1], fresh[name][:, :-1])
        changed[name] = np.column_stack([own, common[name][:, -1]])
    changed |= StandIns.from_saved(common, len(common["slopes"])).carried(change).to_saved()
    if DROPPED in change.numbers:
        outputs = changed["outputs"] = common["outputs"].copy()
        outputs[:, BIAS_PRECISION] = outputs[:, BIAS_PRECISION].clip(max=_BIAS_PRECISION_ON_DROP)
    learner = saved.state.learner | {"shards": one_shard(saved.state.learner["shards"])}
    source = change.parts(saved.source, [WEIGHTS], {COMMON: common | changed})
    return SavedModel(replace(saved.state, schema=change.schema, learner=learner), source)

"""The names in an estimator that format version 1 pickled. `manyhot.pickled` leads here."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from manyhot.models.kinds import saved_kind
from manyhot.models.migrations.version_1 import state_from_version_1
from manyhot.models.model import Model
from manyhot.models.saved import WEIGHTS, ModelState, unpickle_model
from manyhot.models.scoring import ScoringModel
from manyhot.models.storage import Groups
from manyhot.serving import predictor
from manyhot.table.serving import ServingTable

# Only the attributes of these are wanted.
Schema = Column = Scorer = DeepScorer = SimpleNamespace


def _unpickled(state: Mapping[str, Any], groups: Groups) -> Model:
    """The model of an estimator that was fitted."""
    return Model.restore(unpickle_model(state, groups, 1))


def Predictor(
    schema: object, scorer: Any, table: object, old_state: Mapping[str, Any]
) -> predictor.Predictor:
    """The model of an estimator that was loaded from a folder."""
    state = ModelState.from_saved(state_from_version_1(old_state))
    dense = {"scale": np.array(scorer._scale)}
    if state.kind == "linear":
        dense["bias"] = np.array(scorer._bias)
        old_tables = {WEIGHTS: scorer.table}
    else:
        dense |= scorer._dense | {"offset": np.array(scorer._offset)}
        old_tables = scorer._tables
    tables = {
        group: ServingTable({"starts": old.starts, "keys": old.keys, "weight": old.rows})
        for group, old in old_tables.items()
    }
    new_scorer = saved_kind(state.kind).scorer(state, dense, tables)
    return predictor.Predictor(ScoringModel(state, dense, tables, new_scorer))

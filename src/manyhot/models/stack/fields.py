"""Carry a saved stack over to other fields."""

from dataclasses import replace

import numpy as np

from manyhot.models.fields import DROPPED, FieldChange
from manyhot.models.linear import fields as linear_fields
from manyhot.models.saved import DENSE, SavedModel
from manyhot.models.stack.descent import Descent
from manyhot.models.stack.learner import NETWORK
from manyhot.models.stack.notes import note_width
from manyhot.models.stack.scorer import slots_of
from manyhot.models.stack.slots import slots_wanted
from manyhot.models.stand_ins import StandIns


def with_fields(saved: SavedModel, change: FieldChange) -> SavedModel:
    """New fields get further slots. Those of a dropped field stay, and are empty from now on."""
    dense = saved.dense()
    old = slots_of(dense)
    stays = change.numbers != DROPPED
    added = np.setdiff1d(np.arange(change.fields), change.numbers)
    wider = old.with_more(slots_wanted(change.schema)[added])
    spans = np.empty((change.fields, 2), np.int32)
    spans[change.numbers[stays]] = old.spans[stays]
    spans[added] = wider.spans[len(old.spans) :]

    (network,) = saved.source.parts(NETWORK)
    descent = Descent.from_saved(old, network).with_slots(wider)
    stand_ins = StandIns.from_saved(dense, note_width(old.outputs)).carried(change)
    replaced = {
        DENSE: dense | stand_ins.to_saved() | {"slots": np.array(wider.count), "spans": spans},
        NETWORK: network | descent.to_saved(),
    }
    changed = linear_fields.with_fields(saved, change)
    return replace(changed, source=change.parts(changed.source, [], replaced))

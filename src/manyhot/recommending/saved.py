"""A recommender's folder."""

from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.checkpoint.store import Checkpoint, read_checkpoint, write_checkpoint
from manyhot.errors import CheckpointError
from manyhot.recommending import KIND
from manyhot.recommending.histories import Histories, Positives
from manyhot.recommending.model import RecommenderModel
from manyhot.recommending.names import Names
from manyhot.recommending.neighbours import Neighbours
from manyhot.recommending.ranker import Ranker
from manyhot.recommending.state import RecommenderState
from manyhot.recommending.tables import Tables


def save(
    model: RecommenderModel, directory: Path, *, overwrite: bool, source: Path | None = None
) -> None:
    """Write the folder. A new one is as private as the `source` that the model comes from."""
    groups = {name: [part] for name, part in _parts(model).items()}
    write_checkpoint(directory, model.state.to_saved(), groups, replace=overwrite, source=source)


def load(directory: Path) -> RecommenderModel:
    with read_checkpoint(directory) as checkpoint:
        state = _state(checkpoint)
        together = Neighbours(**_part(checkpoint, "together"))
        following = Neighbours(**_part(checkpoint, "following"))
        tables = Tables(together, following, **_part(checkpoint, "tables"))
        ranker = Ranker(**_part(checkpoint, "ranker"))
        return RecommenderModel(state, _positives(checkpoint), tables, ranker, checkpoint.digest)


def load_positives(directory: Path) -> tuple[RecommenderState, Positives, str]:
    """All that a training goes on from, and the model's version."""
    with read_checkpoint(directory) as checkpoint:
        return _state(checkpoint), _positives(checkpoint), checkpoint.digest


def export(directory: Path, out: Path, *, histories: bool, overwrite: bool) -> dict[str, Any]:
    """Write a copy for serving, and return its description."""
    model = load(directory)
    origin = model.state.provenance.exported_from or model.digest
    provenance = replace(model.state.provenance, exported_from=origin)
    model = replace(model, state=replace(model.state, is_export=True, provenance=provenance))
    if not histories:
        none = Histories(np.zeros(1, np.int64), np.empty(0, np.uint32), np.empty(0))
        model = replace(model, positives=Positives(Names.empty(), model.positives.items, none))
    save(model, out, overwrite=overwrite, source=directory)
    return describe(replace(model, digest=None))


def describe(model: RecommenderModel) -> dict[str, Any]:
    state, positives = model.state, model.positives
    return {
        "model": KIND,
        "version": model.digest,
        **state.provenance.describe(),
        "export": state.is_export,
        **state.columns.describe(),
        "total_rows": len(positives.histories.items),
        "users": len(positives.users),
        "items": len(positives.items),
        "repeats": state.repeats,
        "forget_after": state.forget_after,
        "held_out": state.held_out,
        "bytes": sum(x.nbytes for part in _parts(model).values() for x in part.values()),
    }


def _parts(model: RecommenderModel) -> dict[str, Mapping[str, Array]]:
    positives, tables = model.positives, model.tables._asdict()
    return {
        "users": _arrays(positives.users),
        "items": _arrays(positives.items),
        "histories": _arrays(positives.histories),
        "together": tables.pop("together")._asdict(),
        "following": tables.pop("following")._asdict(),
        "tables": tables,
        "ranker": model.ranker._asdict(),
    }


def _arrays(record: Names | Histories) -> dict[str, Array]:
    return {declared.name: getattr(record, declared.name) for declared in fields(record)}


def _state(checkpoint: Checkpoint) -> RecommenderState:
    if checkpoint.state.get("model") != KIND:
        raise CheckpointError(f"{checkpoint.name} holds no recommender; train one with --recommend")
    return RecommenderState.from_saved(checkpoint.state)


def _positives(checkpoint: Checkpoint) -> Positives:
    users, items = (Names(**_part(checkpoint, name)) for name in ("users", "items"))
    return Positives(users, items, Histories(**_part(checkpoint, "histories")))


def _part(checkpoint: Checkpoint, group: str) -> dict[str, Array]:
    (part,) = checkpoint.parts(group)
    return part

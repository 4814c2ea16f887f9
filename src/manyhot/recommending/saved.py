"""A recommender's folder."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.checkpoint.store import (
    Checkpoint,
    check_destination,
    read_checkpoint,
    write_checkpoint,
)
from manyhot.errors import CheckpointError, InputError
from manyhot.recommending.folders import KIND
from manyhot.recommending.histories import Histories, Positives
from manyhot.recommending.model import RecommenderModel
from manyhot.recommending.names import Names
from manyhot.recommending.neighbours import Neighbours
from manyhot.recommending.ranker import Ranker
from manyhot.recommending.state import State
from manyhot.recommending.tables import Tables


def save(
    model: RecommenderModel, directory: Path, *, overwrite: bool, source: Path | None = None
) -> None:
    """`source` is the model that it comes from, whose privacy a new folder takes."""
    groups = {name: [part] for name, part in _parts(model).items()}
    write_checkpoint(directory, model.state.to_saved(), groups, replace=overwrite, source=source)


def load(directory: Path) -> RecommenderModel:
    with read_checkpoint(directory) as checkpoint:
        return restored(checkpoint)


def load_positives(directory: Path) -> tuple[State, Positives, str]:
    """All that a training goes on from, and the model's version."""
    with read_checkpoint(directory) as checkpoint:
        return _state(checkpoint), _positives(checkpoint), checkpoint.digest


def restored(checkpoint: Checkpoint) -> RecommenderModel:
    state = _state(checkpoint)
    together, following = (
        Neighbours(**_part(checkpoint, name)) for name in ("together", "following")
    )
    tables = Tables(together, following, **_part(checkpoint, "tables"))
    ranker = Ranker(**_part(checkpoint, "ranker"))
    return RecommenderModel(state, _positives(checkpoint), tables, ranker, checkpoint.digest)


def export(directory: Path, out: Path, *, histories: bool, overwrite: bool) -> dict[str, Any]:
    """Write a copy for serving, and return its description."""
    if out.exists() and directory.exists() and out.samefile(directory):
        raise InputError(f"--out {out} is the model itself, and an export cannot go on learning")
    check_destination(out, replace=overwrite)
    model = load(directory)
    provenance = replace(model.state.provenance, exported_from=model.digest, fingerprints=())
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
    positives, histories = model.positives, model.positives.histories
    tables = model.tables._asdict()
    return {
        "users": _named(positives.users),
        "items": _named(positives.items),
        "histories": {
            "starts": histories.starts,
            "items": histories.items,
            "times": histories.times,
        },
        "together": tables.pop("together")._asdict(),
        "following": tables.pop("following")._asdict(),
        "tables": tables,
        "ranker": model.ranker._asdict(),
    }


def _named(names: Names) -> dict[str, Array]:
    return {"ids": names.ids, "starts": names.starts, "text": names.text}


def _state(checkpoint: Checkpoint) -> State:
    if checkpoint.state.get("model") != KIND:
        raise CheckpointError(f"{checkpoint.name} holds no recommender; train one with --recommend")
    return State.from_saved(checkpoint.state)


def _positives(checkpoint: Checkpoint) -> Positives:
    users, items = (Names(**_part(checkpoint, name)) for name in ("users", "items"))
    return Positives(users, items, Histories(**_part(checkpoint, "histories")))


def _part(checkpoint: Checkpoint, group: str) -> dict[str, Array]:
    (part,) = checkpoint.parts(group)
    return part

"""The saved model. Its keys are the names of fields, and earlier versions migrate as they load."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from manyhot.arrays import Array
from manyhot.checkpoint.manifest import FORMAT_VERSION
from manyhot.checkpoint.part import Part
from manyhot.checkpoint.store import PartSource, read_checkpoint, write_checkpoint
from manyhot.data.features.rules import RULES_OF_VERSION, named_rules, rule_names
from manyhot.data.features.schema import Column, Schema
from manyhot.data.selection import Layout
from manyhot.errors import CheckpointError
from manyhot.models.migrations.version_1 import from_version_1
from manyhot.models.provenance import Provenance
from manyhot.models.settings import Settings
from manyhot.models.storage import Groups, SpooledParts, from_json
from manyhot.ranks import SINGLE_PROCESS, Ranks
from manyhot.table.serving import ServingTable

# The group of the one part that scoring needs besides tables, and the table of a weight per ID.
DENSE = "dense"
WEIGHTS = "table"


@dataclass(frozen=True)
class ModelState:
    """All of a model that is not an array.

    Attributes:
        rows: how many it has been given, over all its trainings.
        curve: the points of its learning curve.
        unseen: for each column, the share of its values that were new to the model in the
            training before the last, and in the last.
        tables: the width of `weight` in each group that is a table. Scoring takes that array
            as it is, so exporting and inspecting need not know the kind.
        learner: what the kind keeps for itself.
        export: the type of an export's weights.
        finished: the command that trained it and its summary, for `--resume`.
        unfinished: where a checkpoint stands in its training.
    """

    kind: str
    schema: Schema
    settings: Settings
    rows: int
    curve: list[dict[str, Any]]
    tables: dict[str, int]
    learner: dict[str, Any]
    provenance: Provenance
    unseen: dict[str, list[float]] = field(default_factory=dict)
    export: str | None = None
    finished: dict[str, Any] | None = None
    unfinished: dict[str, Any] | None = None

    def to_saved(self) -> dict[str, Any]:
        saved = vars(self) | {
            "schema": _saved_schema(self.schema),
            "settings": self.settings.to_saved(),
            "provenance": self.provenance.to_saved(),
        }
        return {"model": saved.pop("kind"), **saved}

    @staticmethod
    def from_saved(saved: Mapping[str, Any]) -> "ModelState":
        return from_json(
            ModelState,
            saved,
            kind=saved["model"],
            schema=_restored_schema(saved["schema"]),
            settings=from_json(Settings, saved["settings"]),
            provenance=Provenance.from_saved(saved.get("provenance")),
        )


@dataclass(frozen=True)
class PackedModel:
    """A model on its way out. Its groups may read live tables, and be good for one reading."""

    state: ModelState
    groups: Groups

    def write(
        self,
        directory: Path,
        *,
        overwrite: bool,
        ranks: Ranks = SINGLE_PROCESS,
        source: Path | None = None,
    ) -> None:
        """`source` is the model that it comes from, whose privacy a new folder takes."""
        state = self.state.to_saved()
        write_checkpoint(
            directory, state, self.groups, replace=overwrite, ranks=ranks, source=source
        )

    def set_aside(self) -> "SavedModel":
        """A copy in a temporary file, so that keeping a model takes no more memory."""
        state = json.loads(json.dumps(self.state.to_saved()))
        return SavedModel(ModelState.from_saved(state), SpooledParts(self.groups))

    def __reduce__(self) -> tuple[Any, ...]:
        groups = {name: list(parts) for name, parts in self.groups.items()}
        return unpickle_model, (self.state.to_saved(), groups, FORMAT_VERSION)


@dataclass(frozen=True)
class SavedModel:
    """An open model or export. It reads as the present format, whatever its own.

    Attributes:
        digest: of a folder's content. Users know it as the model's version.
    """

    state: ModelState
    source: PartSource
    format_version: int = FORMAT_VERSION
    digest: str | None = None

    @staticmethod
    def migrated(state: Mapping[str, Any], source: PartSource, version: int) -> "SavedModel":
        if version == 1:
            state, source = from_version_1(state, source)
        return SavedModel(ModelState.from_saved(state), source, version)

    def dense(self) -> dict[str, Array]:
        (dense,) = self.source.parts(DENSE)
        return dense

    def serving_tables(
        self, dtype: DTypeLike = "float32", zeros_kept_in: Array | None = None
    ) -> dict[str, ServingTable]:
        """An export's tables are mapped as they are. Others are built, without their state.

        Given `zeros_kept_in`, rows of zeros are left out, but for the weights of those fields.
        """
        if self.state.export:
            mapped = {group: self.source.parts(group, mapped=True) for group in self.state.tables}
            return {group: ServingTable(*parts) for group, parts in mapped.items()}
        return {
            group: ServingTable.build(self._weights(group, dtype, zeros_kept_in), width, dtype)
            for group, width in self.state.tables.items()
        }

    def _weights(self, group: str, dtype: DTypeLike, zeros_kept_in: Array | None) -> Iterator[Part]:
        for part in self.source.parts(group):
            if "weight" not in part:
                continue  # These IDs are waiting.
            weight = part["weight"].astype(dtype, copy=False)
            kept: Any = slice(None)
            if zeros_kept_in is not None:
                kept = weight.any(1) | (np.isin(part["field"], zeros_kept_in) & (group == WEIGHTS))
            yield {"field": part["field"][kept], "id": part["id"][kept], "weight": weight[kept]}


@contextlib.contextmanager
def open_model(directory: Path, ranks: Ranks = SINGLE_PROCESS) -> Iterator[SavedModel]:
    """Open a model, and keep a save from replacing it meanwhile."""
    with read_checkpoint(directory, ranks) as checkpoint:
        if checkpoint.state.get("model") == "recommender":
            raise CheckpointError(
                f"{directory} holds a recommender; use manyhot recommend, or mh.Recommender.load"
            )
        if not is_model(checkpoint.state):
            raise CheckpointError(f"{directory} holds a checkpoint, but not one from manyhot train")
        saved = SavedModel.migrated(checkpoint.state, checkpoint, checkpoint.version)
        yield replace(saved, digest=checkpoint.digest)


def is_model(state: Mapping[str, Any]) -> bool:
    """Whether a checkpoint's state is that of a model, as opposed to one from `mh.save`."""
    return {"model", "schema"} <= state.keys()


def unpickle_model(state: Mapping[str, Any], groups: Groups, version: int) -> SavedModel:
    return SavedModel.migrated(state, SpooledParts(groups), version)


def _saved_schema(schema: Schema) -> dict[str, Any]:
    return asdict(replace(schema, columns=(), clock=None)) | {
        "columns": [_saved_column(column) for column in schema.columns],
        "clock": schema.clock and _saved_column(schema.clock),
    }


def _restored_schema(saved: Mapping[str, Any]) -> Schema:
    return from_json(
        Schema,
        saved,
        classes=saved["classes"] and tuple(saved["classes"]),
        columns=tuple(map(_restored_column, saved["columns"])),
        crosses=tuple(map(tuple, saved["crosses"])),
        clock=_restored_column(saved["clock"]) if saved.get("clock") else None,
        layout=from_json(Layout, saved["layout"]),
    )


def _saved_column(column: Column) -> dict[str, Any]:
    return asdict(column) | {"rules": rule_names(column.rules)}


def _restored_column(saved: Mapping[str, Any]) -> Column:
    """Before format version 3, a column named the version by whose rules it is read."""
    rules = named_rules(saved["rules"]) if "rules" in saved else RULES_OF_VERSION[saved["version"]]
    column = from_json(Column, saved, rules=rules)
    # Times have no ranges, and `bits` was once their flag for months.
    is_flagged = column.role == "time" and column.bits > 0
    return replace(column, bits=0, has_months=True) if is_flagged else column

"""The saved model. Its keys are named here, and earlier versions are migrated as they load."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numpy.typing import DTypeLike

from manyhot.arrays import Array
from manyhot.checkpoint.manifest import FORMAT_VERSION
from manyhot.checkpoint.part import Part
from manyhot.checkpoint.spool import Spool
from manyhot.checkpoint.store import PartSource, RankParts, read_checkpoint, write_checkpoint
from manyhot.data.features.rules import RULES_OF_VERSION, named_rules, rule_names
from manyhot.data.features.schema import Column, Schema
from manyhot.data.selection import Layout
from manyhot.errors import CheckpointError
from manyhot.models.provenance import Provenance
from manyhot.models.settings import Settings
from manyhot.models.version_1 import column_from_version_1, from_version_1
from manyhot.ranks import SINGLE_PROCESS, Ranks
from manyhot.table.serving import ServingTable

# The group of the one part that scoring needs besides tables, and the table of a weight per ID.
DENSE = "dense"
WEIGHTS = "table"

Groups = Mapping[str, Iterable[Part]]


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
    unseen: dict[str, list[float]]
    tables: dict[str, int]
    learner: dict[str, Any]
    provenance: Provenance
    export: str | None = None
    finished: dict[str, Any] | None = None
    unfinished: dict[str, Any] | None = None

    def to_saved(self) -> dict[str, Any]:
        return {
            "model": self.kind,
            "schema": _saved_schema(self.schema),
            "settings": self.settings.to_saved(),
            "rows": self.rows,
            "curve": self.curve,
            "unseen": self.unseen,
            "tables": self.tables,
            "learner": self.learner,
            "provenance": self.provenance.to_saved(),
            "export": self.export,
            "finished": self.finished,
            "unfinished": self.unfinished,
        }

    @staticmethod
    def from_saved(saved: Mapping[str, Any]) -> "ModelState":
        return ModelState(
            kind=saved["model"],
            schema=_restored_schema(saved["schema"]),
            settings=Settings.from_saved(saved["settings"]),
            rows=saved["rows"],
            curve=list(saved["curve"]),
            unseen=saved.get("unseen", {}),
            tables=saved["tables"],
            learner=saved["learner"],
            provenance=Provenance.from_saved(saved.get("provenance")),
            export=saved["export"],
            finished=saved["finished"],
            unfinished=saved["unfinished"],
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
    """An open model or export. It reads as the present format, whatever its `version`.

    Attributes:
        digest: of a folder's content. Users know it as the model's version.
    """

    state: ModelState
    source: PartSource
    version: int = FORMAT_VERSION
    digest: str | None = None

    @staticmethod
    def migrated(state: Mapping[str, Any], source: PartSource, version: int) -> "SavedModel":
        if version == 1:
            state, source = from_version_1(state, source)
        return SavedModel(ModelState.from_saved(state), source, version)

    def dense(self) -> dict[str, Array]:
        (dense,) = self.source.parts(DENSE)
        return dense

    def serving_tables(self, dtype: DTypeLike = "float32") -> dict[str, ServingTable]:
        """An export's tables are mapped as they are. Others are built, without their state."""
        if self.state.export:
            mapped = {group: self.source.parts(group, mapped=True) for group in self.state.tables}
            return {group: ServingTable(*parts) for group, parts in mapped.items()}
        return {
            group: ServingTable.build(self._weights(group, dtype), width, dtype)
            for group, width in self.state.tables.items()
        }

    def _weights(self, group: str, dtype: DTypeLike) -> Iterator[Part]:
        for part in self.source.parts(group):
            if "weight" in part:  # Other IDs are waiting.
                weight = part["weight"].astype(dtype, copy=False)
                yield {"field": part["field"], "id": part["id"], "weight": weight}


class SpooledParts:
    """Groups of parts in a temporary file. Under several ranks, these are one rank's own."""

    name = "a copy of the model"

    def __init__(self, groups: Groups) -> None:
        self._spool = Spool()
        self._tickets = {name: [*map(self._spool.put, parts)] for name, parts in groups.items()}
        self._sharded = {name for name, parts in groups.items() if isinstance(parts, RankParts)}

    def parts(
        self, group: str, shard: int | None = None, *, mapped: bool = False
    ) -> Iterator[dict[str, Array]]:
        return map(self._spool.get, self._tickets[group])

    def groups(self) -> dict[str, Iterable[Part]]:
        return {
            name: RankParts(self.parts(name)) if name in self._sharded else self.parts(name)
            for name in self._tickets
        }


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
    columns = [_saved_column(column) for column in schema.columns]
    layout = schema.layout
    return {
        "labels": schema.labels,
        "positives": schema.positives,
        "trials": schema.trials,
        "offset": schema.offset,
        "weight": schema.weight,
        "loss": schema.loss,
        "classes": schema.classes,
        "columns": columns,
        "crosses": schema.crosses,
        "dropped": schema.dropped,
        "clock": schema.clock and _saved_column(schema.clock),
        "layout": {
            "format": layout.format,
            "names": layout.names,
            "header": layout.header,
            "separator": layout.separator,
            "decimal": layout.decimal,
            "optional": layout.optional,
        },
    }


def _restored_schema(saved: Mapping[str, Any]) -> Schema:
    columns = tuple(map(_restored_column, saved["columns"]))
    layout = saved["layout"]
    return Schema(
        labels=tuple(saved["labels"]),
        positives=tuple(saved["positives"]),
        trials=saved["trials"],
        offset=saved["offset"],
        weight=saved["weight"],
        loss=saved["loss"],
        classes=saved["classes"] and tuple(saved["classes"]),
        columns=columns,
        crosses=tuple(map(tuple, saved["crosses"])),
        dropped=tuple(saved.get("dropped", ())),
        clock=_restored_column(saved["clock"]) if saved.get("clock") else None,
        layout=Layout(
            layout["format"],
            tuple(layout["names"]),
            layout["header"],
            layout.get("separator"),
            layout.get("decimal"),
            tuple(layout.get("optional", ())),
        ),
    )


def _saved_column(column: Column) -> dict[str, Any]:
    return {
        "name": column.name,
        "role": column.role,
        "separator": column.separator,
        # Times have no ranges, and the format keeps their flag in that place.
        "bits": 1 if column.has_months else column.bits,
        "date_order": column.date_order,
        "zone": column.zone,
        "is_flag": column.is_flag,
        "large_ids": column.large_ids,
        "centres": column.centres,
        "scales": column.scales,
        "with_sizes": column.with_sizes,
        "with_ids": column.with_ids,
        "rules": rule_names(column.rules),
    }


def _restored_column(saved: Mapping[str, Any]) -> Column:
    if "version" not in saved and "rules" not in saved:
        saved = column_from_version_1(saved)
    version = saved.get("version")
    return Column(
        name=saved["name"],
        role=saved["role"],
        separator=saved["separator"],
        bits=0 if saved["role"] == "time" else saved["bits"],
        has_months=saved["role"] == "time" and bool(saved["bits"]),
        date_order=saved["date_order"],
        zone=saved["zone"],
        is_flag=saved.get("is_flag", False),
        large_ids=saved["large_ids"],
        centres=tuple(saved["centres"]),
        scales=tuple(saved["scales"]),
        with_sizes=saved["with_sizes"],
        with_ids=saved.get("with_ids", False),
        rules=RULES_OF_VERSION[version] if version else named_rules(saved["rules"]),
    )

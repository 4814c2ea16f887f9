"""The migration of a model from format version 1."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.checkpoint.store import PartSource
from manyhot.data.features.zones import AS_WRITTEN
from manyhot.models.linear.version_1 import LinearMigration

_RECORD_OVER_USUAL = 4


def from_version_1(old: Mapping[str, Any], parts: PartSource) -> tuple[dict[str, Any], PartSource]:
    """The state and the parts of the same model in version 2."""
    return state_from_version_1(old), _Parts(parts.name, old, parts)


def state_from_version_1(old: Mapping[str, Any]) -> dict[str, Any]:
    learner = dict(old["learner"])
    settings = learner.pop("settings")
    learner["baseline"] = _baseline(learner.pop("targets"))
    if old["model"] == "linear":
        learner["keeps_earlier"] = False
        tables = {"table": 1}
    else:
        dim = learner["shape"]["dim"]
        tables = {group: 1 if group == "table" else dim for group in learner.pop("tables")}
    unfinished = old.get("unfinished")
    return {
        "model": old["model"],
        "schema": _schema(old["schema"]),
        "settings": settings,
        "rows": old["rows"],
        "curve": old["curve"],
        "tables": tables,
        "learner": learner,
        "export": old.get("export"),
        "finished": old.get("run"),
        "unfinished": unfinished and _unfinished(unfinished),
    }


def _schema(old: Mapping[str, Any]) -> dict[str, Any]:
    return {
        **old,
        "loss": "squared" if old["classes"] is None else "logistic",
        "labels": [old["label"]],
        "positives": [],
        "trials": None,
        "offset": None,
    }


def column_from_version_1(old: Mapping[str, Any]) -> dict[str, Any]:
    """It goes on being read as it was, so that every value keeps its ID."""
    return {
        **old,
        "role": "sizes" if old["role"] == "vector" else old["role"],
        "zone": AS_WRITTEN,
        "large_ids": False,
        "centres": [],
        "scales": [],
        "with_sizes": False,
        "version": 1,
    }


def _baseline(old: Mapping[str, Any]) -> dict[str, Any]:
    """It kept no record of the farthest label, which a few times the usual distance stands for."""
    usual_distance = math.sqrt(abs(old["sums"][1]) / (old["weight"] or 1))
    return {
        **old,
        "sums": [old["weight"], *old["sums"]],
        "record": _RECORD_OVER_USUAL * usual_distance,
        "shift": 0.0,
        "weight_unit": 0.0,
    }


def _unfinished(old: Mapping[str, Any]) -> dict[str, Any]:
    # Unless told otherwise, version 1 shuffled all that it cached, and held out at random.
    plan = {"shuffled": old["place"]["stage"] != "stream", "hold_out": None}
    return {
        "command": old["command"],
        "start": old["start"],
        "position": old["place"] | plan,
        "best": old["best"] and {"state": old["best"], "sharded": old["best_groups"]},
    }


@dataclass
class _Parts:
    """The parts of a model of version 1, converted as they are read."""

    name: str
    state: Mapping[str, Any]
    old: PartSource

    def parts(
        self, group: str, shard: int | None = None, *, mapped: bool = False
    ) -> Iterator[dict[str, Array]]:
        if group == "curve":
            return iter([self._curve()])
        if self.state["model"] == "linear":
            (dense,) = self.old.parts("dense")
            migration = LinearMigration(self.state, dense)
            if group == "common":
                return iter([migration.common.to_saved()])
            if group == "dense":
                return iter([migration.dense()])
            if group == "table" and "export" not in self.state:
                return map(migration.table_part, self.old.parts(group, shard))
        return self.old.parts(group, shard, mapped=mapped)

    def _curve(self) -> dict[str, Array]:
        metrics, window = (self.state["unfinished"][key] for key in ("metrics", "curve"))
        (arrays,) = self.old.parts("metrics")
        if "_squared" in metrics:
            sums = [metrics["_weight"], metrics["_squared"], metrics["_absolute"]]
        else:
            # The last two sums are for metrics that a training's summary does not give.
            sums = [metrics["_weight"], metrics["_loss"], 0, 0]
        return {
            "rows": np.array([metrics["rows"]]),
            "sums": np.array([sums]),
            "histogram": arrays.get("_histogram", np.zeros(0))[None],
            "window": np.array([window["rows"], window["loss"], window["weight"]]),
        }

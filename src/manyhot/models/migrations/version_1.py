"""The migration of a model from format version 1."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.checkpoint.store import PartSource
from manyhot.data.features.zones import AS_WRITTEN
from manyhot.models.linear.common import Common
from manyhot.models.linear.layout import BIAS_PRECISION, TOTAL_PRECISION
from manyhot.models.linear.update import BIAS_MEMORY
from manyhot.models.losses.loss import Units
from manyhot.models.storage import ReadGroup, ReplacedParts

_RECORD_OVER_USUAL = 4
# A row teaches one of its IDs about this share of the loss's curvature; the others take the rest.
_SHARE_OF_CURVATURE = 0.6


def from_version_1(old: Mapping[str, Any], parts: PartSource) -> tuple[dict[str, Any], PartSource]:
    """The state and the parts of the same model in version 2."""
    replaced: dict[str, ReadGroup] = {"curve": lambda _: [_curve(old["unfinished"], parts)]}
    if old["model"] == "linear":
        (dense,) = parts.parts("dense")
        linear = _LinearMigration(old, dense)
        replaced["common"] = lambda _: [linear.common.to_saved()]
        replaced["dense"] = lambda _: [linear.dense()]
        if "export" not in old:
            replaced["table"] = lambda shard: map(linear.table_part, parts.parts("table", shard))
    return state_from_version_1(old), ReplacedParts(parts, replaced)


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


def command_in_version_1(options: Any, reading: Any, files: int) -> str:
    """How it spelled `TrainOptions` and `InputOptions`, of which a checkpoint kept the digest."""
    settings = "l1 entry max_rows seed dim hashed_weights history item forget_after".split()  # noqa: SIM905
    given = {name: getattr(options, name) for name in settings}
    given = {name: value for name, value in given.items() if value is not None}
    label = "".join(options.labels) or None
    positive = "".join(options.positives) or None
    return (
        f"[Training(declared=Declared(label={label!r}, weight={options.weight!r}, "
        f"ignore={options.ignored or ()!r}, roles={options.roles or {}!r}, "
        f"multi={options.multi or {}!r}, crosses={options.named_crosses!r}, "
        f"loss={options.loss!r}, positive={positive!r}, classes=None), "
        f"settings={given!r}, start_from=None, shuffle={options.shuffle}, "
        f"model={options.model!r}, epochs={options.epochs}, valid=None, "
        f"hold_out={options.hold_out!r}, refit={options.refit}, "
        f"auto_cross={options.searches_crosses}, negative_rate={options.negative_rate}, "
        f"sampled_at={options.sampled_at or 1.0}, device='cpu', partial=False), "
        f"TextOptions(encoding={reading.encoding!r}, decimal={reading.decimal!r}, "
        f"format={reading.format!r}, header={reading.header}, dates={reading.dates!r}), "
        f"{options.start_from is None}, {files}]"
    )


def _schema(old: Mapping[str, Any]) -> dict[str, Any]:
    return {
        **old,
        "columns": [_column(column) for column in old["columns"]],
        "loss": "squared" if old["classes"] is None else "logistic",
        "labels": [old["label"]],
    }


def _column(old: Mapping[str, Any]) -> dict[str, Any]:
    """A column, which goes on being read as it was, so that every value keeps its ID."""
    return {
        **old,
        "role": "sizes" if old["role"] == "vector" else old["role"],
        "zone": AS_WRITTEN,
        "version": 1,
    }


def _baseline(old: Mapping[str, Any]) -> dict[str, Any]:
    """The labels' sums. A few times the usual distance stands in for that of the farthest label."""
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


def _curve(unfinished: Mapping[str, Any], parts: PartSource) -> dict[str, Array]:
    metrics, window = unfinished["metrics"], unfinished["curve"]
    (arrays,) = parts.parts("metrics")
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


class _LinearMigration:
    """The linear model, as Gaussian weights that predict the same.

    It had eight weights for each ID, which a blend folded into one. It kept no precision, so an
    ID's count stands in for it.
    """

    def __init__(self, state: Mapping[str, Any], dense: Mapping[str, Array]) -> None:
        schema, learner = state["schema"], state["learner"]
        self._l1 = learner["settings"]["l1"]
        self._blend, blend_bias = dense["blend"][:-1], dense["blend"][-1]
        self._scale = float(dense["scale"])
        raw_bias = dense["bias"][0].astype(np.float64) @ self._blend + blend_bias
        bias = np.array([raw_bias * self._scale + float(dense["offset"])])

        rows = learner["targets"]["rows"]
        if schema["classes"] is None:
            unit = np.array([self._scale or max(abs(bias[0]), 1)])
            units = Units(bias, unit, bias, unit)
            curvature = 1.0
        else:
            units = Units.plain(1)
            rate = (learner["targets"]["positives"] + 1) / (rows + 2)
            curvature = rate * (1 - rate)
        self._gain_per_row = curvature * _SHARE_OF_CURVATURE

        fields = len(schema["columns"]) + len(schema["crosses"])
        self.common = common = Common(1, fields, self._l1, units, fields)
        common.shift(bias - common.biases)
        total = rows * self._gain_per_row
        common.outputs[:, TOTAL_PRECISION] = total
        common.outputs[:, BIAS_PRECISION] = total / BIAS_MEMORY

    def dense(self) -> dict[str, Array]:
        return self.common.for_scoring(np.array([self._scale]))

    def table_part(self, part: dict[str, Array]) -> dict[str, Array]:
        keys = {name: part[name] for name in ("id", "field", "count", "step")}
        if "weight" not in part:
            return keys
        weight = (part["weight"] @ self._blend.astype(np.float32))[:, None]
        precision = (part["count"] * self._gain_per_row).astype(np.float32)[:, None]
        prior = self.common.priors.precisions.take(part["field"], 0)
        # A model of a constant label has the scale 0, which silences its weights.
        counted = weight if self._scale else np.zeros_like(weight)
        evidence = counted * (precision + prior) + np.sign(counted) * np.float32(self._l1)
        return keys | {"weight": weight, "evidence": evidence, "precision": precision}

"""The linear model of format version 1, as Gaussian weights that predict the same.

That model had eight weights for each ID, which a blend folded into one. It kept no precision,
so an ID's count stands in for it.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.models.linear.common import Common
from manyhot.models.linear.layout import BIAS_PRECISION, TOTAL_PRECISION
from manyhot.models.linear.update import BIAS_MEMORY
from manyhot.models.losses.loss import Units

# A row teaches one of its IDs about this share of the loss's curvature; the others take the rest.
_SHARE_OF_CURVATURE = 0.6


class LinearMigration:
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

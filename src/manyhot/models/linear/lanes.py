"""Logistic or least-squares regression, one example at a time, in LANES settings at once."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.elementary import exp
from manyhot.kernels.compiler.jit import kernel
from manyhot.kernels.compiler.simd import lane_sum, load, prefetch, store

LANES = 8
_AHEAD = 160
# The steps of a row's features add up, so rates shrink for a row with more features than this.
WIDEST = np.float32(64)
_ZERO, _ONE = np.float32(0), np.float32(1)


@functools.cache
def learn_kernel(rule: Callable[..., Any], with_l1: bool) -> Callable[..., None]:
    """Specialise on the printed FTRL rule. A row is weights, accumulators and, with L1, terms."""

    @kernel
    def learn(
        table: Array,
        bias: Array,
        rows: Array,
        values: Array,
        offsets: Array,
        labels: Array,
        weights: Array,
        bases: Array,
        settings: Array,
        l1: np.float32,
        squared: bool,
        logits: Array,
    ) -> None:
        """Write each example's logits, one per lane, and only then learn from it.

        Under logistic loss the logits are additions to the example's entry in `bases`.
        """
        rates, beta = load(settings, 0, LANES), load(settings, LANES, LANES)
        stride = table.shape[1]

        def update(memory: Array, at: int, grad: Any, lr: Any) -> None:
            weight, accumulator = load(memory, at, LANES), load(memory, at + LANES, LANES)
            if with_l1:
                linear = load(memory, at + 2 * LANES, LANES)
                weight, accumulator, linear = rule(
                    weight, grad, accumulator, linear, lr, beta, l1, _ZERO
                )
                store(memory, at + 2 * LANES, linear)
            else:
                weight, accumulator = rule(weight, grad, accumulator, lr, beta, _ZERO)
            store(memory, at, weight)
            store(memory, at + LANES, accumulator)

        for example in range(len(labels)):
            first, last = np.uint64(offsets[example]), np.uint64(offsets[example + 1])
            logit, size = load(bias, 0, LANES), _ZERO
            for i in range(first, last):
                size += abs(values[i])
                if rows[i] >= 0:
                    logit += load(table, rows[i] * stride, LANES) * values[i]
            store(logits, example * LANES, logit)
            if not squared:
                logit = _ONE / (_ONE + exp(-bases[example] - logit))
            error = (logit - labels[example]) * weights[example]
            lr = rates * (WIDEST / max(size, WIDEST))
            update(bias, 0, error, lr)
            for i in range(first, last):
                coming = rows[min(i + np.uint64(_AHEAD), np.uint64(len(rows) - 1))] * stride
                prefetch(table, coming)
                if with_l1:
                    prefetch(table, coming + 2 * LANES)
                if rows[i] >= 0:
                    update(table, rows[i] * stride, error * values[i], lr)

    return learn


@kernel
def fold_lanes(lanes: Array, coefficients: Array, out: Array) -> None:
    """Blend each row's lanes into one weight."""
    for row in range(len(lanes)):
        out[row] = lane_sum(load(lanes, row * LANES, LANES) * load(coefficients, 0, LANES))

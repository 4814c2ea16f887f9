"""A ridge regression, logistic or squared, on the lanes' logits, fitted as they stream past.

Each example adds its term of the Newton system, taken at the coefficients of the moment, and
the system is solved again every few examples. So the memory is fixed, and every blended logit
is a true prediction, made before its label was seen.
"""

import math

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import load, store
from manyhot.models.linear.lanes import LANES

TERMS = LANES + 1
# The ridge pulls toward the plain average of the lanes.
PRIOR = np.array([1 / LANES] * LANES + [0])
_RIDGE = 2.0
_INTERVAL = 64
_MAX_LOGIT = 16.0


@inline
def _solve(system: Array, work: Array, coefficients: Array) -> None:
    for i in range(TERMS):
        for j in range(TERMS + 1):
            work[i, j] = system[i, j]
        work[i, i] += _RIDGE
        work[i, TERMS] += _RIDGE * PRIOR[i]
    # The ridge keeps the matrix positive definite, so it needs no pivoting.
    for i in range(TERMS):
        for other in range(TERMS):
            if other != i:
                factor = work[other, i] / work[i, i]
                for j in range(i, TERMS + 1):
                    work[other, j] -= factor * work[i, j]
    for i in range(TERMS):
        coefficients[i] = work[i, TERMS] / work[i, i]


@kernel
def blend(
    lane_logits: Array,
    labels: Array,
    weights: Array,
    bases: Array,
    seen: int,
    squared: bool,
    system: Array,
    coefficients: Array,
    work: Array,
    logits: Array,
) -> None:
    """Write blended logits, and update `system` and `coefficients`, whose last is the intercept.

    The t-th example counts in proportion to t squared, since early lanes say little of late ones.
    """
    x = work[TERMS]
    x[LANES] = 1
    for example in range(len(labels)):
        logit = coefficients[LANES]
        for lane in range(LANES):
            x[lane] = lane_logits[example, lane]
            logit += coefficients[lane] * x[lane]
        logits[example] = logit
        if squared:
            error, curvature = labels[example] - logit, float(weights[example])
        else:
            whole = min(max(logit + bases[example], -_MAX_LOGIT), _MAX_LOGIT)
            chance = 1 / (1 + math.exp(-whole))
            error = labels[example] - chance
            # The two terms agree on average. The first alone is near zero for a confident
            # mistake, which would then throw the coefficients far.
            curvature = weights[example] * (chance * (1 - chance) + error * error) / 2
        target = curvature * logit + weights[example] * error
        lanes = load(x, 0, LANES)
        for i in range(TERMS):
            at = i * (TERMS + 1)
            store(system, at, load(system, at, LANES) + lanes * (curvature * x[i]))
            system[i, LANES] += curvature * x[i]
            system[i, TERMS] += target * x[i]

        seen += 1
        if seen % _INTERVAL == 0:
            _solve(system, work, coefficients)
            decay = (seen / (seen + _INTERVAL)) ** 2
            for i in range(TERMS):
                for j in range(TERMS + 1):
                    system[i, j] *= decay

"""The running log odds of a stream of two classes."""

import math

from manyhot.arrays import Array
from manyhot.kernels.compiler.jit import kernel


@kernel
def running_log_odds(
    labels: Array,
    weights: Array,
    rows: int,
    sums: tuple[float, float, float],
    negative_rate: float,
    relative: Array,
    log_odds: Array,
) -> tuple[float, float, float]:
    """Write each row's weight over the mean so far, and the log odds from before its label.

    `sums` are the weight of the `rows` so far, of their positives, and of their negatives before
    thinning. They are returned updated. The odds are as if a row of each class had come first.
    """
    total, positive, negative = sums
    for row in range(len(labels)):
        total += weights[row]
        unit = total / (rows + row + 1)
        relative[row] = weights[row] / unit
        log_odds[row] = math.log((positive + unit) / (negative + unit))
        positive += weights[row] * labels[row]
        negative += weights[row] * (1 - labels[row]) / negative_rate
    return total, positive, negative

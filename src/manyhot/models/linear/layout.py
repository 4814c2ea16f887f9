"""The arrays that the update works on.

A row of `beliefs` has an ID's evidence for each output, and then its precision for each. Any
further columns are left alone.
"""

from typing import NamedTuple

from manyhot.arrays import Array

# The precision that marks an ID with no row. It adds nothing and learns nothing.
ABSENT = -1.0

# The columns of `CommonArrays.outputs`: the intercept and its precision, the precision that a
# feature of every row would have, and the sums of the squared errors and of what they should be.
BIAS, BIAS_PRECISION, TOTAL_PRECISION, ERROR_SUM, ERROR_COUNT = range(5)
OUTPUT_COLUMNS = 5


class KernelRows(NamedTuple):
    """Rows as the kernel takes them. `places` index `beliefs`; `bases` add to the outputs."""

    offsets: Array
    fields: Array
    places: Array
    values: Array
    labels: Array
    weights: Array
    bases: Array


class CommonArrays(NamedTuple):
    """What a model has besides its IDs.

    Attributes:
        outputs: a row for each output.
        prior_precisions: by field and output.
        prior_gradients: by output and field. The kernel adds to them.
        thresholds: the evidence up to which a weight stays zero.
        least_common: the share of the rows from which a feature is taken to repeat the intercept.
    """

    outputs: Array
    prior_precisions: Array
    prior_gradients: Array
    thresholds: Array
    least_common: float

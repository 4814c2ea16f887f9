"""The name of a NumPy array in annotations, and a sum that repeats bit for bit."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


def weighted_sum(weights: Array, values: Array) -> Any:
    """Over the first axis. BLAS would start threads of its own, and round by their number."""
    return np.einsum("r,r...->...", weights, values)

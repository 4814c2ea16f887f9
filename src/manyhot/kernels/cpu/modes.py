"""The arithmetic of the pooling modes, for `pooling` and `embedding`.

Those two keep loops of their own. Reaching entries through a table's IDs, as `embedding` must,
would make `mh.pool` a sixth slower on means of 16 numbers, and 2.5 to 5 times on single numbers.
"""

from typing import Any

from manyhot.bags import MODES
from manyhot.kernels.compiler import simd
from manyhot.kernels.compiler.jit import inline

NUMBERS = {mode: number for number, mode in enumerate(MODES)}
SUM = NUMBERS["sum"]
MEAN = NUMBERS["mean"]
SQRTN = NUMBERS["sqrtn"]
MAX = NUMBERS["max"]
FIRST = NUMBERS["first"]
LAST = NUMBERS["last"]


@inline
def divisor_term(weight: float, mode: int) -> float:
    """What an entry adds to the total that `scale_for` takes."""
    return weight * weight if mode == SQRTN else weight


@inline
def scale_for(total: float, mode: int) -> float:
    """What a weighted sum is multiplied by: 1 / Σw or 1 / √Σw², and 0 in place of 1 / 0."""
    if total == 0:
        return 0.0
    return 1 / (simd.sqrt(total) if mode == SQRTN else total)


@inline
def beats(value: Any, largest: Any) -> Any:
    """Whether a later entry takes over the maximum. As in torch, the first NaN wins."""
    return (value > largest) | ((value != value) & (largest == largest))

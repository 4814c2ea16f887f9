"""Each optimizer's mathematics, once.

A rule is plain NumPy code that updates its arrays in place. `fusion` prints it as a kernel, and
running it as it stands is that kernel's reference.
"""

from typing import Any

import numpy as np


def ftrl(
    weight: Any,
    grad: Any,
    accumulator: Any,
    linear: Any,
    lr: Any,
    beta: Any,
    l1: Any,
    l2: Any,
    power: Any = None,
    shrinkage: Any = None,
) -> None:
    """FTRL-proximal (McMahan and others, 2013), worked from the weight.

    From zero weights this is the textbook rule. That one recomputes the weight from its linear
    term, which erases an initial weight and rescales it when the rate changes; this one does not.
    Without L1 the linear term is always zero, so `linear` and `l1` may be None. `power` is that
    of the accumulator, with None for a square root.
    """
    accumulator[:] = accumulator + grad * grad
    if shrinkage is not None:
        grad = grad + 2 * shrinkage * weight
    divisor = (np.sqrt(accumulator) if power is None else accumulator**power) + (beta + 2 * l2 * lr)
    rate = np.where(divisor > 0, lr / divisor, 0)
    stepped = weight - rate * grad
    if linear is None:
        weight[:] = stepped
        return

    slope = grad + np.where(weight != 0, -np.sign(weight) * l1, linear)
    moved = weight - rate * slope
    shrunk = np.sign(moved) * np.maximum(abs(moved) - rate * l1, 0)
    linear[:] = np.clip(slope - np.where(rate > 0, weight / rate, 0), -l1, l1)
    # The two agree while the sign holds, but `shrunk` cancels badly under tiny gradients.
    weight[:] = np.where(stepped * np.sign(weight) > 0, stepped, shrunk)

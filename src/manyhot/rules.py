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

    subgradient = grad + np.where(weight != 0, -np.sign(weight) * l1, linear)
    moved = weight - rate * subgradient
    shrunk = np.sign(moved) * np.maximum(abs(moved) - rate * l1, 0)
    linear[:] = np.clip(subgradient - np.where(rate > 0, weight / rate, 0), -l1, l1)
    # The two agree while the sign holds, but `shrunk` cancels badly under tiny gradients.
    weight[:] = np.where(stepped * np.sign(weight) > 0, stepped, shrunk)


def sgd(
    weight: Any,
    grad: Any,
    momentum_buffer: Any,
    step: Any,
    lr: Any,
    momentum: Any,
    dampening: Any,
    weight_decay: Any,
    nesterov: Any,
) -> None:
    """Gradient descent, as `torch.optim.SGD`. A term that is not used is None."""
    grad = _decayed(grad, weight, weight_decay)
    if momentum_buffer is not None:
        fresh = grad
        if dampening is not None:
            step += 1
            fresh = grad * np.where(step > 1, 1 - dampening, 1)
        momentum_buffer[:] = momentum * momentum_buffer + fresh
        grad = momentum_buffer if nesterov is None else grad + momentum * momentum_buffer
    weight -= lr * grad


def adagrad(
    weight: Any, grad: Any, sum: Any, step: Any, lr: Any, lr_decay: Any, weight_decay: Any, eps: Any
) -> None:
    """Adagrad (Duchi, Hazan and Singer, 2011), as `torch.optim.Adagrad`."""
    grad, lr = _decayed(grad, weight, weight_decay), _slowed(lr, step, lr_decay)
    sum += grad * grad
    weight -= lr * grad / (np.sqrt(sum) + eps)


def rowwise_adagrad(
    weight: Any, grad: Any, sum: Any, step: Any, lr: Any, lr_decay: Any, weight_decay: Any, eps: Any
) -> None:
    """Adagrad with one accumulator for a whole row."""
    grad, lr = _decayed(grad, weight, weight_decay), _slowed(lr, step, lr_decay)
    sum += (grad * grad).mean(axis=-1, keepdims=True)
    weight -= lr / (np.sqrt(sum) + eps) * grad


def adam(
    weight: Any,
    grad: Any,
    exp_avg: Any,
    exp_avg_sq: Any,
    max_exp_avg_sq: Any,
    step: Any,
    lr: Any,
    beta1: Any,
    beta2: Any,
    eps: Any,
    weight_decay: Any,
    decoupled_decay: Any = None,
) -> None:
    """Adam (Kingma and Ba, 2015), as `torch.optim.Adam`, with a `step` for each row."""
    if decoupled_decay is not None:
        weight *= 1 - lr * decoupled_decay
    grad = _decayed(grad, weight, weight_decay)
    step += 1
    exp_avg += (1 - beta1) * (grad - exp_avg)
    exp_avg_sq += (1 - beta2) * (grad * grad - exp_avg_sq)
    variance = exp_avg_sq
    if max_exp_avg_sq is not None:
        variance = max_exp_avg_sq[:] = np.maximum(max_exp_avg_sq, exp_avg_sq)
    divisor = np.sqrt(variance) * (1 / np.sqrt(1 - beta2**step)) + eps
    weight -= lr / (1 - beta1**step) * exp_avg / divisor


def _decayed(grad: Any, weight: Any, weight_decay: Any) -> Any:
    return grad if weight_decay is None else grad + weight_decay * weight


def _slowed(lr: Any, step: Any, lr_decay: Any) -> Any:
    """The rate of this step, which it counts."""
    if lr_decay is None:
        return lr
    step += 1
    return lr / (1 + (step - 1) * lr_decay)

"""Twins of the dense layers for training on the CPU, which share cores and repeat exactly.

The networks themselves keep to torch's operations, for any device, type and compiler.
"""

from typing import Any

import numpy as np
from torch import Tensor, from_numpy, nn
from torch.autograd import Function

from manyhot.arrays import Array
from manyhot.kernels.cpu import dense
from manyhot.kernels.devices import cpu_threads
from manyhot.models.deep.networks import FM


def use_kernels(network: nn.Module) -> None:
    """Put a twin in the place of each layer that has one. The parameters stay as they are."""
    if isinstance(network, FM):
        vars(network)["pairs"] = _Pairs.apply
    for name, layer in network.named_children():
        if isinstance(layer, nn.Linear):
            network.add_module(name, _KernelLinear(layer))
        else:
            use_kernels(layer)


class _KernelLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight = layer.weight
        self.bias = layer.bias

    def forward(self, x: Tensor) -> Any:
        return _Linear.apply(x, self.weight, self.bias)  # type: ignore[no-untyped-call]


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.inputs = _array(x)
        ctx.weight = _array(weight)
        initial = np.zeros(len(weight), np.float32) if bias is None else _array(bias)
        return from_numpy(dense.product(ctx.inputs, ctx.weight.T.copy(), initial, cpu_threads()))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        grads = _array(grad)
        zeros = np.zeros(ctx.weight.shape[1], np.float32)
        for_inputs = dense.product(grads, ctx.weight, zeros, cpu_threads())
        for_weight = dense.transposed_product(ctx.inputs, grads, cpu_threads()).T.copy()
        for_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return from_numpy(for_inputs), from_numpy(for_weight), for_bias


class _Pairs(Function):
    @staticmethod
    def forward(ctx: Any, vectors: Tensor, apart: Tensor) -> Tensor:
        ctx.vectors = _array(vectors)
        ctx.apart = _array(apart)
        ctx.sums, pairs = dense.field_pairs(ctx.vectors, ctx.apart, cpu_threads())
        return from_numpy(pairs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        out = dense.field_pairs_backward(
            ctx.vectors, ctx.apart, ctx.sums, _array(grad), cpu_threads()
        )
        return from_numpy(out), None


def _array(x: Tensor) -> Array:
    return np.ascontiguousarray(x.numpy(force=True))

"""Dense layers for scoring."""

import itertools
from collections.abc import Mapping

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.cpu.dense import product


class Layer:
    """`x @ weight.T + bias`, as `nn.Linear` has them, in float32."""

    def __init__(self, weight: Array, bias: Array | None = None) -> None:
        self._weight = np.array(weight.T, np.float32, order="C")
        self._bias = np.zeros(len(weight), np.float32)
        self._bias[:] = 0 if bias is None else bias

    def __call__(self, x: Array) -> Array:
        if x.shape[1] != len(self._weight):
            raise ValueError(f"a layer of {len(self._weight)} inputs was given {x.shape[1]}")
        return product(x, self._weight, self._bias, threads=1)


class Perceptron:
    """The layers that a state dict has under `name`, if any, with ReLU between them."""

    def __init__(self, dense: Mapping[str, Array], name: str) -> None:
        weights = numbered(dense, name + ".layers.{}.weight")
        biases = numbered(dense, name + ".layers.{}.bias")
        self._layers = [Layer(*pair) for pair in zip(weights, biases, strict=True)]

    def __call__(self, x: Array) -> Array:
        *hidden, last = self._layers
        for layer in hidden:
            x = np.maximum(layer(x), 0)
        outputs = last(x)
        return outputs if outputs.shape[1] > 1 else outputs[:, 0]


def numbered(dense: Mapping[str, Array], pattern: str) -> list[Array]:
    """The arrays whose names are `pattern` with 0, 1, 2 and so on in it."""
    names = map(pattern.format, itertools.count())
    return [dense[name] for name in itertools.takewhile(dense.__contains__, names)]

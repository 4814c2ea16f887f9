"""Dense layers for scoring.

NumPy's product would start BLAS's threads on every core, and round a row differently in batches
of different sizes. This one stays on the caller's thread, and gives each row one result.
"""

import itertools
from collections.abc import Mapping

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import load, multiply_add, store

_LANES = 16
# A tile of outputs is two vectors wide and four rows high, which the registers can hold.
_TILE_WIDTH = 2 * _LANES
_TILE_ROWS = 4


class Layer:
    """`x @ weight.T + bias`, as `nn.Linear` has them, in float32."""

    def __init__(self, weight: Array, bias: Array | None = None) -> None:
        self._width, inputs = weight.shape
        padded = -(-self._width // _TILE_WIDTH) * _TILE_WIDTH
        self._weight = np.zeros((inputs, padded), np.float32)
        self._weight[:, : self._width] = weight.T
        self._bias = np.zeros(padded, np.float32)
        self._bias[: self._width] = 0 if bias is None else bias

    def __call__(self, x: Array) -> Array:
        if x.shape[1] != len(self._weight):
            raise ValueError(f"a layer of {len(self._weight)} inputs was given {x.shape[1]}")
        out = np.empty((len(x), len(self._bias)), np.float32)
        _multiply(np.ascontiguousarray(x, np.float32), self._weight, self._bias, out)
        return out[:, : self._width]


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


@inline
def _load_pair(array: Array, at: int) -> tuple[Array, Array]:
    return load(array, at, _LANES), load(array, at + _LANES, _LANES)


@inline
def _store_pair(array: Array, at: int, pair: tuple[Array, Array]) -> None:
    store(array, at, pair[0])
    store(array, at + _LANES, pair[1])


@inline
def _add_product(
    sums: tuple[Array, Array], weights: tuple[Array, Array], factor: float
) -> tuple[Array, Array]:
    return multiply_add(weights[0], factor, sums[0]), multiply_add(weights[1], factor, sums[1])


@kernel
def _multiply(x: Array, weight: Array, bias: Array, out: Array) -> None:
    width, last = out.shape[1], len(x) - 1
    for top in range(0, len(x), _TILE_ROWS):
        # A tile that passes the end repeats the last row.
        rows = top, min(top + 1, last), min(top + 2, last), min(top + 3, last)
        for column in range(0, width, _TILE_WIDTH):
            first = second = third = fourth = _load_pair(bias, column)
            for i in range(x.shape[1]):
                weights = _load_pair(weight, i * width + column)
                first = _add_product(first, weights, x[rows[0], i])
                second = _add_product(second, weights, x[rows[1], i])
                third = _add_product(third, weights, x[rows[2], i])
                fourth = _add_product(fourth, weights, x[rows[3], i])
            _store_pair(out, rows[0] * width + column, first)
            _store_pair(out, rows[1] * width + column, second)
            _store_pair(out, rows[2] * width + column, third)
            _store_pair(out, rows[3] * width + column, fourth)

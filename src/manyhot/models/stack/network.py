"""The network: one hidden layer between a row's inputs and the corrections to its outputs."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.jit import kernel
from manyhot.kernels.compiler.simd import lane_sum, load, multiply_add, splat, store, where
from manyhot.kernels.cpu.dense import product, transposed_product

HIDDEN = 64
# A standardised input counts as no further out than this.
_FARTHEST = np.float32(10)
_ZERO = np.float32(0)


class Layers(NamedTuple):
    """Views of one flat array. `first` has a row for each input, and `last` for each output."""

    hidden_biases: Array
    last: Array
    output_biases: Array
    first: Array

    @staticmethod
    def size(inputs: int, outputs: int) -> int:
        return (1 + outputs + inputs) * HIDDEN + outputs

    @staticmethod
    def of(flat: Array, outputs: int) -> "Layers":
        """The inputs' rows come last, so that more of them can be appended."""
        ends = np.cumsum([HIDDEN, outputs * HIDDEN, outputs])
        hidden_biases, last, output_biases, first = np.split(flat, ends)
        return Layers(
            hidden_biases, last.reshape(-1, HIDDEN), output_biases, first.reshape(-1, HIDDEN)
        )

    def forward(self, inputs: Array) -> tuple[Array, Array]:
        """The hidden units and the corrections."""
        hidden = product(inputs, self.first, self.hidden_biases, threads=1)
        corrections = np.empty((len(inputs), len(self.last)))
        _finish_forward(hidden, self.last, self.output_biases, corrections)
        return hidden, corrections

    def backward(self, inputs: Array, hidden: Array, slopes: Array, gradients: "Layers") -> None:
        """Write the gradients, given the loss's slopes in the corrections. It uses up `hidden`."""
        _begin_backward(hidden, self.last, slopes, *gradients[:-1])
        gradients.first[:] = transposed_product(inputs, hidden, threads=1)


@dataclass(frozen=True)
class Standards:
    """What is taken from each input, and what it is then multiplied by."""

    centres: Array
    factors: Array

    def apply(self, inputs: Array) -> None:
        _standardise(inputs, self.centres, self.factors)


@kernel
def _standardise(inputs: Array, centres: Array, factors: Array) -> None:
    for row in range(len(inputs)):
        for column in range(inputs.shape[1]):
            standard = (inputs[row, column] - centres[column]) * factors[column]
            standard = where(standard < _FARTHEST, standard, _FARTHEST)
            inputs[row, column] = where(standard > -_FARTHEST, standard, -_FARTHEST)


@kernel
def _finish_forward(hidden: Array, last: Array, biases: Array, corrections: Array) -> None:
    for row in range(len(hidden)):
        units = load(hidden, row * HIDDEN, HIDDEN)
        units = where(units > _ZERO, units, _ZERO)
        store(hidden, row * HIDDEN, units)
        for k in range(len(last)):
            corrections[row, k] = biases[k] + lane_sum(units * load(last, k * HIDDEN, HIDDEN))


@kernel
def _begin_backward(
    hidden: Array,
    last: Array,
    slopes: Array,
    of_hidden_biases: Array,
    of_last: Array,
    of_output_biases: Array,
) -> None:
    """Write the three gradients, and put the slope in each hidden unit in its place."""
    zeros = totals = splat(_ZERO, HIDDEN)
    for k in range(len(last)):
        store(of_last, k * HIDDEN, zeros)
        of_output_biases[k] = 0
    for row in range(len(hidden)):
        units, back = load(hidden, row * HIDDEN, HIDDEN), zeros
        for k in range(len(last)):
            slope, at = np.float32(slopes[row, k]), k * HIDDEN
            store(of_last, at, multiply_add(units, slope, load(of_last, at, HIDDEN)))
            of_output_biases[k] += slope
            back = multiply_add(load(last, at, HIDDEN), slope, back)
        back = where(units > _ZERO, back, _ZERO)
        store(hidden, row * HIDDEN, back)
        totals += back
    store(of_hidden_biases, 0, totals)

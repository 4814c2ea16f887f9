"""The network: one hidden layer between a row's inputs and the corrections to its outputs."""

from typing import Any, NamedTuple

import numpy as np

from manyhot.arrays import Array
from manyhot.data.buffers import recycled
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import lane_sum, load, multiply_add, splat, store, where
from manyhot.kernels.cpu.dense import write_product, write_transposed_product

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
        last_end = (1 + outputs) * HIDDEN
        last = flat[HIDDEN:last_end].reshape(-1, HIDDEN)
        first = flat[last_end + outputs :].reshape(-1, HIDDEN)
        return Layers(flat[:HIDDEN], last, flat[last_end : last_end + outputs], first)


class Standards(NamedTuple):
    """What is taken from each input, and what it is then multiplied by."""

    centres: Array
    factors: Array


def corrections_for(inputs: Array, standards: Standards, layers: Layers) -> Array:
    """The network's outputs. It standardises the inputs in place."""
    hidden = recycled((len(inputs), HIDDEN), np.float32)
    corrections = np.empty((len(inputs), len(layers.output_biases)))
    forward(inputs, standards, layers, hidden, corrections)
    return corrections


@kernel
def forward(
    inputs: Array, standards: Standards, layers: Layers, hidden: Array, corrections: Array
) -> None:
    """Standardise the inputs in place, and write the hidden units and the corrections."""
    _standardise(inputs, standards.centres, standards.factors)
    write_product(inputs, layers.first, layers.hidden_biases, hidden)
    _finish_forward(hidden, layers.last, layers.output_biases, corrections)


@kernel
def backward(
    inputs: Array, hidden: Array, incoming: Array, layers: Layers, gradients: Layers
) -> None:
    """Write the gradients, given the loss's gradients in the corrections. It uses up `hidden`."""
    sums = _back_to_hidden(hidden, layers.last, incoming, gradients.last, gradients.output_biases)
    store(gradients.hidden_biases, 0, sums)
    write_transposed_product(inputs, hidden, gradients.first)


@inline
def _standardise(inputs: Array, centres: Array, factors: Array) -> None:
    for row in range(len(inputs)):
        for column in range(inputs.shape[1]):
            standard = (inputs[row, column] - centres[column]) * factors[column]
            standard = where(standard < _FARTHEST, standard, _FARTHEST)
            inputs[row, column] = where(standard > -_FARTHEST, standard, -_FARTHEST)


@inline
def _finish_forward(hidden: Array, last: Array, biases: Array, corrections: Array) -> None:
    for row in range(len(hidden)):
        units = load(hidden, row * HIDDEN, HIDDEN)
        units = where(units > _ZERO, units, _ZERO)
        store(hidden, row * HIDDEN, units)
        for k in range(len(last)):
            corrections[row, k] = biases[k] + lane_sum(units * load(last, k * HIDDEN, HIDDEN))


@inline
def _back_to_hidden(
    hidden: Array, last: Array, incoming: Array, of_last: Array, of_output_biases: Array
) -> Any:
    """Write two gradients, and replace each hidden unit by its gradient. Returns their sums."""
    zeros = totals = splat(_ZERO, HIDDEN)
    for k in range(len(last)):
        store(of_last, k * HIDDEN, zeros)
        of_output_biases[k] = 0
    for row in range(len(hidden)):
        units, back = load(hidden, row * HIDDEN, HIDDEN), zeros
        for k in range(len(last)):
            gradient, at = np.float32(incoming[row, k]), k * HIDDEN
            store(of_last, at, multiply_add(units, gradient, load(of_last, at, HIDDEN)))
            of_output_biases[k] += gradient
            back = multiply_add(load(last, at, HIDDEN), gradient, back)
        back = where(units > _ZERO, back, _ZERO)
        store(hidden, row * HIDDEN, back)
        totals += back
    return totals

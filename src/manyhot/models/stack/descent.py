"""Train the network by AdamW, and keep the running mean of its parameters, which is what scores."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.jit import kernel
from manyhot.kernels.compiler.simd import sqrt, where
from manyhot.models.losses.loss import Loss
from manyhot.models.stack.network import (
    HIDDEN,
    Layers,
    Standards,
    backward,
    corrections_for,
    forward,
)
from manyhot.models.stack.slots import Slots
from manyhot.ranks import Ranks

_RATE = 0.002
_WEIGHT_DECAY = 0.1
_MOMENTUM = np.float32(0.9)
_SQUARES_KEPT = np.float32(0.999)
# It keeps Adam's divisor from zero, and its moments from slow, subnormal numbers.
_TINY = np.float32(1e-16)
# After this many steps, the rate and the decay fall with the root of the steps, down to a share.
_STEPS_AT_FULL_RATE = 2000
_LEAST_SHARE_OF_RATE = 0.2
# The mean parameters weigh a step by its number to this power, until they span so many steps.
_RECENCY = 2
_MOST_STEPS_AVERAGED = 2000
# No row pulls harder than this, and no input counts as larger, so all stays finite in float32.
_STEEPEST = 1e4
_LARGEST_INPUT = np.float32(1e6)
# Each use of the seed has a number, so that its random numbers are its own.
_FIRST_WEIGHTS = 5
# The rows of `Descent.state`, and those of `Descent.moments`.
_PARAMETERS, _MEAN, _GRADIENT_MEAN, _GRADIENT_SQUARE = range(4)
_ROWS, _SUMS, _SQUARES = range(3)


class NetworkRows(NamedTuple):
    """Rows for the network. `linear`, `bases` and the corrections add up to their outputs."""

    inputs: Array
    linear: Array
    bases: Array
    labels: Array
    weights: Array

    def part(self, rows: slice) -> "NetworkRows":
        return NetworkRows(*(array[rows] for array in self))

    def gradients(self, loss: Loss, corrections: Array | float) -> Array:
        """Those of the rows' weighted losses."""
        outputs = self.linear + self.bases[:, None] + corrections
        gradients, _ = loss.derivatives(outputs, self.labels)
        gradients *= self.weights[:, None]
        return gradients


@dataclass
class Descent:
    """A network in training.

    Attributes:
        state: the parameters, their mean, and Adam's two moments.
        moments: for each input, the number of rows, and the sums of it and of its square.
    """

    slots: Slots
    state: Array
    moments: Array
    steps: int = 0

    @staticmethod
    def new(slots: Slots, seed: int) -> "Descent":
        """The last layer starts at zero, so that the first outputs are the linear model's."""
        state = np.zeros((4, Layers.size(slots.inputs, slots.outputs)), np.float32)
        first = Layers.of(state[_PARAMETERS], slots.outputs).first
        random = np.random.default_rng([seed, _FIRST_WEIGHTS])
        first[:] = random.normal(scale=slots.inputs**-0.5, size=first.shape)
        state[_MEAN] = state[_PARAMETERS]
        return Descent(slots, state, np.zeros((3, slots.inputs)))

    @property
    def mean_parameters(self) -> Array:
        parameters: Array = self.state[_MEAN]
        return parameters

    def standards(self) -> Standards:
        centres, squares = self.moments[_SUMS:] / np.maximum(self.moments[_ROWS], 1)
        spreads = np.sqrt(np.maximum(squares - centres * centres, 0)) + self.slots.least_spreads
        return Standards(centres.astype(np.float32), (1 / spreads).astype(np.float32))

    def learn(
        self, block: NetworkRows, ends: Array, step_rows: int, loss: Loss, ranks: Ranks
    ) -> Array:
        """Take a step on the rows up to each of the `ends`, of `step_rows` over all ranks.

        Returns each row's corrections from before its step. The inputs are left standardised.
        """
        added = np.zeros_like(self.moments)
        _add_moments(block.inputs, added)
        self.moments += ranks.all_reduce(added)
        standards = self.standards()
        layers = Layers.of(self.state[_PARAMETERS], self.slots.outputs)
        gradient = np.empty_like(self.state[_PARAMETERS])
        gradients = Layers.of(gradient, self.slots.outputs)
        corrections = np.empty_like(block.linear)
        hidden = np.empty((step_rows, HIDDEN), np.float32)
        by_row = np.empty((step_rows, self.slots.outputs))
        room = hidden, by_row, np.empty((2, self.slots.outputs))
        write_gradients = _gradient_kernel(loss.row_derivatives)
        for start, end in itertools.pairwise([0, *ends.tolist()]):
            write_gradients(start, end, block, standards, layers, room, corrections, gradients)
            self._step(ranks.all_reduce(gradient))
        return corrections

    def mean_corrections(self, standardised: Array) -> Array:
        """Those of the parameters that score, for inputs as `learn` leaves them."""
        plain = Standards(*(np.full(self.slots.inputs, x, np.float32) for x in (0, 1)))
        layers = Layers.of(self.mean_parameters, self.slots.outputs)
        return corrections_for(np.ascontiguousarray(standardised), plain, layers)

    def corrector(self) -> Callable[[Array], Array]:
        """A function from inputs to their present corrections, which later steps leave as it is."""
        layers = Layers.of(self.state[_PARAMETERS].copy(), self.slots.outputs)
        return functools.partial(corrections_for, standards=self.standards(), layers=layers)

    def shift_linear(self, change: Array) -> None:
        """Follow a change of all the linear outputs, so that no correction undoes it."""
        rows, sums, squares = self.moments[:, : self.slots.outputs]
        squares += change * (2 * sums + rows * change)
        sums += rows * change

    def with_slots(self, slots: Slots) -> "Descent":
        """For more inputs, which change no output until they have been learned."""
        more = Layers.size(slots.inputs, slots.outputs) - self.state.shape[1]
        state = np.pad(self.state, ((0, 0), (0, more)))
        # Adam's first steps on them are then of the usual size.
        state[_GRADIENT_SQUARE, self.state.shape[1] :] = self.state[_GRADIENT_SQUARE].mean()
        moments = np.pad(self.moments, ((0, 0), (0, slots.inputs - self.slots.inputs)))
        return Descent(slots, state, moments, self.steps)

    def to_saved(self) -> dict[str, Array]:
        return {"state": self.state, "moments": self.moments, "steps": np.array(self.steps)}

    @staticmethod
    def from_saved(slots: Slots, saved: Mapping[str, Array]) -> "Descent":
        state, moments = np.array(saved["state"]), np.array(saved["moments"])
        return Descent(slots, state, moments, int(saved["steps"]))

    def _step(self, gradient: Array) -> None:
        self.steps = steps = self.steps + 1
        share = min(max(math.sqrt(_STEPS_AT_FULL_RATE / steps), _LEAST_SHARE_OF_RATE), 1)
        rate = _RATE * share
        unbiased = math.sqrt(1 - float(_SQUARES_KEPT) ** steps) / (1 - float(_MOMENTUM) ** steps)
        kept = 1 - rate * _WEIGHT_DECAY * share
        pull = max((_RECENCY + 1) / (steps + _RECENCY), 1 / _MOST_STEPS_AVERAGED)
        _update(self.state, gradient, rate * unbiased, kept, pull)


@functools.cache
def _gradient_kernel(derivatives: Callable[..., None]) -> Callable[..., None]:
    @kernel
    def write_gradients(
        start: int,
        end: int,
        block: NetworkRows,
        standards: Standards,
        layers: Layers,
        room: tuple[Array, Array, Array],
        corrections: Array,
        gradients: Layers,
    ) -> None:
        """Those of some rows' share of the mean loss over as many rows as there is room for."""
        hidden, by_row = room[0][: end - start], room[1]
        outputs, curvatures = room[2][0], room[2][1]
        inputs = block.inputs[start:end]
        forward(inputs, standards, layers, hidden, corrections[start:end])
        for row in range(start, end):
            own = by_row[row - start]
            for k in range(len(outputs)):
                outputs[k] = block.linear[row, k] + block.bases[row] + corrections[row, k]
            derivatives(outputs, block.labels[row], own, curvatures)
            for k in range(len(outputs)):
                own[k] = min(max(own[k] * block.weights[row], -_STEEPEST), _STEEPEST) / len(by_row)
        backward(inputs, hidden, by_row, layers, gradients)

    return write_gradients


@kernel
def _add_moments(inputs: Array, moments: Array) -> None:
    sums, squares = moments[_SUMS], moments[_SQUARES]
    for row in range(len(inputs)):
        for column in range(inputs.shape[1]):
            number = inputs[row, column]
            number = where(number < _LARGEST_INPUT, number, _LARGEST_INPUT)
            number = where(number > -_LARGEST_INPUT, number, -_LARGEST_INPUT)
            sums[column] += number
            squares[column] += number * number
    for column in range(inputs.shape[1]):
        moments[_ROWS, column] += len(inputs)


@kernel
def _update(state: Array, gradient: Array, rate: float, kept: float, pull: float) -> None:
    """`kept` is what decay leaves of a parameter, and `pull` how far its mean moves to it."""
    parameters, means = state[_PARAMETERS], state[_MEAN]
    trends, squares = state[_GRADIENT_MEAN], state[_GRADIENT_SQUARE]
    for i in range(len(gradient)):
        latest = gradient[i] + _TINY
        trends[i] = latest + _MOMENTUM * (trends[i] - latest)
        square = latest * latest + _TINY
        squares[i] = square + _SQUARES_KEPT * (squares[i] - square)
        move = np.float32(rate) * trends[i] / sqrt(squares[i])
        parameters[i] = np.float32(kept) * parameters[i] - move
        means[i] += np.float32(pull) * (parameters[i] - means[i])

"""The network that corrects the candidates' priors, and its training."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from manyhot.arrays import Array
from manyhot.kernels.compiler.elementary import exp
from manyhot.kernels.compiler.jit import inline, kernel
from manyhot.kernels.compiler.simd import sqrt
from manyhot.models.stack.network import HIDDEN, Layers, Standards, backward, forward
from manyhot.recommending.candidates import CANDIDATES, Candidates
from manyhot.recommending.names import starts_of

_PASSES, _USERS_PER_STEP = 8, 32
_RATE = 0.01
_MOMENTUM, _SQUARES_KEPT = 0.9, 0.99
_TINY = np.float32(1e-12)
# A miss is learned with a chance that rises with its prior. These give about 50 of the 200.
_MISSES_BY_PRIOR, _LEAST_CHANCE = 30, 0.1
_ROWS_FOR_STANDARDS = 20_000
_LEAST_SPREAD = 0.05
# So many rows' hidden units stay in the cache.
_ROWS_AT_ONCE = 1024


class Ranker(NamedTuple):
    """The network's parameters, and the centre and factor that standardise each input."""

    parameters: Array
    centres: Array
    factors: Array

    def scores(self, found: Candidates) -> Array:
        """Each candidate's prior with its correction. It overwrites the inputs."""
        inputs = found.inputs.reshape(-1, len(self.centres))
        hidden = np.empty((min(len(inputs), _ROWS_AT_ONCE), HIDDEN), np.float32)
        corrections = np.empty((len(inputs), 1), np.float32)
        standards = Standards(self.centres, self.factors)
        _correct(inputs, standards, Layers.of(self.parameters, 1), hidden, corrections)
        scores: Array = found.priors + corrections.reshape(found.priors.shape)
        return scores


class Examples(NamedTuple):
    """Some of the candidates of each user, of whom each has a hit among them."""

    lengths: Array
    inputs: Array
    offsets: Array  # the prior, raised to stand for the misses that were left out
    targets: Array

    @staticmethod
    def sample(found: Candidates, targets: Array, random: np.random.Generator) -> "Examples":
        odds = np.exp(found.priors)
        shares = odds / (odds.sum(1, keepdims=True) + _TINY)
        chances = np.minimum(shares * _MISSES_BY_PRIOR + _LEAST_CHANCE, 1)
        chances[targets > 0] = 1
        is_kept = random.random(chances.shape, np.float32) < chances
        is_kept &= (odds > 0) & targets.any(1, keepdims=True)
        kept, lengths = np.flatnonzero(is_kept), is_kept.sum(1)
        inputs = found.inputs.reshape(-1, found.inputs.shape[2]).take(kept, 0)
        offsets = found.priors.take(kept) - np.log(chances.take(kept))
        return Examples(lengths[lengths > 0], inputs, offsets, targets.take(kept))


def fit_ranker(pieces: Sequence[Examples], seed: int) -> Ranker:
    """Train the network from no corrections, so a log with few examples keeps to the priors."""
    lengths, inputs, offsets, targets = map(np.concatenate, zip(*pieces, strict=True))
    width = inputs.shape[1]
    random = np.random.default_rng(seed)
    parameters = np.zeros(Layers.size(width, 1), np.float32)
    if not len(lengths):
        return Ranker(parameters, *np.zeros((2, width), np.float32))
    layers = Layers.of(parameters, 1)
    layers.first[:] = random.normal(scale=width**-0.5, size=layers.first.shape)
    sample = inputs[:: len(inputs) // _ROWS_FOR_STANDARDS + 1]
    spreads = sample.std(0)
    # An input that has never varied has learned nothing, and must not count when it does vary.
    standards = Standards(sample.mean(0), (np.ptp(sample, 0) > 0) / (spreads + _LEAST_SPREAD))
    order = np.concatenate([random.permutation(len(lengths)) for _ in range(_PASSES)])
    steps = len(order) // _USERS_PER_STEP
    batches = order[: steps * _USERS_PER_STEP].reshape(steps, _USERS_PER_STEP)
    state = np.zeros((4, len(parameters)), np.float32)
    room = _Room(
        inputs=np.empty((CANDIDATES, width), np.float32),
        hidden=np.empty((CANDIDATES, HIDDEN), np.float32),
        gradients=np.empty((CANDIDATES, 1), np.float32),
        layer_gradients=Layers.of(state[_OF_USER], 1),
        state=state,
    )
    examples = Examples(lengths, inputs, offsets, targets)
    _descend(examples, starts_of(lengths), batches, standards, parameters, layers, room)
    return Ranker(parameters, *standards)


# The rows of `_Room.state`: two gradients, and Adam's moments.
_OF_USER, _OF_STEP, _MEAN, _SQUARE = range(4)


class _Room(NamedTuple):
    inputs: Array
    hidden: Array
    gradients: Array
    layer_gradients: Layers
    state: Array


@kernel
def _correct(
    inputs: Array, standards: Standards, layers: Layers, hidden: Array, corrections: Array
) -> None:
    for first in range(0, len(inputs), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        forward(inputs[rows], standards, layers, hidden[: len(inputs[rows])], corrections[rows])


@kernel
def _descend(
    examples: Examples,
    starts: Array,
    batches: Array,
    standards: Standards,
    parameters: Array,
    layers: Layers,
    room: _Room,
) -> None:
    """Adam on the softmax loss over each user's candidates, at a rate that falls to zero."""
    state = room.state
    for step in range(len(batches)):
        for user in batches[step]:
            rows, length = slice(starts[user], starts[user + 1]), examples.lengths[user]
            inputs, hidden = room.inputs[:length], room.hidden[:length]
            gradients = room.gradients[:length]
            for row in range(length):
                for column in range(inputs.shape[1]):
                    inputs[row, column] = examples.inputs[rows][row, column]
            forward(inputs, standards, layers, hidden, gradients)
            _to_gradients(gradients, examples.offsets[rows], examples.targets[rows])
            backward(inputs, hidden, gradients, layers, room.layer_gradients)
            for i in range(len(parameters)):
                state[_OF_STEP, i] += state[_OF_USER, i]
        unbiased = sqrt(1 - _SQUARES_KEPT ** (step + 1)) / (1 - _MOMENTUM ** (step + 1))
        rate = _RATE * (1 - step / len(batches)) * unbiased
        for i in range(len(parameters)):
            gradient = state[_OF_STEP, i] + _TINY
            state[_MEAN, i] += (1 - _MOMENTUM) * (gradient - state[_MEAN, i])
            state[_SQUARE, i] += (1 - _SQUARES_KEPT) * (
                gradient * gradient + _TINY - state[_SQUARE, i]
            )
            parameters[i] -= rate * state[_MEAN, i] / sqrt(state[_SQUARE, i])
            state[_OF_STEP, i] = 0


@inline
def _to_gradients(corrections: Array, offsets: Array, targets: Array) -> None:
    """Replace each correction by the loss's gradient in it."""
    highest, total, weight = np.float32(-np.inf), np.float32(0), np.float32(0)
    for row in range(len(offsets)):
        corrections[row, 0] += offsets[row]
        highest = max(highest, corrections[row, 0])
    for row in range(len(offsets)):
        corrections[row, 0] = exp(corrections[row, 0] - highest)
        total += corrections[row, 0]
        weight += targets[row]
    for row in range(len(offsets)):
        corrections[row, 0] = corrections[row, 0] * weight / total - targets[row]

"""The network's kernels, against plain NumPy."""

import numpy as np
import pytest

from manyhot.models.stack.network import HIDDEN, Layers, Standards, backward, forward
from manyhot.models.stack.slots import Slots
from manyhot.models.stand_ins import StandIns


def plain_corrections(flat, inputs, outputs):
    layers = Layers.of(flat, outputs)
    hidden = np.maximum(inputs @ layers.first + layers.hidden_biases, 0)
    return hidden @ layers.last.T + layers.output_biases


@pytest.mark.parametrize(("rows", "width", "outputs"), [(1, 4, 1), (7, 13, 3)])
def test_the_gradients_are_those_of_a_plain_network(rows, width, outputs):
    random = np.random.default_rng(0)
    flat = random.normal(size=Layers.size(width, outputs)).astype(np.float32)
    inputs = random.normal(size=(rows, width)).astype(np.float32)
    slopes = random.normal(size=(rows, outputs))
    layers, gradient = Layers.of(flat, outputs), np.full_like(flat, np.nan)
    standards = Standards(np.full(width, 1, np.float32), np.full(width, 0.5, np.float32))
    given = 2 * inputs + 1
    hidden, corrections = np.empty((rows, HIDDEN), np.float32), np.empty((rows, outputs))

    forward(given, standards, layers, hidden, corrections)
    backward(given, hidden, slopes, layers, Layers.of(gradient, outputs))

    np.testing.assert_allclose(corrections, plain_corrections(flat, inputs, outputs), atol=1e-4)
    step = 1e-6
    moved = (plain_corrections(flat + move, inputs, outputs) for move in step * np.eye(len(flat)))
    before = plain_corrections(flat.astype(float), inputs, outputs)
    expected = [((after - before) * slopes).sum() / step for after in moved]
    np.testing.assert_allclose(gradient, expected, atol=1e-3)


def test_a_field_fills_its_slots_in_turn_and_adds_the_rest_to_the_last():
    slots = Slots(1, 0, np.empty((0, 2), np.int32)).with_more(np.array([2, 1]))
    notes = np.array([[1, 2, 3], [10, 20, 30]], np.float32)
    fields = np.array([0, 0, 0, 1, 0, 0], np.int32)
    places = np.array([0, 1, 1, 0, -1, 0], np.int32)
    values = np.array([1, 1, 2, 5, 1, 1], np.float32)
    features = fields, places, values
    linear, inputs = slots.fill(
        np.array([0, 4, 6]), features, notes, StandIns.none(3).vectors, np.array([0.5])
    )
    assert linear.tolist() == [[36.5], [1.5]]
    assert inputs.tolist() == [
        [36.5, 1, 2, 3, 30, 60, 90, 5, 10, 15],
        [1.5, 0, 0, 0, 1, 2, 3, 0, 0, 0],
    ]


@pytest.mark.parametrize("outputs", [1, 10, 1000])
def test_any_number_of_fields_share_a_bounded_number_of_slots(outputs):
    slots = Slots(outputs, 0, np.empty((0, 2), np.int32)).with_more(np.full(10_000, 3))
    assert slots.inputs <= 1024 + 3 * outputs
    firsts, lasts = slots.spans.T
    assert ((firsts >= 0) & (firsts <= lasts) & (lasts < slots.count)).all()

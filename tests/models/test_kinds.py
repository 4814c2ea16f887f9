"""What every kind of model does under every loss."""

import pickle

import numpy as np
import pytest
from logs import as_json, fitted, predictions, printed, refusal, write
from training.support import history_rows

from manyhot.data.batch import Batch
from manyhot.data.log import Log
from manyhot.models.kinds import KINDS
from manyhot.models.losses import LOSSES


@pytest.fixture
def log(tmp_path):
    return write(tmp_path / "log.csv", history_rows(300))


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("kind", KINDS)
def test_saved_exported_and_pickled_models_predict_as_the_learner_did(tmp_path, log, kind, loss):
    model, _ = fitted(log, label="click", model=kind, loss=loss, multi={"seen": "|"}, epochs=1)
    batch = Batch.join([batch for _, batch in Log([log]).read(model.schema)])
    expected = model.loss.link(model.learner.outputs(batch))
    assert expected.std() > 0
    model.save(tmp_path / "model")
    printed("export", tmp_path / "model", "--out", tmp_path / "export")
    unpickled = pickle.loads(pickle.dumps(model))
    for found in (
        predictions(tmp_path / "model", log),
        predictions(tmp_path / "export", log),
        model.loss.link(unpickled.scorer.outputs(batch)),
    ):
        np.testing.assert_allclose(found, expected, atol=2e-5)
    going_on = "--from", tmp_path / "model", "--epochs", 2, "--out", tmp_path / "next"
    assert as_json("train", log, *going_on)["model"] == kind


def test_a_kind_from_a_later_release_is_refused(tmp_path, log):
    model, _ = fitted(log, label="click")
    model.kind = "forest"
    model.save(tmp_path / "model")
    assert "no model of the kind 'forest'" in refusal("predict", tmp_path / "model", log)


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_loss_has_the_derivatives_that_it_states(loss):
    outputs, labels, step = np.linspace(-2, 2, 8), np.arange(8.0) % 2, 1e-4
    direction = 1
    if loss.has_coupled_outputs:
        outputs, direction = np.column_stack([outputs, outputs**2, -outputs]), np.array([1, 0, 0])
    moves = step, 0, -step
    above, here, below = (loss.value(outputs + move * direction, labels) for move in moves)
    gradient, curvature = (x.reshape(8, -1)[:, 0] for x in loss.derivatives(outputs, labels))
    # Some losses state those of their half.
    factor = (above - below) / (2 * step) / gradient
    np.testing.assert_allclose(factor, round(factor[0]), rtol=1e-4)
    np.testing.assert_allclose((above - 2 * here + below) / step**2, factor * curvature, rtol=1e-3)

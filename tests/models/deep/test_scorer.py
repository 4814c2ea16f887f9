"""The NumPy scorer against the modules that it repeats."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from logs import fitted, predictions, read, write
from training.support import history_rows, train

from manyhot.data.batch import Batch
from manyhot.data.log import Log
from manyhot.models.deep.scorer import Layer
from manyhot.models.kinds import KINDS, Deep
from manyhot.models.losses.logistic import probabilities
from manyhot.models.model import Model
from manyhot.models.saved import open_model

DEEP_KINDS = [name for name, kind in KINDS.items() if isinstance(kind, Deep)]


@pytest.mark.parametrize("hashed", [[], ["--hashed-weights", 500]], ids=["tables", "hashed"])
@pytest.mark.parametrize("kind", DEEP_KINDS)
def test_predict_gives_what_the_module_gives(tmp_path, kind, hashed):
    options = "--model", kind, "--multi", "seen:|", "--cross", "site:item", "--epochs", 2
    train(tmp_path, history_rows(600), *options, *hashed)
    # Some of these items are unknown.
    test = write(tmp_path / "test.csv", history_rows(200, seed=1, items=16))
    with open_model(tmp_path / "model") as saved:
        model = Model.restore(saved)
    batch = Batch.join([batch for _, batch in Log([test]).read(model.schema)])
    expected = model.learner.outputs(batch)
    assert expected.std() > 0.01
    np.testing.assert_allclose(model.scorer.outputs(batch), expected, atol=2e-5)
    found = predictions(tmp_path / "model", test)
    np.testing.assert_allclose(found, probabilities(expected), atol=2e-5)


@pytest.mark.parametrize("kind", DEEP_KINDS)
def test_fields_may_be_empty_and_have_values(tmp_path, kind):
    random = np.random.default_rng(0)

    def tokens():
        ids = random.integers(9, size=random.integers(4))
        return " ".join(f"{id_}:{random.choice([-1e30, 0.5, 1, 900])}" for id_ in ids)

    lines = (f"{random.choice([-1, 1])} |h {tokens()} |i {tokens()}\n" for _ in range(400))
    log = write(tmp_path / "log.vw", "".join(lines))
    attended = {"history": "h", "item": "i"} if kind == "din" else {}
    model, _ = fitted(log, model=kind, epochs=1, **attended)
    _, batch = read(log)
    scorer, expected = model.scorer, model.learner.outputs(batch)
    assert np.isfinite(expected).all()
    with ThreadPoolExecutor(4) as pool:
        singly = pool.map(lambda row: scorer.outputs(batch.slice(row, row + 1)), range(len(batch)))
    np.testing.assert_allclose(np.concatenate([*singly]), expected, atol=1e-4)


def test_scoring_does_without_torch(tmp_path):
    train(tmp_path, history_rows(200), "--model", "deepfm", "--epochs", 1)
    code = (
        "import sys; from manyhot.cli import run\n"
        "assert run(['eval', 'model', 'model.csv']) == 0 and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize("rows", [0, 1, 4, 7])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (40, 32), (9, 70)])
def test_a_layer_is_a_product_that_gives_each_row_one_result(rows, inputs, outputs):
    random = np.random.default_rng(0)
    x, weight = random.normal(size=(rows, inputs)), random.normal(size=(outputs, inputs))
    bias = random.normal(size=outputs)
    layer = Layer(weight, bias)
    np.testing.assert_allclose(layer(x), x @ weight.T + bias, atol=1e-5)
    for row in range(rows):
        np.testing.assert_array_equal(layer(x[row : row + 1])[0], layer(x)[row])

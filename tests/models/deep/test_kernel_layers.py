"""Training on the CPU gives the networks' own results, on any number of threads."""

import copy
import functools

import numpy as np
import pytest
import torch

import manyhot as mh
from manyhot.kernels.compiler import parallel
from manyhot.models.deep.kernel_layers import use_kernels


def outputs_and_gradients(network, ids):
    out = network(ids)
    out.backward(torch.linspace(-1, 1, out.numel()).view(out.shape))
    return out, {name: x.grad for name, x in network.named_parameters()}


@pytest.mark.parametrize("rows", [0, 1, 603])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("DeepFM", {"dim": 11, "mixed": [1], "outputs": 3}), ("DCN", {"rank": 5})],
)
def test_the_twins_agree_with_torch(kind, settings, rows):
    torch.manual_seed(0)
    network = getattr(mh.deep, kind)(7, init_std=0.3, entry="count_filter_entry:1", **settings)
    twin = copy.deepcopy(network)
    use_kernels(twin)
    assert not any(isinstance(layer, torch.nn.Linear) for layer in twin.modules())
    ids = torch.randint(20, (rows, 7))
    actual, expected = outputs_and_gradients(twin, ids), outputs_and_gradients(network, ids)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("model", "hashed_weights"), [("deepfm", None), ("dcn", 5000)])
def test_any_number_of_threads_gives_the_same_bits(model, hashed_weights, monkeypatch, request):
    monkeypatch.setattr(parallel, "_MIN_WORK_ON_OWN_THREADS", 1)
    monkeypatch.setattr("manyhot.models.deep.learner._MIN_BATCH", 1024)
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    teams = set()
    run_on_pool = parallel._run_on_pool
    monkeypatch.setattr(parallel, "_run_on_pool", lambda *x: teams.add(x[2]) or run_on_pool(*x))
    random = np.random.default_rng(0)
    X = random.integers(50, size=(3000, 5))
    y = random.random(3000) < X[:, 0] / 50

    def predictions(threads):
        settings = {"model": model, "hashed_weights": hashed_weights, "threads": threads}
        return mh.Classifier(epochs=1, **settings).fit(X, y).decision_function(X)

    alone = predictions(1)
    assert np.array_equal(predictions(2), alone)
    assert np.array_equal(predictions(3), alone)
    assert teams == {2}

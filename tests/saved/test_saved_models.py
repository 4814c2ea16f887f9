"""What was saved in each format version still opens, predicts the same, and goes on learning."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from logs import as_json, predictions
from purchases import lists_of
from saved.models import IDS, MODELS, NETWORK_IDS, UNFINISHED, layers, outputs, requests, step
from saved.write import ESTIMATORS

import manyhot as mh
from manyhot.checkpoint.manifest import FORMAT_VERSION


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def saved(request):
    folder = Path(__file__).parent / f"version-{request.param}"
    return folder, json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("name", MODELS)
def test_a_model_of_the_command(tmp_path, saved, name):
    folder, expected = saved
    model, log = folder / name, folder / "log.csv"
    assert predictions(model, log) == pytest.approx(expected[name], abs=1e-5)
    if not name.endswith("export"):
        summary = as_json(
            "train", log, "--from", model, "--again", "--epochs", 1, "--out", tmp_path
        )
        assert summary["total_rows"] == 48


@pytest.mark.parametrize("saved", range(3, FORMAT_VERSION + 1), indirect=True)
def test_a_stack_and_a_recommender(saved):
    folder, expected = saved
    found = predictions(folder / "stack", folder / "log.csv")
    assert found == pytest.approx(expected["stack"], abs=1e-5)
    assert lists_of(folder / "recommender", "--top", 3) == expected["recommender"]


@pytest.mark.parametrize("name", UNFINISHED)
def test_an_unfinished_run_resumes(tmp_path, saved, name):
    folder, expected = saved
    log = folder / "long-log.csv"
    shutil.unpack_archive(folder / f"unfinished-{name}.zip", tmp_path)
    summary = as_json("train", log, *UNFINISHED[name], "--resume", "--out", tmp_path)
    assert summary["total_rows"] == 500
    assert not (tmp_path / "checkpoint").exists()
    unbroken = expected[f"unfinished-{name}"]
    found = predictions(tmp_path, log)[:24]
    # The rest of the run, and its level, are left to today's learner.
    assert np.abs(found - unbroken).mean() < np.std(unbroken) / 2


@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_pickled_estimator(saved, name, monkeypatch):
    folder, expected = saved
    monkeypatch.chdir(folder)
    estimator = pickle.loads((folder / f"estimator-{name}.pickle").read_bytes())
    rows = requests(folder / "log.csv")
    found = estimator.predict_proba(rows)[:, 1]
    assert found == pytest.approx(expected[f"estimator-{name}"], abs=1e-5)
    if not name.endswith("export"):
        assert estimator.partial_fit(rows, "click").summary_["total_rows"] == 48


def test_layers_admit_and_hash_as_they_did(saved):
    folder, expected = saved
    model, optimizer = layers()
    mh.load(folder / "layers", model, optimizer)
    torch.testing.assert_close(outputs(model, IDS), [*map(torch.tensor, expected["layers"])])


@pytest.mark.parametrize("name", ["state-dicts", "pickled-layers"])
def test_what_torch_saved_goes_on_training(saved, name):
    folder, expected = saved
    if name == "state-dicts":
        model, optimizer = layers()
        model_state, optimizer_state = torch.load(folder / f"{name}.pt", weights_only=True)
        model.load_state_dict(model_state)
        optimizer.load_state_dict(optimizer_state)
    else:
        model, optimizer = torch.load(folder / f"{name}.pt", weights_only=False)
    step(model, optimizer, IDS)
    torch.testing.assert_close(outputs(model, IDS), [*map(torch.tensor, expected[name])])


def test_a_pickled_network(saved):
    folder, expected = saved
    network = torch.load(folder / "pickled-network.pt", weights_only=False).eval()
    found = network(torch.tensor(NETWORK_IDS))
    torch.testing.assert_close(found, torch.tensor(expected["pickled-network"]))

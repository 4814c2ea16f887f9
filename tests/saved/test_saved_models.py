"""Models saved in each format version still open, predict the same, and go on learning."""

import json
from pathlib import Path

import pytest
import torch
from logs import as_json, predictions
from saved.models import IDS, MODELS, layers, outputs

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
        summary = as_json("train", log, "--from", model, "--epochs", 1, "--out", tmp_path)
        assert summary["total_rows"] == 48


def test_layers_admit_and_hash_as_they_did(saved):
    folder, expected = saved
    model, optimizer = layers()
    mh.load(folder / "layers", model, optimizer)
    torch.testing.assert_close(outputs(model, IDS), [*map(torch.tensor, expected["layers"])])

import numpy as np
import pytest
from logs import predictions
from training.support import DEEP, scores, table, train, words

NOISE = 0.3


def rated(count, seed=0, scale=1.0, shift=0.0):
    random, world = np.random.default_rng(seed), np.random.default_rng(9)
    user, item = random.integers(30, size=(2, count))
    labels = world.normal(size=30)[user] + world.normal(size=30)[item]
    labels = (labels + random.normal(0, NOISE, count)) * scale + shift
    return table(click=labels.tolist(), user=words("u", user), item=words("i", item))


@pytest.mark.parametrize("kind", ["linear", *DEEP])
def test_every_model_comes_close_to_the_noise(tmp_path, kind):
    summary = train(tmp_path, rated(4000), "--loss", "squared", "--model", kind)
    assert NOISE < summary["rmse"] < 1
    assert scores(tmp_path, rated(2000, seed=1))["rmse"] < NOISE * 1.1


@pytest.mark.parametrize("kind", ["linear", "deepfm"])
@pytest.mark.parametrize(("scale", "shift"), [(1e-25, 0), (1e25, 0), (1, 1.7e9)])
def test_the_unit_of_the_label_does_not_matter(tmp_path, kind, scale, shift):
    def error(*unit):
        options = "--loss", "squared", "--model", kind, "--epochs", 1, "--overwrite"
        train(tmp_path, rated(2000, 0, *unit), *options)
        return scores(tmp_path, rated(1000, 1, *unit))["rmse"]

    assert error(scale, shift) / scale == pytest.approx(error(), rel=1e-3)


@pytest.mark.parametrize("kind", ["linear", "deepfm"])
def test_labels_that_are_mostly_zero_and_sometimes_huge(tmp_path, kind):
    random = np.random.default_rng(0)
    site = random.integers(2, size=20_000)
    spent = np.where(random.random(len(site)) < 0.05 * site, 1e7, 0)
    spent[:300] = 0
    train(tmp_path, table(click=spent, site=words("s", site)), "--loss", "squared", "--model", kind)
    found = predictions(tmp_path / "model", tmp_path / "model.csv")
    assert found[site == 1].mean() == pytest.approx(5e5, abs=1e5)
    assert found[site == 0].mean() == pytest.approx(0, abs=1e5)


@pytest.mark.parametrize("kind", ["linear", "fm"])
def test_a_constant_label_is_predicted(tmp_path, kind):
    rows = [row | {"click": 42.5} for row in rated(300)]
    train(tmp_path, rows, "--loss", "squared", "--model", kind)
    assert {*predictions(tmp_path / "model", tmp_path / "model.csv")} == {42.5}


@pytest.mark.parametrize("rounded", [False, True])
def test_a_log_sorted_by_its_label_is_shuffled(tmp_path, rounded):
    rows = sorted(rated(4000), key=lambda row: row["click"])
    rows = [row | {"click": round(row["click"])} for row in rows] if rounded else rows
    assert train(tmp_path, rows, "--loss", "squared")["shuffled"]
    assert scores(tmp_path, rated(2000, seed=1))["rmse"] < NOISE * 1.15
    assert not train(tmp_path, rated(4000), "--loss", "squared", name="plain")["shuffled"]

"""Judging models of several classes or labels."""

import io

import numpy as np
import pandas as pd
import pytest
from logs import as_json, click_rows, command, printed, write
from sklearn import metrics


def pet_rows(seed):
    return [
        row | {"pet": ["ant", "bee", "<cat>"][(row["user"] % 2 + row["click"])], "w": 1 + n % 3 / 2}
        for n, row in enumerate(click_rows(1000, seed))
    ]


def test_each_class_agrees_with_scikit_learn(tmp_path):
    options = "--label", "pet", "--loss", "softmax", "--ignore", "click", "--weight", "w"
    as_json("train", write(tmp_path / "train", pet_rows(0)), *options, "--out", tmp_path / "model")
    model, log = tmp_path / "model", write(tmp_path / "test", pet_rows(1))
    chances = pd.read_csv(io.StringIO(printed("predict", model, log)))
    names = np.array([heading.removeprefix("probability_") for heading in chances])
    test = pd.read_csv(log)
    guesses, weighted = names[chances.to_numpy().argmax(1)], {"sample_weight": test.w}

    for found in (as_json("eval", model, log), as_json("inspect", model, "--data", log)["data"]):
        macro_f1 = metrics.f1_score(test.pet, guesses, average="macro", **weighted)
        assert found["macro_f1"] == pytest.approx(macro_f1)
        for name in names:
            own, is_true = found["classes"][name], test.pet == name
            wanted = metrics.precision_recall_fscore_support(
                is_true, guesses == name, average="binary", **weighted
            )
            assert [own["precision"], own["recall"], own["f1"]] == pytest.approx(wanted[:3])
            auc = metrics.roc_auc_score(is_true, chances[f"probability_{name}"], **weighted)
            assert (own["auc"], own["rows"]) == (pytest.approx(auc, abs=1e-4), is_true.sum())
    assert "Macro F1" in printed("eval", model, log, "--by", "site", "--against", model)
    printed("inspect", model, "--data", log, "--html", tmp_path / "report.html")
    assert "<td>&lt;cat&gt;</td>" in (tmp_path / "report.html").read_text()


def test_one_clearly_worse_label_fails_the_gate(tmp_path):
    def rows(seed, **changed):
        return [
            row | {"big": 1000 * row["click"], "small": row["user"] % 2, "none": n % 2} | changed
            for n, row in enumerate(click_rows(2000, seed))
        ]

    labels = "--label", "big", "--label", "small", "--label", "none", "--loss", "squared"
    for name, spoiled in (("old", "big"), ("new", "small")):
        log = write(tmp_path / "train", rows(0, **{spoiled: 0}))
        as_json("train", log, *labels, "--out", tmp_path / name)
    test = write(tmp_path / "test", rows(1, none=""))
    arguments = "eval", tmp_path / "new", test, "--against", tmp_path / "old"
    found = as_json(*arguments)["against"]["labels"]
    assert [own["clearly_worse"] for own in found.values()] == [False, True, False]
    assert found["none"]["difference"] is None
    assert command(*arguments, "--fail-if-worse")[0] == 3

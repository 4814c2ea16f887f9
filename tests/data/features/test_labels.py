"""The command finds the classes that an estimator does, and passes over rows with no label."""

import numpy as np
import pandas as pd
import pytest
from logs import as_json, read, refusal, write

import manyhot as mh


def trained(folder, labels, *options):
    table = pd.DataFrame({"word": [f"w{n}" for n in range(len(labels))] * 50, "y": labels * 50})
    table.to_csv(log := folder / "log.csv", index=False)
    return table, as_json("train", log, "--label", "y", *options, "--out", folder / "m")


@pytest.mark.parametrize(
    "classes",
    [
        ["1.1", "1.10", "1.2", "2.1"],
        ["0101", "101", "0202", "A7"],
        ["1e2", "100", "1_00", "x"],
        [1.0, 2.0, 5.0, 6.0],
        [2**60, 2**60 + 1, 3],
        [False, True],
    ],
)
def test_a_loaded_model_predicts_the_labels_of_its_table(tmp_path, classes):
    table, _ = trained(tmp_path, classes, "--loss", "softmax")
    loaded = mh.Classifier.load(tmp_path / "m")
    assert sorted(loaded.classes_) == sorted(classes)
    assert loaded.score(table[["word"]], table.y) == 1
    assert loaded.partial_fit(table[["word"]], table.y).score(table[["word"]], table.y) == 1


def test_spellings_that_tools_change_are_one_class_and_another_code_is_refused(tmp_path):
    labels = ["7", "7.0", "Spam", "spam.", "1.1"]
    assert trained(tmp_path, labels, "--loss", "softmax")[1]["classes"] == ["1.1", "7", "Spam"]
    later = write(tmp_path / "later.csv", "word,y\na,1.10\n")
    assert "none of the model's classes" in refusal("eval", tmp_path / "m", later)


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        ([None, 0, 1], []),
        ([None, "no", "yes"], ["--positive", "yes"]),
        ([None, "NA", "EU"], ["--loss", "softmax"]),
        ([None, 1.5, -3], ["--loss", "squared"]),
    ],
)
def test_a_row_with_no_label_is_counted_and_not_learned(tmp_path, labels, options):
    assert trained(tmp_path, labels, *options)[1]["skipped_rows"] == 50


@pytest.mark.parametrize("labels", [[np.nan, 0, 1], [None, "no", "yes"]])
def test_a_table_may_have_gaps_in_its_own_column_of_labels(labels):
    table = pd.DataFrame({"word": ["a", "b", "c"] * 50, "y": labels * 50})
    model = mh.Classifier().fit(table, "y")
    assert (model.summary_["skipped_rows"], model.classes_.tolist()) == (50, labels[1:])


@pytest.mark.parametrize("codes", [("1.1", "1.10"), ("101", "0101"), (str(2**60), str(2**60 + 1))])
@pytest.mark.parametrize("others", [[], ["7", "8"]])
@pytest.mark.parametrize("place", [0, 1])
def test_a_positive_code_matches_no_other_code_of_the_same_number(tmp_path, codes, others, place):
    labels = [*codes, *others] * 3
    log = write(tmp_path / "log", [{"y": label, "x": "a"} for label in labels])
    found = read(log, label="y", positive=codes[place])[1].labels
    assert found.tolist() == [label == codes[place] for label in labels]


def test_a_positive_that_the_log_spells_only_otherwise_is_refused(tmp_path):
    log = write(tmp_path / "log", "y,x\n4.50,a\n3.00,b\n5.00,c\n")
    assert read(log, label="y", positive=["4.50", "5"])[1].labels.tolist() == [1, 0, 1]
    options = "--label", "y", "--positive", "4.5", "--positive", "5", "--out", tmp_path / "m"
    assert "'4.50', which may or may not be the positive '4.5'" in refusal("train", log, *options)


def test_a_typeset_label_is_the_class_that_was_typed(tmp_path):
    labels = ["don't", "don\u2019t", "do", "may"]
    assert trained(tmp_path, labels, "--loss", "softmax")[1]["classes"] == ["do", "don't", "may"]

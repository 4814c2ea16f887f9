import csv
import io
import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
from logs import as_json, click_rows, command, fitted, printed, refusal, write
from training.support import history_rows

import manyhot as mh
from manyhot.data.batch import Batch
from manyhot.data.log import Log
from manyhot.models.kinds import KINDS
from manyhot.serving.explanation import Explainer


def predicted(*arguments):
    return list(csv.DictReader(io.StringIO(printed("predict", *arguments))))


@pytest.mark.parametrize("kind", KINDS)
def test_effects_add_up_to_the_logit(kind):
    rows = history_rows(300)
    model = mh.Classifier(kind, multi={"seen": "|"}, cross=[("site", "item")], epochs=1)
    effects = model.fit(rows, "click").explain(rows)
    assert effects.shape == (300, len(model.columns_))
    assert effects.std(0).all()
    found = model.base_ + effects.sum(1)
    np.testing.assert_allclose(found, model.decision_function(rows), atol=1e-5)
    np.testing.assert_allclose(model.explain(rows[7:8]), effects[7:8], atol=1e-5)
    assert model.explain([]).shape == (0, 3)


@pytest.mark.parametrize("kind", ["linear", "fm"])
def test_effects_are_shapley_values_where_columns_interact_in_pairs(tmp_path, kind):
    log = write(tmp_path / "log.csv", click_rows(500))
    model, _ = fitted(
        log, label="click", model=kind, cross=["user:price"], epochs=1, hold_out="none"
    )
    row = Batch.join([batch for _, batch in Log([log]).read(model.schema)]).slice(0, 1)
    if kind == "fm":  # A cross's embedding would make three columns interact.
        row = replace(row, values=row.values * (row.fields < 4))
        model.learner.stand_ins.vectors[4] = 0
    typical = model.scorer.stand_ins.typical_row()

    def output(columns):
        fields = [*columns, 4] if {0, 2} <= {*columns} else columns
        own = replace(row, values=row.values * np.isin(row.fields, fields))
        others = replace(typical, values=typical.values * ~np.isin(typical.fields, fields))
        both = Batch.join([others, own])
        return model.scorer.outputs(replace(row, **features_of(both)))[0]

    def features_of(rows):
        kept = np.flatnonzero(rows.values)
        features = {name: getattr(rows, name)[kept] for name in ("fields", "ids", "values")}
        return features | {"offsets": np.array([0, len(kept)])}

    orders = [*itertools.permutations(range(4))]
    wanted = np.zeros(4)
    for order, turn in itertools.product(orders, range(4)):
        wanted[order[turn]] += (output(order[: turn + 1]) - output(order[:turn])) / len(orders)
    explainer = Explainer(model.schema, model.scorer, is_additive=KINDS[kind].is_additive)
    np.testing.assert_allclose(explainer.effects(row)[0], wanted, atol=1e-5)


def test_predict_names_the_largest_effects(model, next_log):
    rows = click_rows(1500, seed=1)
    estimator = mh.Classifier.load(model)
    found = predicted(model, next_log, "--explain", 2)
    assert [*found[0]] == "probability base reason_1 effect_1 reason_2 effect_2 rest".split()  # noqa: SIM905
    logits, all_effects = estimator.decision_function(rows), estimator.explain(rows)
    for line, row, logit, effects in zip(found, rows, logits, all_effects, strict=True):
        name = estimator.columns_[np.abs(effects).argmax()]
        assert line["reason_1"] == f"{name}={row[name]}"
        parts = [float(line[key]) for key in ("base", "effect_1", "effect_2", "rest")]
        assert abs(parts[1]) >= abs(parts[2])
        assert sum(parts) == pytest.approx(logit, abs=1e-5)
    assert [*predicted(model, next_log, "--explain", 99)[0]][-2:] == ["effect_4", "rest"]


def test_cold_rows_are_less_certain(tmp_path, model):
    warm = click_rows(1)[0]
    rows = [warm, warm | {"user": 1}, warm | {"user": 1, "site": "new"}]
    log = write(tmp_path / "log.csv", rows)
    found = [float(line["logit_std"]) for line in predicted(model, log, "--uncertainty")]
    assert 0 < found[0] < found[1] < found[2]
    assert mh.Classifier.load(model).uncertainty(rows) == pytest.approx(found)


@pytest.mark.parametrize("estimator", [mh.Classifier, mh.Regressor])
def test_the_truth_lies_within_two_deviations(estimator):
    random = np.random.default_rng(0)
    ids = random.integers(2000, size=(20_000, 2))
    truth = random.normal(size=2000)[ids[:, 0]] + random.normal(0, 0.5, 2000)[ids[:, 1]]
    labels = random.logistic(size=len(ids)) < truth
    if estimator is mh.Regressor:
        truth = 50 * truth + 1000
        labels = truth + random.normal(0, 80, len(ids))
    rows = np.char.add("v", ids.astype(str))
    model = estimator().fit(rows[:15_000], labels[:15_000])
    outputs = model.base_ + model.explain(rows).sum(1)
    is_covered = np.abs(outputs - truth) < 2 * model.uncertainty(rows)
    assert is_covered[15_000:].mean() == pytest.approx(0.95, abs=0.035)


def test_only_a_whole_linear_model_has_uncertainty(tmp_path, model, log):
    printed("export", model, "--out", tmp_path / "export")
    assert "exported from" in refusal("predict", tmp_path / "export", log, "--uncertainty")
    as_json("train", log, "--label", "click", "--model", "fm", "--epochs", 1, "--out", tmp_path)
    assert "--model linear" in refusal("predict", tmp_path, log, "--uncertainty")


def test_the_explained_class_is_written_as_text_in_every_format(tmp_path):
    classes = ['tea, "green"', "=1+1", "jam"]
    rows = [row | {"click": classes[row["user"] % 3]} for row in click_rows(300)]
    log, model = write(tmp_path / "log.csv", rows), tmp_path / "model"
    as_json("train", log, "--label", "click", "--loss", "softmax", "--out", model)
    printed("predict", model, log, "--explain", 1, "--out", tmp_path / "out.jsonl")
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    explained = [json.loads(line)["explained_class"] for line in lines]
    assert {*explained} == {*classes}
    in_csv = csv.DictReader(io.StringIO(command("predict", model, log, "--explain", 1)[1]))
    assert [row["explained_class"].removeprefix("'") for row in in_csv] == explained

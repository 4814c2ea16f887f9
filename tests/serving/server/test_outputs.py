"""Every kind of model and of target is served with the numbers of `predict`."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from logs import as_json, click_rows, printed, write

from manyhot.errors import InputError
from manyhot.models.kinds import KINDS
from manyhot.serving.server.protocol import Allowance, Question, Refusal
from manyhot.serving.server.published import Published

ROWS = [
    row | {"buy": n % 2, "boost": n % 5 / 4, "pet": "abc"[row["user"] % 3]}
    for n, row in enumerate(click_rows(400))
]
TARGETS = {
    "labels": "--label click --label buy --offset boost",
    "classes": "--label pet --loss softmax",
    "counts": "--label visits --loss poisson --offset boost",
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", [x for x in ("linear", "stack", "deepfm") if x in KINDS])
def test_answers_are_those_of_predict(tmp_path, kind, target):
    log = write(tmp_path / "log.csv", ROWS)
    options = "--model", kind, "--epochs", 1, "--cross", "user:site", *TARGETS[target].split()
    as_json("train", log, *options, "--out", tmp_path / "model")
    printed("export", tmp_path / "model", "--out", tmp_path / "export", "--int8")
    wanted = pd.read_csv(io.StringIO(printed("predict", tmp_path / "model", log))).to_numpy()
    served = Published(tmp_path / "export").current

    def ask(*arguments, **allowed):
        body = served.answer(Question(*arguments), Allowance(**allowed))
        return np.array(json.loads(body)["predictions"])

    assert ask(ROWS).reshape(wanted.shape) == pytest.approx(wanted, rel=0.02)
    context = {name: ROWS[0][name] for name in ("price", "boost")}
    own = [{name: row[name] for name in row.keys() - context} for row in ROWS[:9]]
    assert ask(own, context) == pytest.approx(ask([context | row for row in own]), rel=1e-5)
    assert ask([]).size == 0
    with pytest.raises(Refusal, match="predictions"):
        ask(ROWS, predictions=wanted.size - 1)
    if wanted.shape[1] > 1:
        with pytest.raises(InputError, match="values"):
            ask(ROWS, None, 1)
    with pytest.raises(InputError, match="uncertainty"):
        served.answer(Question(ROWS, uncertainty=True), Allowance())

    names = served.model.loss.names or served.model.schema.labels
    question = Question(ROWS[:9], top_k=1, choose=True, values={names[0]: 2}, explain=1)
    answer = json.loads(served.answer(question, Allowance()))
    assert answer["indices"] == [ask(ROWS[:9]).reshape(9, -1)[:, 0].argmax()]
    assert 0 < answer["chance"] <= 1
    (found,) = answer["explanations"]
    if target == "classes":
        assert found["explained_class"] == names[np.argmax(answer["predictions"])]
        return
    each = found if target == "labels" else [found]
    outputs = np.array([x["base"] + x["reasons"][0]["effect"] + x["rest"] for x in each])
    assert served.model.loss.link(outputs) == pytest.approx(np.ravel(answer["predictions"]), 1e-4)

import numpy as np
import pandas as pd
import pytest
from logs import as_json, click_rows, write

import manyhot as mh
from manyhot.models.kinds import KINDS
from manyhot.serving import context as context_module


def rows(count, seed):
    random = np.random.default_rng(seed)
    return [
        row
        | {"item": f"i{random.integers(9)}", "seen": [f"i{x}" for x in random.integers(9, size=3)]}
        for row in click_rows(count, seed)
    ]


@pytest.fixture(scope="module", params=KINDS)
def trained(request):
    crosses = [("user", "site"), ("seen", "price"), ("user", "visits", "item")]
    estimator = mh.Classifier(request.param, cross=crosses, epochs=1, hold_out="none")
    return estimator.fit(pd.DataFrame(rows(600, 0)), "click")


@pytest.mark.parametrize(
    "shared",
    [
        (),
        ("visits",),
        ("user", "site", "seen"),
        ("user", "item", "seen", "price"),
        (*rows(1, 0)[0],),
    ],
)
def test_a_context_scores_as_if_each_row_held_it(trained, shared, monkeypatch):
    monkeypatch.setattr(context_module, "_FEATURES_AT_ONCE", 50)
    first, *others = rows(21, 1)
    context = {name: first[name] for name in shared}
    own = [{k: v for k, v in row.items() if k not in shared} for row in others]
    for candidates in (own, [*own, {**own[0], "visits": 9}], [*own, {**own[0], "USER": 2**62}]):
        whole = [context | row for row in candidates]
        found = trained.decision_function(candidates, context=context)
        np.testing.assert_allclose(found, trained.decision_function(whole), atol=1e-12)


def test_top_k_gives_the_best_first(trained):
    candidates = [{k: v for k, v in row.items() if k != "user"} for row in rows(30, 1)]
    context = {"user": 2**62 + 1}
    everything = trained.predict_proba(candidates, context=context)[:, 1]
    predictions, indices = trained.top_k(candidates, 5, context=context)
    assert indices.tolist() == np.argsort(-everything, kind="stable")[:5].tolist()
    assert predictions == pytest.approx(everything[indices])
    assert len(trained.top_k(candidates, 99, context=context)[1]) == 30
    assert len(trained.top_k([], 3, context=context)[0]) == 0


def test_faults_are_named(model):
    loaded, row = mh.Classifier.load(model), click_rows(1)[0]
    user = row.pop("user")
    with pytest.raises(ValueError, match=r"row 1 .*'user'"):
        loaded.predict([row], context={"other": user})
    with pytest.raises(ValueError, match=r"the context.*'user'"):
        loaded.predict([row], context={"user": [1, 2]})
    with pytest.raises(ValueError, match="list of dicts"):
        loaded.predict(pd.DataFrame([row]), context={"user": user})
    with pytest.raises(ValueError, match="at least 1"):
        loaded.top_k([row], 0, context={"user": user})


def test_a_sparse_format_needs_no_column_in_a_row(tmp_path):
    log = write(tmp_path / "log.vw", "1 |u a |i x:2\n-1 |u b |i y\n" * 50)
    as_json("train", log, "--out", tmp_path / "model")
    loaded = mh.Classifier.load(tmp_path / "model")
    found = loaded.decision_function([{}, {"i": "y"}], context={"u": "a"})
    assert found == pytest.approx(loaded.decision_function([{"u": "a"}, {"u": "a", "i": "y"}]))

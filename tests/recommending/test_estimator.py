import asyncio
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from logs import write
from purchases import lists_of, purchases, run, train
from servers import eventually, serving
from sklearn.base import clone

import manyhot as mh
from manyhot.errors import CheckpointError, InputError
from manyhot.serving.server.published import Published
from manyhot.serving.server.scheduler import RequestScheduler

ROWS = purchases()
FRAME = pd.DataFrame(ROWS)
ITEMS = sorted(set(FRAME.item))
some_items = st.lists(st.sampled_from([*ITEMS, "unheard"]), max_size=30)


@pytest.fixture(scope="module")
def model():
    return mh.Recommender(user="user", item="item").fit(FRAME)


def post(server, path, body):
    with server.connect() as connection:
        connection.request("POST", path, json.dumps(body))
        response = connection.getresponse()
        return response.status, json.load(response)


def test_the_command_the_estimator_and_the_server_agree(tmp_path, model):
    train(write(tmp_path / "log.csv", ROWS), folder := tmp_path / "m", "--threads", 1)
    lists = lists_of(folder, "--top", 10)
    with ThreadPoolExecutor(4) as pool:
        assert [items for items, _ in pool.map(model.recommend, lists)] == [*lists.values()]
    with serving(folder) as server:
        asked = {"user": "u7", "history": ["7-29"], "without": ["7-0"], "explain": 2}
        items, scores, because = model.recommend(**asked, k=4)
        expected = {"items": items, "scores": scores.tolist(), "because": because}
        version = server.version()
        answer = post(server, "/recommend", asked | {"top_k": 4})
        assert answer == (200, expected | {"model": version})
        assert post(server, "/similar", {"item": "3-1"})[1]["items"] == model.similar("3-1")[0]
        assert post(server, "/recommend", {"top_k": 10**6})[0] == 422
        assert post(server, "/predict", {"rows": []})[0] == 404
        assert "/similar" in json.loads(server.get("/openapi.json"))["paths"]
        later = write(tmp_path / "later.csv", purchases(5, first_user=900))
        run("train", later, "--from", folder, "--out", folder)
        eventually(lambda: server.version() != version)
        assert post(server, "/recommend", {"user": "u903"})[1]["items"][0].startswith("3-")


def test_a_long_explained_list_holds_up_no_short_one(tmp_path, model):
    async def ask(top_k):
        body = json.dumps({"user": "u7", "top_k": top_k, "explain": 3}).encode()
        answer, _ = await scheduler.reply("/recommend", body)
        answered.append(len(json.loads(answer)["items"]))

    async def ask_both():
        await asyncio.gather(ask(10_000), ask(5))

    model.save(tmp_path / "m")
    scheduler, answered = RequestScheduler(Published(tmp_path / "m"), under_way=()), []
    asyncio.run(ask_both())
    assert answered == [5, len(model.recommend("u7", k=10_000)[0])]


@settings(max_examples=60)
@given(some_items, st.none() | some_items, some_items, st.booleans(), st.sampled_from([1, 10, 400]))
def test_filters_choose_items_and_change_no_score(model, history, among, without, repeats, k):
    everything = dict(zip(*model.recommend(history=history, k=400, repeats=repeats), strict=True))
    assert {*everything} == {*ITEMS} - {*([] if repeats else history)}
    items, scores = model.recommend(
        history=history, k=k, among=among, without=without, repeats=repeats
    )
    allowed = {*everything} & {*(ITEMS if among is None else among)} - {*without}
    assert {*items} <= allowed
    assert len({*items}) == len(items) == min(k, len(allowed))
    assert scores.tolist() == sorted((everything[item] for item in items), reverse=True)


def test_a_history_stands_for_a_user_or_continues_theirs():
    rows = FRAME.assign(time=np.arange(len(FRAME)))
    model, own = mh.Recommender().fit(rows), rows.item[rows.user == "u7"].tolist()
    assert model.recommend("u7")[0] == model.recommend(history=own)[0]
    assert model.recommend("u7", ["2-0"])[0] == model.recommend(history=[*own, "2-0"])[0]
    assert model.recommend("nobody")[0] == model.recommend(history=["unheard"])[0]


def test_similar_items_share_users(model):
    items, scores = model.similar("3-1", k=5, without=["3-0"])
    assert [item[0] for item in items] == ["3"] * 5
    assert not {"3-0", "3-1"} & {*items}
    assert scores.tolist() == sorted(scores, reverse=True)
    assert model.similar("unheard")[0] == []


def test_it_is_saved_pickled_cloned_and_goes_on(tmp_path, model):
    half = mh.Recommender().partial_fit(pl.DataFrame(ROWS[:1500]))
    half.save(tmp_path / "m")
    loaded, stale = mh.Recommender.load(tmp_path / "m"), mh.Recommender.load(tmp_path / "m")
    loaded.partial_fit(ROWS[1500:]).save(tmp_path / "m", overwrite=True)
    with pytest.raises(CheckpointError, match="replaced"):
        stale.save(tmp_path / "m", overwrite=True)
    for other in (loaded, pickle.loads(pickle.dumps(model)), clone(model).fit(FRAME)):
        assert other.recommend("u7")[1].tolist() == model.recommend("u7")[1].tolist()


@pytest.mark.parametrize("table", [dict, pd.DataFrame])
@pytest.mark.parametrize(
    "items",
    [
        [2**62, 5, 5, 5],
        pd.array([2**62, 5, 5, None], "Int64"),
        pd.Categorical([2**62, 5, 5, 5]),
        [[2**62], [5], [5], []],
    ],
)
def test_integers_come_back_as_integers(tmp_path, table, items):
    mh.Recommender().fit(table({"user": [1, 1, 2, 3], "item": items})).save(tmp_path / "m")
    assert mh.Recommender.load(tmp_path / "m").recommend(np.int64(2))[0] == [2**62]


def test_columns_may_be_named_by_numbers_and_explain_may_be_true():
    model = mh.Recommender(0, 1).fit(pd.DataFrame([["a", "x"], ["a", "y"], ["b", "x"]]))
    items, _, because = model.recommend("b", explain=True)
    assert (items, because) == (["y"], [["x"]])


def test_an_item_that_a_word_processor_has_typeset_is_the_same_item():
    typeset = "Joe\N{RIGHT SINGLE QUOTATION MARK}s"
    model = mh.Recommender().fit({"user": ["a", "a", "b"], "item": ["Joe's", "tea", typeset]})
    assert model.summary_["items"] == 2
    assert model.similar(typeset)[0] == ["tea"]


def test_threads_that_add_rows_at_once_lose_none():
    model = mh.Recommender()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(model.partial_fit, [ROWS[:100], ROWS[100:200], ROWS[200:300]]))
    assert model.summary_["total_rows"] == 300


@pytest.mark.parametrize(
    "asked", [{"user": ["u1", "u2"]}, {"history": [["1-1", "1-2"]]}, {"among": FRAME}]
)
def test_many_values_are_never_taken_for_one_unknown_name(model, asked):
    with pytest.raises(InputError, match=r"single value|one column"):
        model.recommend(**asked)


def test_refusals(model):
    with pytest.raises(InputError, match="come in a list"):
        model.recommend(history="3-1")
    with pytest.raises(InputError, match="from 1 to"):
        model.recommend("u7", k=0)
    with pytest.raises(InputError, match="no column 'sku'"):
        mh.Recommender(item="sku").fit(FRAME)
    with pytest.raises(InputError, match="forget_after must be"):
        mh.Recommender(forget_after=-1).fit(FRAME)
    with pytest.raises(InputError, match="have no time"):
        mh.Recommender().fit(FRAME).partial_fit(FRAME.assign(time="soon"))

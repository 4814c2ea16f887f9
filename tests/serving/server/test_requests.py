import asyncio
import gzip
import json
import math

import pytest
from logs import as_json, click_rows, predictions, refusal, write
from servers import serving

import manyhot as mh
from manyhot.errors import InputError
from manyhot.serving.server import protocol
from manyhot.serving.server.published import Published
from manyhot.serving.server.scheduler import RequestScheduler

ROW = click_rows(1)[0] | {"tags": "t1", "words": "w1"}
MANY = [f"v{n}" for n in range(700)]
SECRET = "s3cr3t"
# Any kernel that is first called while serving is reported.
WATCHING_KERNELS = """
import logging, sys
from numba.core.dispatcher import Dispatcher
from manyhot.cli import main
from manyhot.serving.server import protocol

compile = Dispatcher.compile
def compile_and_say(self, signature):
    logging.getLogger("manyhot").info("kernel %s", self.__name__)
    return compile(self, signature)
Dispatcher.compile = compile_and_say
protocol.ARRIVAL_SECONDS = 2
protocol.KEEP_ALIVE_SECONDS = 4
main()
"""


def rows(count, seed):
    return [
        row | {"tags": f"t{n % 3}|t{n % 5}", "words": f"w{n % 7}"}
        for n, row in enumerate(click_rows(count, seed))
    ]


@pytest.fixture(scope="module")
def model(folder):
    options = "--multi", "tags:|", "--multi", "words:|", "--cross", "tags:words"
    log = write(folder / "log.csv", rows(2000, 0))
    as_json("train", log, "--label", "click", *options, "--out", folder / "model")
    return folder / "model"


@pytest.fixture(scope="module")
def server(model):
    with serving(model, python=("-c", WATCHING_KERNELS)) as server:
        yield server
        assert server.post({"rows": [ROW]})[0] == 200
        assert SECRET not in server.get("/metrics")
        assert "kernel" in server.log
        assert server.log.splitlines()[-1].startswith("manyhot: serving")


@pytest.mark.parametrize("count", [0, 1, 30, 3000])
def test_predictions_are_those_of_predict(tmp_path, server, model, count):
    asked = rows(3000, 1)
    wanted = predictions(model, write(tmp_path / "log.csv", asked))[:count]
    status, answer = server.post({"rows": asked[:count]})
    assert status == 200
    assert answer == {"predictions": pytest.approx(wanted, abs=1e-7), "model": server.version()}


@pytest.mark.parametrize(
    "odd", [ROW, {"site": "news"}, ROW | {"tags": MANY[:300], "words": MANY[:300]}]
)
def test_requests_that_arrive_together_get_the_answers_that_they_would_alone(model, odd):
    async def reply(body):
        try:
            return await scheduler.reply("/predict", body)
        except InputError as error:
            return str(error)

    async def together():
        return await asyncio.gather(*map(reply, bodies))

    asked = [[odd], *(rows(number % 4, number) for number in range(70))]
    bodies = [json.dumps({"rows": each}, separators=(",", ":")).encode() for each in asked]
    scheduler = RequestScheduler(Published(model), under_way=bodies)
    assert asyncio.run(together()) == [asyncio.run(reply(body)) for body in bodies]


@pytest.mark.parametrize("body", [[ROW], ROW, {}])
def test_a_body_of_another_form_is_shown_the_right_one(server, body):
    status, answer = server.post(json.dumps(body))
    assert status == 422
    assert 'a request is {"rows": [' in answer["error"]


@pytest.mark.parametrize(("path", "status"), [("/", 404), ("/predict", 405)])
def test_a_wrong_path_or_method_gets_an_error_in_json(server, path, status):
    with server.connect() as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        assert response.status == status
        assert "POST to /predict" in json.load(response)["error"]


def test_context_and_top_k(server):
    context = {"user": ROW["user"], "tags": ["t1", "t2"], "site": "news"}
    own = [{k: v for k, v in row.items() if k not in ("user", "tags")} for row in rows(20, 1)]
    whole = server.post({"rows": [context | row for row in own]})[1]["predictions"]
    answer = server.post({"context": context, "rows": own, "top_k": 3})[1]
    assert answer["predictions"] == pytest.approx(sorted(whole, reverse=True)[:3])
    assert answer["predictions"] == pytest.approx([whole[n] for n in answer["indices"]])


def test_metrics_count_requests_and_unseen_ids(server):
    before = server.metrics()
    own = {name: value for name, value in ROW.items() if name != "user"}
    server.post({"context": {"user": SECRET}, "rows": [own] * 3})
    server.post({"rows": [ROW]})
    server.post({"rows": [{}]})
    added = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert added['manyhot_requests_total{status="200"}'] == 2
    assert added['manyhot_requests_total{status="422"}'] == 1
    assert added['manyhot_request_seconds_bucket{le="+Inf"}'] == 3
    assert added["manyhot_rows_total"] == added['manyhot_ids_total{column="user"}'] == 4
    assert added['manyhot_unseen_ids_total{column="user"}'] == 3
    assert server.metrics()['manyhot_unseen_share{column="site"}'] == 0


def test_the_other_pages(server):
    assert json.loads(server.get("/health")) == {"status": "ok"}
    described = json.loads(server.get("/openapi.json"))
    assert "post" in described["paths"]["/predict"]
    assert described["components"]["schemas"]["Row"]["properties"].keys() == ROW.keys() - {"click"}


BAD = {
    "empty": (b"", 400, "not JSON"),
    "cut": (b'{"rows": [{"user": "' + SECRET.encode(), 400, "not JSON"),
    "not UTF-8": (b'{"rows": [{"user": "\xff"}]}', 400, "UTF-8"),
    "half a character": (rb'{"rows": [{"user": "\ud800"}]}', 400, "not JSON"),
    "nan": (b'{"rows": [{"price": nan}]}', 400, "not JSON"),
    "a list of records": ({"rows": [ROW | {"tags": [{"id": 1}]}]}, 422, "list of records"),
    "an unclear comma": ({"rows": [ROW | {"price": "1,234"}]}, 422, "; send it as a JSON number"),
    "a huge number": (b'{"rows": [{"user": ' + b"9" * 5000 + b"}]}", 422, "rows[0]"),
    "no rows": ({}, 422, "rows"),
    "rows of text": ({"rows": [SECRET]}, 422, "rows[0]"),
    "a misspelled key": ({"rows": [], "topk": 1}, 422, "topk"),
    "no choice": ({"rows": [], "choose": True}, 422, "no row"),
    "idle values": ({"rows": [ROW], "values": {"click": 2}}, 422, "top_k or choose"),
    "another label": ({"rows": [ROW], "top_k": 1, "values": {"buy": 2}}, 422, "'click'"),
    "top_k of 0": ({"rows": [], "top_k": 0}, 422, "top_k"),
    "a missing column": ({"rows": [ROW, {"site": SECRET}]}, 422, "row 2"),
    "a list for one value": ({"rows": [ROW | {"price": [1, 2]}]}, 422, "'price'"),
    "nested": (b'{"rows": [{"user": ' + b"[" * 100_000, 422, "nesting"),
    "many rows": ({"rows": [{}] * (protocol.MAX_ROWS + 1)}, 413, "10,000 rows"),
    "many bytes": (b" " * (protocol.MAX_BODY_BYTES + 1), 413, "4,194,304 bytes"),
    "many bytes in chunks": ([b" " * (1 << 20)] * 5, 413, "4,194,304 bytes"),
    "many features": ({"rows": [ROW | {"tags": MANY, "words": MANY}] * 9}, 413, "features"),
    "a long crossed context": (
        {"context": {"tags": "x" * 99_999}, "rows": [{"words": "w"}] * 999},
        413,
        "context",
    ),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_request_is_named(server, case):
    body, wanted_status, words = BAD[case]
    status, answer = server.post(body)
    assert status == wanted_status
    assert words in answer["error"]


@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf])
def test_floats_that_json_lacks_score_as_in_python(server, model, number):
    asked = [ROW | {"price": number, "site": 'NaN \\" NaN'}, ROW]
    wanted = mh.Classifier.load(model).predict_proba(asked)[:, 1]
    assert server.post({"rows": asked})[1]["predictions"] == pytest.approx(wanted)


def test_a_body_may_be_packed(server):
    body, header = json.dumps({"rows": [ROW]}).encode(), {"Content-Encoding": "gzip"}
    assert server.post(gzip.compress(body), header) == server.post(body)
    assert server.post(gzip.compress(bytes(20 << 20)), header)[0] == 413
    assert "gzip" in server.post(body, header)[1]["error"]
    assert server.post(body, {"Content-Encoding": "br"})[0] == 415


def test_words_where_numbers_belong_are_counted(server):
    name = 'manyhot_unreadable_values_total{column="price"}'
    before = server.metrics()[name]
    prices = "abc", "19.99", None, "NA", 1e9, -3, SECRET
    assert server.post({"rows": [ROW | {"price": price} for price in prices]})[0] == 200
    assert server.metrics()[name] - before == 2


def test_stalled_clients_hold_up_no_other_and_are_dropped(server):
    with server.connect() as in_head, server.connect() as in_body, server.connect() as idle:
        idle.request("GET", "/health")
        idle.getresponse().read()
        in_head.send(b"POST /pre")
        in_body.send(b"POST /predict HTTP/1.1\r\nContent-Length: 99\r\n\r\n{")
        assert server.post({"rows": [ROW]})[0] == 200
        assert in_head.sock.recv(12) == in_body.sock.recv(12) == b"HTTP/1.1 408"
        assert idle.sock.recv(1) == b""


def test_a_port_in_use_is_named(server, model):
    assert f"port {server.port}" in refusal("serve", model, "--port", server.port)


def test_choosing_explaining_and_uncertainty_are_those_of_python(server, model):
    estimator, context = mh.Classifier.load(model), {"user": ROW["user"]}
    own = [{k: v for k, v in row.items() if k != "user"} for row in rows(6, 1)]
    asked = {"choose": True, "top_k": 3, "explain": 2, "uncertainty": True}
    answer = server.post({"context": context, "rows": own} | asked)[1]
    chances = dict(estimator.choose(own, context=context) for _ in range(5000))
    assert answer["chance"] == pytest.approx(chances[answer["index"]])
    best = [context | own[place] for place in answer["indices"]]
    assert answer["logit_std"] == pytest.approx(estimator.uncertainty(best), 1e-4)
    for found, effects in zip(answer["explanations"], estimator.explain(best), strict=True):
        by_size = sorted(zip(estimator.columns_, effects, strict=True), key=lambda x: -abs(x[1]))
        reasons = [{"column": name, "effect": pytest.approx(x)} for name, x in by_size[:2]]
        rest = pytest.approx(sum(x for _, x in by_size[2:]))
        assert found == {"base": pytest.approx(estimator.base_), "reasons": reasons, "rest": rest}

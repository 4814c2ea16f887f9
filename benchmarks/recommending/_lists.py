"""Train a recommender, and time its lists."""

import http.client
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.common.processes import MANYHOT, Run, run
from benchmarks.common.server_load import serving
from benchmarks.common.table import time_text

SETS = "gowalla", "beauty", "retail"
TOP, REQUESTS = 20, 2000
LIST_HEADINGS = "Model", "One list", "Over HTTP", "All users", "Time", "Lists a second"


def train(log: Path, out: Path) -> Run:
    named = "--recommend", "item", "--for", "user"
    return run([*MANYHOT, "train", log, *named, "--out", out, "--overwrite"])


def read(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, usecols=["user", "item"], dtype={"item": str})


def _median_seconds(ask: Callable[[Any], object], users: list[Any]) -> float:
    times = []
    for user in users:
        started = time.perf_counter()
        ask(user)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def _over_http(model: Path, users: list[Any]) -> float:
    with serving(model) as server:
        connection = http.client.HTTPConnection("127.0.0.1", server.port)

        def ask(user: Any) -> None:
            connection.request("POST", "/recommend", json.dumps({"user": user, "top_k": TOP}))
            assert json.load(connection.getresponse())["items"]

        return _median_seconds(ask, users)


def time_lists(model: Path, users: pd.Series) -> list[str]:
    """The cells that follow a model's name under `LIST_HEADINGS`."""
    import manyhot as mh

    distinct = users.drop_duplicates()
    asked = distinct.sample(REQUESTS, random_state=0).tolist()
    loaded = mh.Recommender.load(model)
    here = _median_seconds(lambda user: loaded.recommend(user, k=TOP), asked)
    served = _over_http(model, asked)
    seconds = run([*MANYHOT, "recommend", model, "--out", model.parent / "lists.csv"]).seconds
    rate = f"{len(distinct) / seconds:,.0f}"
    return [time_text(here), time_text(served), f"{len(distinct):,}", time_text(seconds), rate]

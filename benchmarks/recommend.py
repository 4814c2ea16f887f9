"""The recommender beside implicit's ALS, and the time that its lists take.

    python benchmarks/recommend.py peers FOLDER    whole processes, recall and NDCG
    python benchmarks/recommend.py lists FOLDER    one list, over HTTP too, and lists for everyone
    python benchmarks/recommend.py scale           generated logs of up to 10 million rows

FOLDER has NAME.train.csv.gz and NAME.test.csv.gz, with the columns user, item and perhaps time.
"""

import http.client
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from timing import describe_machine

# Factors, regularization and alpha: the best found, on rows held out of the training file.
ALS = {"gowalla": (256, 30, 30), "beauty": (256, 300, 150), "retail": (512, 30, 6)}
ROUNDS, TOP, REQUESTS = 3, 20, 2000
MANYHOT = sys.executable, "-m", "manyhot"


def process(*command: object) -> tuple[float, int]:
    """Its seconds, and its peak memory in bytes."""
    started = time.perf_counter()
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # as implicit advises
    with subprocess.Popen(
        [*map(str, command)], stdout=subprocess.DEVNULL, env=environment
    ) as child:
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, command
    return time.perf_counter() - started, usage.ru_maxrss * 1024


def train(log: Path, out: Path) -> tuple[float, int]:
    named = "--recommend", "item", "--for", "user"
    return process(*MANYHOT, "train", log, *named, "--out", out, "--overwrite")


def read(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, usecols=["user", "item"], dtype={"item": str})


def as_matrix(rows: pd.DataFrame) -> tuple[Any, pd.Index, pd.Index]:
    from scipy.sparse import csr_matrix

    (users, user_names), (items, item_names) = pd.factorize(rows.user), pd.factorize(rows.item)
    return csr_matrix((np.ones(len(rows), np.float32), (users, items))), user_names, item_names


def fit_als(name: str, log: str, out: str) -> None:
    from implicit.cpu.als import AlternatingLeastSquares

    factors, regularization, alpha = ALS[name]
    model = AlternatingLeastSquares(factors, regularization, alpha, random_state=0)
    model.fit(as_matrix(read(Path(log)))[0], show_progress=False)
    model.save(out)


def als_lists(saved: Path, log: Path, repeats: bool) -> pd.DataFrame:
    from implicit.cpu.als import AlternatingLeastSquares

    matrix, users, items = as_matrix(read(log))
    model = AlternatingLeastSquares.load(str(saved))
    best, _ = model.recommend(np.arange(len(users)), matrix, TOP, not repeats)
    ranks = np.tile(np.arange(1, TOP + 1), len(users))
    return pd.DataFrame({"user": users.repeat(TOP), "rank": ranks, "item": items[best.ravel()]})


def judge(lists: pd.DataFrame, later: pd.DataFrame) -> tuple[float, float]:
    """Recall and NDCG, apart from manyhot's own code."""
    later = later.drop_duplicates()
    sizes, hits = later.groupby("user").size(), lists.merge(later)
    gains = (1 / np.log2(hits["rank"] + 1)).groupby(hits.user).sum()
    best = (1 / np.log2(np.arange(TOP) + 2)).cumsum()[sizes.clip(upper=TOP) - 1]
    recalls = hits.groupby("user").size().reindex(sizes.index, fill_value=0) / sizes
    return recalls.mean(), (gains.reindex(sizes.index, fill_value=0) / best).mean()


def peers(folder: Path, scratch: Path) -> None:
    ours, theirs, listed = scratch / "model", scratch / "als.npz", scratch / "lists.csv"
    for name in ALS:
        log, later = folder / f"{name}.train.csv.gz", read(folder / f"{name}.test.csv.gz")
        als = sys.executable, __file__, "als", name, log, theirs
        rounds = [(train(log, ours)[0], process(*als)[0]) for _ in range(ROUNDS)]
        process(*MANYHOT, "recommend", ours, "--top", TOP, "--out", listed)
        repeats = json.loads(subprocess.check_output([*MANYHOT, "inspect", ours, "--json"]))[
            "repeats"
        ]
        lists = pd.read_csv(listed, dtype={"item": str}), als_lists(theirs, log, repeats)
        for who, seconds, own in zip(("manyhot", "ALS"), np.median(rounds, 0), lists, strict=True):
            recall, ndcg = judge(own, later)
            print(
                f"{name:8}{who:8}{seconds:6.2f} s  recall {recall:.4f}  NDCG {ndcg:.4f}", flush=True
            )


def median_ms(ask: Callable[[Any], object], users: Iterable[Any]) -> float:
    times = []
    for user in users:
        started = time.perf_counter()
        ask(user)
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1e3


def over_http(model: Path, users: list[Any]) -> float:
    command = [*MANYHOT, "serve", model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r"127\.0\.0\.1:(\d+)", line) for line in server.stderr or ())
            connection = http.client.HTTPConnection("127.0.0.1", int(next(filter(None, found))[1]))

            def ask(user: Any) -> None:
                connection.request("POST", "/recommend", json.dumps({"user": user, "top_k": TOP}))
                assert json.load(connection.getresponse())["items"]

            return median_ms(ask, users)
        finally:
            server.terminate()


def time_lists(name: str, model: Path, users: pd.Series) -> None:
    import manyhot as mh

    asked = users.drop_duplicates().sample(REQUESTS, random_state=0).tolist()
    loaded = mh.Recommender.load(model)
    here = median_ms(lambda user: loaded.recommend(user, k=TOP), asked)
    served = over_http(model, asked)
    seconds, _ = process(*MANYHOT, "recommend", model, "--out", model.parent / "lists.csv")
    everyone = (
        f"{users.nunique():,} lists in {seconds:.2f} s, {users.nunique() / seconds:,.0f} a second"
    )
    print(f"{name:10}one list {here:.2f} ms, over HTTP {served:.2f} ms; {everyone}", flush=True)


def lists(folder: Path, scratch: Path) -> None:
    for name in ALS:
        train(log := folder / f"{name}.train.csv.gz", scratch / "model")
        time_lists(name, scratch / "model", read(log).user)


def generated(rows: int) -> pd.DataFrame:
    """An item for every 10 rows and a user for every 20, who keeps mostly to one of the genres."""
    random = np.random.default_rng(0)
    items, users = rows // 10, rows // 20
    activity = random.lognormal(size=users)
    user = random.choice(users, rows, p=activity / activity.sum())
    genres = items // 1000
    genre = np.where(random.random(rows) < 0.8, user % genres, random.integers(genres, size=rows))
    item = genre * 1000 + (1000 * random.random(rows) ** 3).astype(int)
    item[:items] = np.arange(items)
    seconds = 1_700_000_000 + np.sort(random.integers(365 * 86_400, size=rows))
    return pd.DataFrame({"user": user, "item": random.permutation(items)[item], "time": seconds})


def write_generated(rows: str, path: str) -> None:
    import pyarrow as pa
    import pyarrow.csv

    pyarrow.csv.write_csv(pa.table(generated(int(rows))), path)


def scale(scratch: Path) -> None:
    log = scratch / "log.csv"
    for rows in (1_000_000, 2_500_000, 10_000_000):
        # In a process of its own, since a child's peak memory starts at its parent's.
        process(sys.executable, __file__, "generate", rows, log)
        seconds, memory = train(log, scratch / "model")
        print(f"{rows:>11,} rows, {rows // 10:>9,} items: {seconds:5.1f} s, {memory / 1e9:.2f} GB")
    time_lists("generated", scratch / "model", pd.read_csv(log, usecols=["user"]).user)


def main(task: str, *arguments: str) -> None:
    if task in (steps := {"als": fit_als, "generate": write_generated}):
        steps[task](*arguments)
        return
    print(describe_machine())
    with tempfile.TemporaryDirectory() as scratch:
        {"peers": peers, "lists": lists, "scale": scale}[task](*map(Path, (*arguments, scratch)))


if __name__ == "__main__":
    main(*sys.argv[1:])

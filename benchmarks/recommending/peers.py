"""The recommender beside implicit's ALS: whole processes, recall and NDCG."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.common.processes import MANYHOT, in_turns, manyhot, run
from benchmarks.common.public_sets import files_of
from benchmarks.common.table import Table, time_text
from benchmarks.common.timing import OURS
from benchmarks.recommending._lists import TOP, read, train

# Factors, regularization and alpha: the best found, on rows held out of the training file.
ALS = {"gowalla": (256, 30, 30), "beauty": (256, 300, 150), "retail": (512, 30, 6)}
ROUNDS = 3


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


def compare(name: str, table: Table, scratch: Path) -> None:
    log, later = files_of(name, "positives")
    ours, theirs, listed = scratch / "model", scratch / "als.npz", scratch / "lists.csv"
    als = sys.executable, "-m", __spec__.name, "--fit-als", name, log, theirs
    # implicit advises one thread for OpenBLAS.
    contenders = {
        OURS: partial(train, log, ours),
        "ALS": partial(run, als, OPENBLAS_NUM_THREADS="1"),
    }
    runs = in_turns(contenders, ROUNDS)
    run([*MANYHOT, "recommend", ours, "--top", TOP, "--out", listed])
    lists = {
        OURS: pd.read_csv(listed, dtype={"item": str}),
        "ALS": als_lists(theirs, log, manyhot("inspect", ours)["repeats"]),
    }
    for who, done in runs.items():
        recall, ndcg = judge(lists[who], read(later))
        table.row(name, who, time_text(done.seconds), f"{recall:.4f}", f"{ndcg:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit-als", nargs=3, help=argparse.SUPPRESS)
    if arguments := parser.parse_args().fit_als:
        fit_als(*arguments)
        return
    table = Table("Log", "Model", "Time", f"Recall at {TOP}", f"NDCG at {TOP}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in ALS:
            compare(name, table, Path(scratch))


if __name__ == "__main__":
    main()

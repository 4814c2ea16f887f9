"""The stack beside its peers, all on their defaults.

    python benchmarks/stack.py quality FOLDER       # loss and time, beside CatBoost and `linear`
    python benchmarks/stack.py candidates FOLDER    # scoring 100 candidates, beside `deepfm`
    python benchmarks/stack.py long FOLDER          # 5 million generated rows, beside `linear`

For the first two, FOLDER holds NAME.train.* and NAME.test.* for each set. For the last, it is that
of train_speed.py. Our time is that of the whole process, and CatBoost's that of `fit` alone.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from command import manyhot
from timing import describe_machine, measure
from train_speed import MANYHOT, generate, run

if TYPE_CHECKING:
    import pandas as pd

LABELS = {
    "criteo": "label",
    "avazu": "click",
    "employee": "ACTION",
    **dict.fromkeys(("adult", "movielens", "census", "answers", "flights"), "label"),
}
# CatBoost is told which columns are amounts, and gets the hour and weekday of a time.
AMOUNTS = {
    "criteo": " ".join(f"I{number}" for number in range(1, 14)),
    "adult": "age fnlwgt education_num capital_gain capital_loss hours_per_week",
    "census": "age hourly_wage capital_gains capital_losses dividends employer_size weeks_worked",
    "answers": "step",
    "flights": "distance",
}
CANDIDATES = 100
LONG_ROWS = 5_000_000
ROUNDS = 3


class Result(NamedTuple):
    loss: float
    seconds: float
    cpu_seconds: float


def cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def files_of(folder: Path, name: str) -> list[Path]:
    return [next(folder.glob(f"{name}.{part}.*")) for part in ("train", "test")]


def read_frame(path: Path) -> "pd.DataFrame":
    import pandas as pd

    separator = "\t" if ".tsv" in path.suffixes else ","
    return pd.read_csv(path, sep=separator, dtype=str, keep_default_na=False)


def catboost(folder: Path, name: str) -> Result:
    import pandas as pd
    from catboost import CatBoostClassifier
    from sklearn.metrics import log_loss

    amounts = AMOUNTS.get(name, "").split()

    def read(path: Path) -> tuple[pd.DataFrame, pd.Series]:
        frame = read_frame(path).drop(columns="id", errors="ignore").astype(object)
        if "time" in frame:
            times = pd.to_datetime(frame.pop("time")).dt
            frame["hour"], frame["weekday"] = times.hour, times.day_of_week
        frame[amounts] = frame[amounts].apply(pd.to_numeric, errors="coerce")
        return frame, frame.pop(LABELS[name]).astype(int)

    (rows, labels), (test_rows, test_labels) = map(read, files_of(folder, name))
    words = [column for column in rows if column not in amounts]
    model = CatBoostClassifier(cat_features=words, verbose=False, allow_writing_files=False)
    started, cpu_before = time.perf_counter(), cpu_seconds()
    model.fit(rows, labels)
    taken = time.perf_counter() - started, cpu_seconds() - cpu_before
    return Result(log_loss(test_labels, model.predict_proba(test_rows)), *taken)


def train(folder: Path, name: str, model: str, out: Path) -> dict:
    options = "--label", LABELS[name], "--model", model, "--out", out, "--overwrite"
    return manyhot("train", files_of(folder, name)[0], *options)


def ours(folder: Path, name: str, model: str) -> Result:
    """The medians of some runs, after one that compiles the kernels."""
    with tempfile.TemporaryDirectory() as out:
        train(folder, name, model, Path(out))
        times = []
        for _ in range(ROUNDS):
            cpu_before = cpu_seconds()
            seconds = train(folder, name, model, Path(out))["process_seconds"]
            times.append((seconds, cpu_seconds() - cpu_before))
        loss = manyhot("eval", out, files_of(folder, name)[1])["log_loss"]
    return Result(loss, *map(statistics.median, zip(*times, strict=True)))


def quality(folder: Path, names: list[str], models: list[str]) -> None:
    for name in names:
        print(name)
        results: dict[str, Result] = {}
        for model in models:
            result = catboost(folder, name) if model == "catboost" else ours(folder, name, model)
            results[model] = result
            times = f"{result.seconds:7.2f} s {result.cpu_seconds:7.2f} CPU s"
            print(f"  {model:<10}{result.loss:.4f} {times}", flush=True)
        if {"stack", "catboost"} <= results.keys():
            ratio = results["catboost"].seconds / results["stack"].seconds
            print(f"  CatBoost takes {ratio:.1f} times as long as the stack")


def candidates(folder: Path, names: list[str]) -> None:
    """The context has the first half of the columns, and the candidates the rest."""
    import manyhot as mh

    for name in names:
        frame = read_frame(files_of(folder, name)[1]).drop(columns=LABELS[name])
        half = len(frame.columns) // 2
        context = frame.iloc[0, :half].to_dict()
        own = frame.iloc[:CANDIDATES, half:].to_dict("records")
        whole = frame.iloc[:CANDIDATES].to_dict("records")
        with tempfile.TemporaryDirectory() as out:
            models = {}
            for model in ("stack", "deepfm"):
                train(folder, name, model, Path(out, model))
                manyhot("export", Path(out, model), "--out", Path(out, f"{model}-export"))
                models[model] = mh.Classifier.load(Path(out, f"{model}-export"))
            for title, rows, shared in (("with a context", own, context), ("whole", whole, None)):
                calls = {
                    m: partial(x.predict_proba, rows, context=shared) for m, x in models.items()
                }
                seconds = measure(calls)
                each = "".join(f"  {m} {taken * 1e6:5.0f} us" for m, taken in seconds.items())
                print(f"{name:<10}{title:<16}{each}  {seconds['deepfm'] / seconds['stack']:.2f}")


def long(folder: Path) -> None:
    # In a process of its own, since children inherit their parent's peak memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        log = pool.submit(generate, folder, LONG_ROWS).result()["tsv"]
    with tempfile.TemporaryDirectory() as out:
        command = [*MANYHOT, "train", "--label", "label", "--out", out, "--overwrite", "--json"]
        turns = [("linear", 1), ("stack", 1)] * 2 + [("stack", 2)]
        for model, copies in turns:
            result = run([*command, "--model", model, *[log] * copies])
            summary = json.loads(result.output)
            print(
                f"{model:<8}{summary['rows']:>11,} rows {result.seconds:6.1f} s "
                f"{result.peak_bytes / 1e6:6.0f} MB {summary['ids']:>11,} IDs "
                f"progressive loss {summary['log_loss']:.4f}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=("quality", "candidates", "long"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sets", nargs="+", choices=[*LABELS], default=[*LABELS])
    models = ["linear", "stack", "catboost"]
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    options = parser.parse_args()
    print(describe_machine())
    if options.task == "quality":
        quality(options.folder, options.sets, options.models)
    elif options.task == "candidates":
        candidates(options.folder, options.sets)
    else:
        long(options.folder)


if __name__ == "__main__":
    main()

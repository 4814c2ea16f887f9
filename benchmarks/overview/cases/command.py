"""Whole processes. Vowpal Wabbit gets the same values as its own text, ready-made."""

import gzip
import http.client
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchmarks.common.processes import MANYHOT, VOWPAL_WABBIT
from benchmarks.common.server_load import serving
from benchmarks.overview.cases import Call, Case
from benchmarks.overview.cases.shop import PLAIN, shop_log
from benchmarks.training.deepfm import peer_command

LABELS = "click", "action", "bought"
VW = "VW"


def cases(large: bool, folder: Path) -> Iterator[Case]:
    frame = shop_log(200_000 if large else 1_000)

    def process(*command: object) -> Call:
        words = [str(word) for word in command]
        return lambda: subprocess.run(words, cwd=folder, check=True, capture_output=True)

    def manyhot(line: str) -> Call:
        return process(*MANYHOT, *line.split())

    def train(line: str, label: str = "click") -> Call:
        return manyhot(f"train {line} --label {label} --out new --overwrite")

    def vw(line: str) -> Call:
        return process(*VOWPAL_WABBIT, *line.split())

    _write_logs(frame, folder)
    learn = "-b 22 --ftrl --loss_function logistic -f new.vw -d"
    one_pass = vw(f"{learn} click.vw")
    yield Case("`train`, CSV", VW, train("click.csv"), one_pass)
    yield Case("`train`, Parquet", VW, train("click.parquet"), one_pass)
    yield Case("`train`, JSON Lines", VW, train("click.jsonl"), one_pass)
    yield Case("`train`, VW text", VW, train("click.vw", "label"), one_pass)
    yield Case("`train`, gzip", VW, train("click.csv.gz"), vw(f"{learn} click.vw.gz"))
    crossed = train("click.csv --cross user:seen"), vw(f"{learn} click.vw -q uh")
    yield Case("`train --cross`", "VW `-q`", *crossed)
    classes = train("action.csv --loss softmax", "action"), vw(f"{learn} action.vw --oaa 4")
    yield Case("`train --loss softmax`", "VW `--oaa`", *classes)
    counts = train("bought.csv --loss poisson", "bought")
    their_counts = vw(f"{learn.replace('logistic', 'poisson')} bought.vw")
    yield Case("`train --loss poisson`", VW, counts, their_counts)

    manyhot("train click.csv --label click --out model")()
    vw(f"{learn.replace('new.vw', 'model.vw')} click.vw")()
    again = manyhot("train click.csv --from model --again --out new --overwrite")
    yield Case("`train --from`", "VW `-i`", again, vw("-i model.vw -f new.vw -d click.vw"))
    network = vw(f"{learn} click.vw --nn 64 --inpass")
    yield Case("`train --model stack`", "VW `--nn 64`", train("click.csv --model stack"), network)
    in_torch = process(*peer_command("plain.tsv", "peer.pt", 4096, len(frame)))
    for kind in ("fm", "deepfm", "dcn", "din"):
        line = f"{'history' if kind == 'din' else 'plain'}.tsv --model {kind} --epochs 1"
        yield Case(f"`train --model {kind}`", "DeepFM in torch", train(line, "label"), in_torch)

    score = vw("-t -i model.vw -d click.vw -p scores.txt")
    for options in ("", " --explain 3", " --uncertainty"):
        predict = manyhot(f"predict model click.csv --out scores.csv{options}")
        yield Case(f"`predict{options}`", "VW `-t -p`", predict, score)
    test = vw("-t -i model.vw -d click.vw")
    yield Case("`eval`", "VW `-t`", manyhot("eval model click.csv"), test)
    ranking = manyhot("eval model click.csv --group user --at 5")
    yield Case("`eval --group --at`", "VW `-t`", ranking, test)
    listing = vw("-t -i model.vw -d /dev/null --readable_model weights.txt")
    yield Case("`inspect`", "VW `--readable_model`", manyhot("inspect model"), listing)
    copy = vw("-i model.vw -d /dev/null --predict_only_model -f new.vw")
    yield Case("`export`", "VW `-i -f`", manyhot("export model --out new --overwrite"), copy)
    yield from _requests(frame.drop(columns=[*LABELS]).head(500 if large else 1), folder / "model")


def _requests(rows: pd.DataFrame, model: Path) -> Iterator[Case]:
    body = json.dumps({"rows": rows.to_dict("records")}).encode()
    with serving(model) as server:
        connection = http.client.HTTPConnection("127.0.0.1", server.port)

        def ask(*request: object) -> None:
            connection.request(*request)
            response = connection.getresponse()
            response.read()
            assert response.status == http.HTTPStatus.OK

        def predict() -> None:
            ask("POST", "/predict", body, {"Content-Type": "application/json"})

        def baseline() -> None:
            ask("GET", "/health")
            json.loads(body)

        yield Case("`serve`, 1 or 500 rows", "`/health` and `json.loads`", predict, baseline)


def _write_logs(frame: pd.DataFrame, folder: Path) -> None:
    import polars as pl

    table = pl.from_pandas(frame)
    features = pl.format(
        "|u {} |i {} |o {} {} price:{} v{} t{} |h {} |q {}",
        *PLAIN,
        pl.col("time").str.slice(0, len("2025-03-01T00")),
        pl.col("seen").str.replace_all("|", " ", literal=True),
        "query",
    )
    for label in LABELS:
        table.drop(set(LABELS) - {label}).write_csv(folder / f"{label}.csv")
        target = pl.col(label) * 2 - 1 if label == "click" else label
        lines = table.select(pl.format("{} {}", target, features))
        lines.write_csv(folder / f"{label}.vw", include_header=False, quote_style="never")
    clicks = table.drop(LABELS[1:])
    clicks.write_parquet(folder / "click.parquet")
    clicks.write_ndjson(folder / "click.jsonl")
    for name in ("click.csv", "click.vw"):
        (folder / f"{name}.gz").write_bytes(gzip.compress((folder / name).read_bytes(), 1))
    # The deep models learn half as many rows, and only columns that their peer can read.
    half = table.head(len(table) // 2).rename({"click": "label"})
    half.select("label", *PLAIN).write_csv(folder / "plain.tsv", separator="\t")
    half.select("label", *PLAIN, "seen").write_csv(folder / "history.tsv", separator="\t")

"""Scoring 100 candidates with an export of the stack, beside one of `deepfm`.

A context has the first half of the columns, and its candidates the rest.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import manyhot as mh
from benchmarks.common.processes import manyhot
from benchmarks.common.public_sets import LABELS, files_of, read_frame
from benchmarks.common.timing import SpeedTable, measure

CANDIDATES = 100


def export_of(name: str, model: str, folder: Path) -> mh.Classifier:
    trained, export = folder / model, folder / f"{model}-export"
    manyhot("train", files_of(name)[0], "--label", LABELS[name], "--model", model, "--out", trained)
    manyhot("export", trained, "--out", export)
    return mh.Classifier.load(export)


def compare(name: str, table: SpeedTable, folder: Path) -> None:
    frame = read_frame(files_of(name)[1], dtype=str, keep_default_na=False)
    frame = frame.drop(columns=LABELS[name]).head(CANDIDATES)
    half = len(frame.columns) // 2
    requests = {
        "with a context": (frame.iloc[:, half:].to_dict("records"), frame.iloc[0, :half].to_dict()),
        "whole rows": (frame.to_dict("records"), None),
    }
    models = {model: export_of(name, model, folder) for model in ("stack", "deepfm")}
    for title, (rows, context) in requests.items():
        calls = {key: partial(x.predict_proba, rows, context=context) for key, x in models.items()}
        table.add(f"{name}, {title}", measure(calls))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=[*LABELS], default=["avazu", "movielens"])
    table = SpeedTable("Request", ours="stack")
    for name in parser.parse_args().sets:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, table, Path(folder))


if __name__ == "__main__":
    main()

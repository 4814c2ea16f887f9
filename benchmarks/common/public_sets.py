"""The public sets, each a training file and a test file, and what peers are told about them."""

from pathlib import Path

import pandas as pd

from benchmarks.common.folders import PUBLIC

LABELS = {
    "criteo": "label",
    "avazu": "click",
    "employee": "ACTION",
    **dict.fromkeys(("adult", "movielens", "census", "answers", "flights"), "label"),
}
AMOUNTS = {
    "criteo": [f"I{number}" for number in range(1, 14)],
    "adult": ["age", "fnlwgt", "education_num", "capital_gain", "capital_loss", "hours_per_week"],
    "census": ["age", "hourly_wage", "capital_gains", "capital_losses", "dividends"],
}


def files_of(name: str, folder: str = "splits") -> tuple[Path, Path]:
    found = [next((PUBLIC / folder).glob(f"{name}.{part}.*"), None) for part in ("train", "test")]
    if None in found:
        raise SystemExit(f"{PUBLIC / folder} lacks {name}.train.* or {name}.test.*; see --public")
    return tuple(found)


def read_frame(path: Path, **options: object) -> pd.DataFrame:
    return pd.read_csv(path, sep="\t" if ".tsv" in path.suffixes else ",", **options)

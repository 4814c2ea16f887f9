"""Training on generated logs of up to 10 million rows, and the lists of the largest model."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from benchmarks.common.processes import in_other_process
from benchmarks.common.table import Table, bytes_text, time_text
from benchmarks.recommending._lists import LIST_HEADINGS, time_lists, train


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


def write_generated(rows: int, path: Path) -> None:
    pyarrow.csv.write_csv(pa.table(generated(rows)), path)


def main() -> None:
    table = Table("Rows", "Items", "Time", "Peak memory")
    with tempfile.TemporaryDirectory() as folder:
        log, model = Path(folder, "log.csv"), Path(folder, "model")
        for rows in (1_000_000, 2_500_000, 10_000_000):
            in_other_process(write_generated, rows, log)
            done = train(log, model)
            costs = time_text(done.seconds), bytes_text(done.peak_bytes)
            table.row(f"{rows:,}", f"{rows // 10:,}", *costs)
        users = pd.read_csv(log, usecols=["user"]).user
        Table(*LIST_HEADINGS).row("A million items", *time_lists(model, users))


if __name__ == "__main__":
    main()

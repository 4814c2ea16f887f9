import numpy as np
from logs import as_json, write

from manyhot.checkpoint.store import read_checkpoint

DEEP = ["fm", "deepfm", "dcn"]


def table(**columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def words(prefix, numbers):
    return [f"{prefix}{number}" for number in numbers]


def paired_rows(count, seed=0):
    """The label follows whether `a` and `b` have the same parity, so neither tells alone."""
    random = np.random.default_rng(seed)
    a, b, c = random.integers(8, size=(3, count))
    click = random.logistic(size=count) < np.where((a + b) % 2, 2.5, -2.5)
    return table(click=click.astype(int), a=words("a", a), c=words("c", c), b=words("b", b))


def history_rows(count, seed=0, items=12):
    """Items come in pairs. The label says which of the candidate's pair is in the history."""
    random = np.random.default_rng(seed)
    rows = []
    for _ in range(count):
        past = random.permutation(items // 2)[: random.integers(1, 5)]
        past = 2 * past + random.integers(2, size=len(past))
        match = random.choice(past)
        item = match // 2 * 2 + random.integers(2)
        rows.append(
            {
                "click": int(match % 2),
                "site": f"s{random.integers(3)}",
                "item": item,
                "seen": "|".join(map(str, past)),
            }
        )
    return rows


def train(folder, rows, *options, name="model"):
    """The summary. The log is NAME.csv in `folder`, and the model NAME.

    A later day's log is named otherwise, since a learned file may not be rewritten.
    """
    day = f"-{len([*folder.glob(f'{name}*.csv')])}" if "--from" in options else ""
    log = write(folder / f"{name}{day}.csv", rows)
    return as_json("train", log, "--label", "click", "--out", folder / name, *options)


def scores(folder, rows, name="model"):
    return as_json("eval", folder / name, write(folder / "test.csv", rows))


def state(model):
    with read_checkpoint(model) as checkpoint:
        return checkpoint.state


def saved(model, group, column):
    with read_checkpoint(model) as checkpoint:
        return np.concatenate([part[column] for part in checkpoint.parts(group) if column in part])

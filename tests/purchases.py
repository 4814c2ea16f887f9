"""Small generated logs of positives."""

import csv
import io
import json

import numpy as np
from logs import command

GROUPS, GROUP_SIZE = 10, 30


def purchases(users=400, seed=0, first_user=0, first_time=1_700_000_000):
    """Each user buys from one group of items, named as `3-17`, and nothing twice."""
    random = np.random.default_rng(seed)
    chances = 1 / np.arange(3, GROUP_SIZE + 3)
    rows = []
    for user in range(first_user, first_user + users):
        items = random.choice(GROUP_SIZE, random.integers(3, 12), False, chances / chances.sum())
        times = first_time + 3600 * np.sort(random.integers(100, size=len(items)))
        rows += [
            {"user": f"u{user}", "item": f"{user % GROUPS}-{item}", "time": int(time)}
            for item, time in zip(items, times, strict=True)
        ]
    return rows


def run(*arguments):
    status, out, error = command(*arguments)
    assert status == 0, error
    return json.loads(out) if "--json" in arguments else out


def refusal(*arguments):
    status, _, error = command(*arguments)
    assert status == 1
    return error


def train(log, out, *more):
    return run("train", log, "--recommend", "item", "--for", "user", "--out", out, "--json", *more)


def lists_of(*arguments):
    """Each user's items, from `manyhot recommend`."""
    lists = {}
    for row in csv.DictReader(io.StringIO(run("recommend", *arguments), newline="")):
        lists.setdefault(row["user"], []).append(row["item"])
        assert int(row["rank"]) == len(lists[row["user"]])
    return lists

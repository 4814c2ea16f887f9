"""Small generated logs, and the command run in this process."""

import contextlib
import csv
import io
import json

import numpy as np

from manyhot.cli import run
from manyhot.data.batch import Batch
from manyhot.data.log import Log
from manyhot.data.options import InputOptions
from manyhot.models.losses import loss_of
from manyhot.training.fit import fit
from manyhot.training.job import Job
from manyhot.training.options import TrainOptions
from manyhot.training.start import StartingModel


def click_rows(count=2000, seed=0):
    random, world = np.random.default_rng(seed), np.random.default_rng(99)
    user_effects, site_effects = world.normal(size=60), world.normal(size=4)
    rows = []
    for _ in range(count):
        user, site = int(random.integers(60)), int(random.integers(4))
        price = round(float(random.lognormal(2, 0.7)), 2)
        logit = user_effects[user] + site_effects[site] - np.log(price) + 1.5
        rows.append(
            {
                "click": int(random.logistic() < logit),
                "user": 2**62 + user,
                "site": ["news", "café", "a b", ""][site],
                "price": price,
                "visits": int(random.geometric(0.2)),
            }
        )
    return rows


def csv_text(rows, **dialect):
    out = io.StringIO()
    lines = [rows[0].keys(), *(row.values() for row in rows)]
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows(lines)
    return out.getvalue()


def write(path, content):
    content = csv_text(content) if isinstance(content, list) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def command(*arguments):
    """The exit status, standard output and standard error."""
    out, error = io.TextIOWrapper(io.BytesIO(), "utf-8", newline=""), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(error):
        status = run([*map(str, arguments)])
    out.flush()
    return status, out.buffer.getvalue().decode(), error.getvalue()


def printed(*arguments):
    status, out, error = command(*arguments)
    assert (status, error) == (0, "")
    return out


def as_json(*arguments):
    return json.loads(printed(*arguments, "--json"))


def refusal(*arguments):
    status, _, error = command(*arguments)
    assert status != 0
    assert error.startswith("manyhot: ")
    assert error.count("\n") == 1
    return error


def predictions(model, *arguments):
    """A column for each output, if there are several."""
    lines = printed("predict", model, *arguments).split()
    found = np.array([line.split(",") for line in lines[1:]], float)
    return found if "," in lines[0] else found.ravel()


def read(*paths, text=None, **declared):
    """The schema and all examples of a log."""
    log = Log(paths, InputOptions(**text or {}), threads=1)
    start = StartingModel(Job(log, TrainOptions(**declared)))
    schema = start.schema
    pairs = log.read(schema, loss_of(schema).label_reader(schema))
    return schema, Batch.join([batch for _, batch in pairs])


def fitted(path, start=None, *, partial=False, classes=None, **options):
    """A model in memory, and its summary."""
    job = Job(Log([path]), TrainOptions(**options), partial=partial, classes=classes)
    return fit(StartingModel(job, start))


def assert_same_examples(first, second):
    for name, array in vars(first).items():
        np.testing.assert_array_equal(getattr(second, name), array, err_msg=name)


def features(batch, row, field=None):
    """One example's (ID, value) pairs."""
    one = batch.slice(row, row + 1)
    triples = zip(one.fields.tolist(), one.ids.tolist(), one.values.tolist(), strict=True)
    return [(id_, value) for own, id_, value in triples if field in (None, own)]

"""The time of one list of 20, in Python and over HTTP, and of lists for all users."""

import tempfile
from pathlib import Path

from benchmarks.common.public_sets import files_of
from benchmarks.common.table import Table
from benchmarks.recommending._lists import LIST_HEADINGS, SETS, read, time_lists, train


def main() -> None:
    table = Table(*LIST_HEADINGS)
    with tempfile.TemporaryDirectory() as folder:
        for name in SETS:
            log, model = files_of(name, "positives")[0], Path(folder, "model")
            train(log, model)
            table.row(name, *time_lists(model, read(log).user))


if __name__ == "__main__":
    main()

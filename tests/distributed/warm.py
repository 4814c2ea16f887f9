"""Imported by the server that ranks fork from, so that none has to load the common kernels."""

import gc
import tempfile
from pathlib import Path

from distributed.models import build, train
from logs import click_rows, printed, write

import manyhot as mh

with tempfile.TemporaryDirectory() as name:
    folder, trained = Path(name), train(*build("Adam"), range(1))
    mh.save(folder / "library", *trained)
    mh.load(folder / "library", *trained)
    log = write(folder / "log.csv", click_rows(120))
    printed(
        "train", log, "--label", "click", "--out", folder / "fm", "--model", "fm", "--epochs", 2
    )
gc.collect()
gc.freeze()

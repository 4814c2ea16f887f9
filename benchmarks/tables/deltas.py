"""A delta of 1% of a table, against a full `mh.save` of its weights. Both are synced to disk."""

import argparse
import os
import tempfile
from pathlib import Path

import safetensors.torch
import torch

import manyhot as mh
from benchmarks.common.folders import GENERATED
from benchmarks.common.ids import SCATTER
from benchmarks.common.table import Table, bytes_text, time_text
from benchmarks.common.timing import measure

WIDTH, BATCH = 64, 100_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    layer = mh.nn.DynamicEmbedding(WIDTH)
    optimizer = mh.optim.RowwiseAdagrad(layer.parameters())
    ids = torch.arange(options.rows) * SCATTER
    for piece in ids.split(BATCH):
        layer(piece)
    optimizer.step()
    since = layer.table.step
    layer(ids[torch.randperm(len(ids))[: len(ids) // 100]]).sum().backward()
    optimizer.step()

    with tempfile.TemporaryDirectory(dir=GENERATED) as name:
        delta, whole = Path(name, "delta.safetensors"), Path(name, "whole")

        def save_delta() -> None:
            safetensors.torch.save_file(layer.table.changes(since), delta)
            with delta.open("rb") as file:
                os.fsync(file)

        calls = {"delta": save_delta, "full save": lambda: mh.save(whole, layer)}
        seconds = measure(calls, rounds=options.rounds)
        files = {"delta": [delta], "full save": whole.iterdir()}
        table = Table("Saved", "Time", "Size")
        for kind, paths in files.items():
            size = sum(path.stat().st_size for path in paths)
            table.row(kind, time_text(seconds[kind]), bytes_text(size))


if __name__ == "__main__":
    main()

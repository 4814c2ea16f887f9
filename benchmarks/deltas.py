"""A delta of 1% of a table, against a full `mh.save` of its weights. Both are synced to disk."""

import argparse
import os
import tempfile
from pathlib import Path

import safetensors.torch
import torch
from table_growth import BATCH, SCATTER
from timing import describe_machine, measure, report

import manyhot as mh

WIDTH = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--folder", type=Path, help="on the disk to be measured")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{describe_machine()}, {options.rows:,} rows of width {WIDTH}")
    layer = mh.nn.DynamicEmbedding(WIDTH)
    optimizer = mh.optim.RowwiseAdagrad(layer.parameters())
    ids = torch.arange(options.rows) * SCATTER
    for piece in ids.split(BATCH):
        layer(piece)
    optimizer.step()
    since = layer.table.step
    layer(ids[torch.randperm(len(ids))[: len(ids) // 100]]).sum().backward()
    optimizer.step()

    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        delta, whole = Path(name, "delta.safetensors"), Path(name, "whole")

        def save_delta() -> None:
            safetensors.torch.save_file(layer.table.changes(since), delta)
            with delta.open("rb") as file:
                os.fsync(file)

        calls = {"delta": save_delta, "full save": lambda: mh.save(whole, layer)}
        report("Time", measure(calls, rounds=options.rounds), ours="delta")
        small = delta.stat().st_size
        large = sum(path.stat().st_size for path in whole.iterdir())
        print(f"Bytes: {small / 1e6:.1f} MB against {large / 1e6:.0f} MB, or {small / large:.2%}")


if __name__ == "__main__":
    main()

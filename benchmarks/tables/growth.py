"""Time and memory per ID as one table grows to 1, 10 and 100 million IDs.

Rows are narrow by default, so that the last size fits in 8 GB.
"""

import argparse
import time

import torch

import manyhot as mh
from benchmarks.common.ids import SCATTER
from benchmarks.common.memory import status_bytes
from benchmarks.common.table import Table

BATCH = 100_000


def seconds_to_train(
    layer: torch.nn.Module, optimizer: torch.optim.Optimizer, numbers: torch.Tensor
) -> float:
    ids, grad = numbers * SCATTER, torch.ones(len(numbers), layer.embedding_dim)
    started = time.perf_counter()
    layer(ids).backward(grad)
    optimizer.step()
    optimizer.zero_grad()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", nargs="+", type=int, default=[1, 10, 100])
    parser.add_argument("--width", type=int, default=1)
    options = parser.parse_args()
    layer = mh.nn.DynamicEmbedding(options.width)
    optimizer, table = mh.optim.Adagrad(layer.parameters()), layer.table
    for _ in range(3):
        seconds_to_train(layer, optimizer, torch.arange(BATCH))
    table.remove(table.ids())
    base, growing, row_bytes = status_bytes("VmRSS"), 0.0, 8 * options.width

    results = Table(
        "IDs", "New, ns", "Known, ns", "Bytes beyond the row", "Resident", "At the peak"
    )
    for size in (millions * 10**6 for millions in sorted(options.millions)):
        for start in range(len(table), size, BATCH):
            growing += seconds_to_train(layer, optimizer, torch.arange(start, start + BATCH))
        known = sorted(
            seconds_to_train(layer, optimizer, torch.randint(size, (BATCH,))) for _ in range(21)
        )[10]
        held = table.nbytes, status_bytes("VmRSS") - base, status_bytes("VmHWM") - base
        beyond = [f"{total / size - row_bytes:.0f}" for total in held]
        times = f"{growing / size * 1e9:.0f}", f"{known / BATCH * 1e9:.0f}"
        results.row(f"{size:,}", *times, *beyond)
    del layer, optimizer, table

    waiting, costs = mh.nn.DynamicEmbedding(1024, entry=mh.CountFilterEntry(2)), []
    for numbers in torch.arange(2_000_000).split(2000):
        waiting(numbers * SCATTER)
        costs.append(waiting.table.nbytes / waiting.table.waiting)
    print(f"\nA waiting ID of width 1,024 takes {min(costs):.1f} to {max(costs):.1f} bytes")


if __name__ == "__main__":
    main()

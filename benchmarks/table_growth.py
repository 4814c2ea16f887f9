"""Time and memory per ID as one table grows to 1, 10 and 100 million IDs. Needs Linux.

Rows are narrow by default, so that the last size fits in 8 GB.
"""

import argparse
import re
import time
from pathlib import Path

import torch
from timing import describe_machine

import manyhot as mh

BATCH = 100_000
# Multiplying by an odd number scatters IDs over all 64 bits and keeps them distinct.
SCATTER = 0x2545F4914F6CDD1D


def status(name: str) -> int:
    return int(re.findall(name + r":\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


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
    print(f"{describe_machine()}, {torch.get_num_threads()} threads, width {options.width}")
    layer = mh.nn.DynamicEmbedding(options.width)
    optimizer, table = mh.optim.Adagrad(layer.parameters()), layer.table
    for _ in range(3):
        seconds_to_train(layer, optimizer, torch.arange(BATCH))
    table.remove(table.ids())
    base, growing, row_bytes = status("VmRSS"), 0.0, 8 * options.width

    print("       IDs  ns new  ns known  bytes beyond the row: nbytes  resident  peak")
    for size in (millions * 10**6 for millions in sorted(options.millions)):
        for start in range(len(table), size, BATCH):
            growing += seconds_to_train(layer, optimizer, torch.arange(start, start + BATCH))
        known = sorted(
            seconds_to_train(layer, optimizer, torch.randint(size, (BATCH,))) for _ in range(21)
        )[10]
        held = table.nbytes, status("VmRSS") - base, status("VmHWM") - base
        reported, resident, peak = (x / size - row_bytes for x in held)
        print(
            f"{size:>11,} {growing / size * 1e9:6.0f} {known / BATCH * 1e9:9.0f}"
            f" {reported:29.1f} {resident:9.1f} {peak:5.1f}",
            flush=True,
        )
    del layer, optimizer, table

    waiting, costs = mh.nn.DynamicEmbedding(1024, entry=mh.CountFilterEntry(2)), []
    for numbers in torch.arange(2_000_000).split(2000):
        waiting(numbers * SCATTER)
        costs.append(waiting.table.nbytes / waiting.table.waiting)
    print(f"A waiting ID of width 1,024 takes {min(costs):.1f} to {max(costs):.1f} bytes")


if __name__ == "__main__":
    main()

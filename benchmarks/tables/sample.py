"""`table.sample(256)` between the steps of a table of 3 million rows, against those steps.

Times are means, so they include each new listing of the rows.
"""

import argparse
import time

import torch

import manyhot as mh
from benchmarks.common.table import Table, time_text

WIDTH, IDS_PER_STEP, DRAWS = 16, 1280, 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=3_000_000)
    parser.add_argument("--steps", type=int, default=6000)
    options = parser.parse_args()
    layer = mh.nn.DynamicEmbedding(WIDTH)
    optimizer = mh.optim.Adagrad(layer.parameters())
    ids = torch.randint(2**62, (options.rows,))

    def step(batch: torch.Tensor) -> None:
        optimizer.zero_grad()
        layer(batch).sum().backward()
        optimizer.step()

    step(ids)
    seconds = []
    for _ in range(options.steps):
        batch = ids[torch.randint(len(ids), (IDS_PER_STEP,))]
        started = time.perf_counter()
        step(batch)
        stepped = time.perf_counter()
        layer.table.sample(DRAWS)
        seconds.append((stepped - started, time.perf_counter() - stepped))
    table = Table("Call", "Mean", "Median", "Longest")
    for name, times in zip(("A step", "A sample"), torch.tensor(seconds).T, strict=True):
        table.row(name, *(time_text(float(x)) for x in (times.mean(), times.median(), times.max())))


if __name__ == "__main__":
    main()

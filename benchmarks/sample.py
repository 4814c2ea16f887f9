"""`table.sample(256)` between the steps of a table of 3 million rows, against those steps.

Times are means, so they include each new listing of the rows.
"""

import argparse
import time

import torch
from timing import describe_machine

import manyhot as mh

WIDTH, IDS_PER_STEP, DRAWS = 16, 1280, 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=3_000_000)
    parser.add_argument("--steps", type=int, default=6000)
    options = parser.parse_args()
    print(f"{describe_machine()}, {torch.get_num_threads()} threads, {options.rows:,} rows")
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
    steps, samples = torch.tensor(seconds).T * 1e3
    print(f"a step {steps.mean():.3f} ms, and a sample {samples.mean():.3f} ms")
    print(f"the median sample {samples.median():.3f} ms, and the longest {samples.max():.0f} ms")


if __name__ == "__main__":
    main()

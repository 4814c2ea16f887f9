"""DeepFM from file to saved model, beside the same network on `nn.Embedding` with dense Adam.

    python benchmarks/deepfm_speed.py FOLDER

FOLDER takes the generated logs, which later runs reuse. Times are of whole processes. The peer
works as DeepCTR-Torch does, with a vocabulary pass and then Adam over every row of the tables at
every step. It gets quicker parts: Arrow's reader, one table for all columns and fused Adam. It runs
at that library's batch size of 256, and at larger ones. Its steps all cost the same, so by default
only the first few hundred are run, and the time of the others is added at their mean.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from command import manyhot
from timing import describe_machine

DIM = 8


def train_peer(log: Path, out: Path, batch_size: int, most_steps: int) -> float:
    """Returns the seconds that the steps left out would take."""
    import numpy as np
    import pandas as pd
    import torch
    from torch import nn

    frame = pd.read_csv(log, sep="\t", engine="pyarrow")
    labels = torch.tensor(frame.pop("label").to_numpy(np.float32))
    columns, size = [], 0
    for name in frame:
        codes, vocabulary = pd.factorize(frame[name], use_na_sentinel=False)
        columns.append(codes + size)
        size += len(vocabulary)
    ids, fields = torch.from_numpy(np.stack(columns, 1)), len(columns)

    wide, embeddings = nn.Embedding(size, 1), nn.Embedding(size, DIM)
    nn.init.zeros_(wide.weight)
    nn.init.normal_(embeddings.weight, std=0.01)
    hidden = nn.Linear(fields * DIM, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU()
    head = nn.Sequential(*hidden, nn.Linear(32, 1))
    model = nn.ModuleList([wide, embeddings, head])
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    steps, ends = torch.randperm(len(ids)).split(batch_size), []
    for rows in steps[:most_steps]:
        vectors = embeddings(batch := ids[rows])
        pairs = vectors.sum(1).square().sum(1) - vectors.square().sum((1, 2))
        logits = wide(batch).sum((1, 2)) + pairs * 2 / fields + head(vectors.flatten(1))[:, 0]
        nn.functional.binary_cross_entropy_with_logits(logits, labels[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
    torch.save(model.state_dict(), out)
    return (len(steps) - len(ends)) * (ends[-1] - ends[0]) / max(len(ends) - 1, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--peer-batches", type=int, nargs="*", default=[256, 1024, 4096])
    parser.add_argument("--peer-steps", type=int, default=250)
    parser.add_argument("--as-peer", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        sizes = *options.peer_batches, options.peer_steps
        return print(train_peer(options.as_peer, options.folder / "peer.pt", *sizes))

    from criteo_log import write_logs

    log = write_logs(options.folder, options.rows)["tsv"]
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        ours = (
            "--label",
            "label",
            "--model",
            "deepfm",
            "--out",
            Path(folder, "model"),
            "--overwrite",
        )
        # This compiles the kernels.
        manyhot("train", write_logs(options.folder, 1000)["tsv"], *ours)
        one_pass = manyhot("train", log, *ours, "--epochs", 1)["process_seconds"]

        def show(name: str, seconds: float) -> None:
            figures = f"{seconds:6.1f} s {options.rows / seconds:9,.0f} rows/s"
            print(f"{name:<48}{figures} {seconds / one_pass:5.1f} times", flush=True)

        show("manyhot, one pass", one_pass)
        show(
            "manyhot, defaults (crosses, early stopping)",
            manyhot("train", log, *ours)["process_seconds"],
        )
        for size in options.peer_batches:
            started = time.perf_counter()
            peer = __file__, folder, "--as-peer", log, "--peer-batches", str(size)
            steps = "--peer-steps", str(options.peer_steps)
            rest = float(subprocess.check_output([sys.executable, *peer, *steps]))
            name = f"dense Adam, batches of {size}" + ", projected" * (rest > 0)
            show(name, time.perf_counter() - started + rest)


if __name__ == "__main__":
    main()

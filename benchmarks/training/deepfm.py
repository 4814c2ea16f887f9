"""DeepFM from file to saved model, beside the same network on `nn.Embedding` with dense Adam.

Times are of whole processes. The peer works as DeepCTR-Torch does, with a vocabulary pass and then
Adam over every row of the tables at every step. It gets quicker parts: Arrow's reader, one table
for all columns and fused Adam. It gains from batches far above that library's 256. Its steps all
cost the same, so only the first are run, and the time of the others is added at their mean.
"""

import argparse
import sys
import time
from pathlib import Path

from benchmarks.common.folders import GENERATED
from benchmarks.common.processes import manyhot, run
from benchmarks.common.table import Table, ratio_text, time_text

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


def peer_command(log: object, out: object, batch_size: int, most_steps: int) -> list[object]:
    """The process prints the seconds that the steps left out would take."""
    return [sys.executable, "-m", __spec__.name, "--as-peer", log, out, batch_size, most_steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--peer-batch", type=int, default=4096)
    parser.add_argument("--peer-steps", type=int, default=60)
    parser.add_argument("--as-peer", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        log, out, *sizes = options.as_peer
        print(train_peer(Path(log), Path(out), *map(int, sizes)))
        return

    # Imported here, since the peer's process should load nothing that it does not need.
    from benchmarks.common.criteo_log import write_logs

    log = write_logs(options.rows)["tsv"]
    ours = "--label", "label", "--model", "deepfm", "--out", GENERATED / "model", "--overwrite"
    manyhot("train", write_logs(1000)["tsv"], *ours)  # This compiles the kernels.
    one_pass = manyhot("train", log, *ours, "--epochs", 1)["process_seconds"]
    defaults = manyhot("train", log, *ours)["process_seconds"]
    peer = run(peer_command(log, GENERATED / "peer.pt", options.peer_batch, options.peer_steps))
    times = {
        "manyhot, one pass": one_pass,
        "manyhot, defaults": defaults,
        "dense Adam, one pass": peer.seconds + float(peer.output),
    }
    table = Table("Training", "Time", "Rows a second", "Time over ours")
    for name, seconds in times.items():
        rate = f"{options.rows / seconds:,.0f}"
        table.row(name, time_text(seconds), rate, ratio_text(seconds / one_pass))


if __name__ == "__main__":
    main()

"""`manyhot train` on two ranks, beside one process with one thread: loss, shares and time.

    python benchmarks/train_ranks.py FOLDER SETS

FOLDER takes the generated logs. SETS holds answers.train.* and answers.test.*.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from command import manyhot
from criteo_log import write_logs
from timing import describe_machine
from train_speed import MANYHOT, run

TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
WIDE_ROWS, WIDE_COLUMNS, WIDE_VALUES = 120_000, 300, 50


def write_wide(folder: Path) -> tuple[Path, Path]:
    random = np.random.default_rng(0)
    values = np.minimum(random.zipf(1.5, (WIDE_ROWS, WIDE_COLUMNS)), WIDE_VALUES) - 1
    effects = random.normal(0, 0.1, (WIDE_COLUMNS, WIDE_VALUES))
    logits = effects[np.arange(WIDE_COLUMNS), values].sum(1)
    frame = pd.DataFrame(values).add_prefix("c")
    frame["label"] = (random.logistic(size=WIDE_ROWS) < logits - logits.mean() - 1).astype(int)
    paths = folder / "wide.train.csv", folder / "wide.test.csv"
    cut = WIDE_ROWS * 5 // 6
    frame[:cut].to_csv(paths[0], index=False)
    frame[cut:].to_csv(paths[1], index=False)
    return paths


def compare(name: str, train: Path, test: Path | None, model: Path) -> None:
    """Without a `test` file, the loss is the progressive one."""
    launchers = {"one": MANYHOT, "two": [sys.executable, *TORCHRUN.split(), "-m", "manyhot"]}
    for ranks, launcher in launchers.items():
        shutil.rmtree(model, ignore_errors=True)
        options = "--label", "label", "--threads", "1", "--json", "--out", model
        done = run(
            [*launcher, "train", train, *options], GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"
        )
        summary = json.loads(done.output)
        loss = (manyhot("eval", model, test) if test else summary)["log_loss"]
        shards = json.loads((model / "manifest.json").read_text())["state"]["learner"]["shards"]
        shares = " ".join(f"{ids / summary['ids']:.3f}" for ids, _ in shards)
        print(
            f"{name:<12}{ranks}: loss {loss:.4f}, process {done.seconds:5.1f} s, "
            f"training alone {summary['seconds']:5.1f} s, shares of the IDs {shares}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sets", type=Path)
    parser.add_argument("--rows", type=int, default=5_000_000)
    options = parser.parse_args()
    model = options.folder / "model"
    print(describe_machine())
    answers = [next(options.sets.glob(f"answers.{part}.*")) for part in ("train", "test")]
    compare("answers", *answers, model)
    compare("300 columns", *write_wide(options.folder), model)
    compare("generated", write_logs(options.folder, options.rows)["tsv"], None, model)


if __name__ == "__main__":
    main()

"""Test log loss against memory on the generated Criteo-shaped log, for each way to save memory.

    python benchmarks/loss_and_memory.py FOLDER

FOLDER takes the generated logs, which later runs reuse. Every model makes one pass.
"""

import argparse
import tempfile
from pathlib import Path

from command import manyhot, train_and_test
from criteo_log import write_logs

SAVINGS = [
    "",
    "--entry count_filter_entry:2",
    "--entry count_filter_entry:10",
    "--entry probability_entry:0.1",
    "--l1 2",
]
HASHED = ["--hashed-weights 1000000", "--hashed-weights 100000"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--models", nargs="+", default=["linear", "deepfm"])
    parser.add_argument("--savings", nargs="+", default=SAVINGS + HASHED, help="options to try")
    options = parser.parse_args()
    train = write_logs(options.folder, options.rows)["tsv"]
    test = write_logs(options.folder, 200_000, seed=1)["tsv"]
    print(f"{'':<40}{'log loss':>9}{'non-zero':>11}{'training':>11}{'export':>11}")
    for kind in options.models:
        for saving in options.savings:
            if kind == "linear" and "--hashed-weights" in saving:
                continue
            with tempfile.TemporaryDirectory() as folder:
                model, export = Path(folder, "model"), Path(folder, "export")
                given = "--label", "label", "--model", kind, "--epochs", 1, *saving.split()
                summary, scores = train_and_test(train, test, model, *given)
                manyhot("export", model, "--out", export)
                exported = sum(path.stat().st_size for path in export.iterdir())
            print(
                f"{kind + ' ' + saving:<40}{scores['log_loss']:9.4f}"
                f"{summary['nonzero_weights']:11,}"
                f"{summary['memory_bytes'] / 1e6:8.1f} MB{exported / 1e6:8.1f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()

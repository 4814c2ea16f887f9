"""Test log loss against memory on the generated Criteo-shaped log, for each way to save memory.

Every model makes one pass.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.common.criteo_log import write_logs
from benchmarks.common.processes import manyhot, train_and_test
from benchmarks.common.table import Table, bytes_text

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
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--models", nargs="+", default=["linear", "deepfm"])
    parser.add_argument("--savings", nargs="+", default=SAVINGS + HASHED, help="options to try")
    options = parser.parse_args()
    train = write_logs(options.rows)["tsv"]
    test = write_logs(200_000, seed=1)["tsv"]
    table = Table("Model", "Log loss", "Non-zero weights", "Training", "Export")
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
            loss, weights = f"{scores['log_loss']:.4f}", f"{summary['nonzero_weights']:,}"
            sizes = bytes_text(summary["memory_bytes"]), bytes_text(exported)
            table.row(f"{kind} {saving}", loss, weights, *sizes)


if __name__ == "__main__":
    main()

"""What smaller exports of a deep model save in size, and cost in test log loss."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.common.processes import manyhot
from benchmarks.common.public_sets import LABELS, files_of
from benchmarks.common.table import Table, bytes_text

SETS = LABELS | {"history": "label"}
TYPES = {"float32": [], "float16": ["--float16"], "int8": ["--int8"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=[*SETS], default=[*SETS])
    parser.add_argument("--model", default="deepfm")
    options = parser.parse_args()
    headings = [f"{dtype}: {what}" for dtype in TYPES for what in ("change", "size")]
    table = Table("Set", "Log loss", *headings)
    for name in options.sets:
        train, test = files_of(name)
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder, "model")
            manyhot("train", train, "--label", SETS[name], "--model", options.model, "--out", model)
            loss = manyhot("eval", model, test)["log_loss"]
            cells = [f"{loss:.4f}"]
            for dtype, flags in TYPES.items():
                size = manyhot("export", model, "--out", Path(folder, dtype), *flags)["bytes"]
                change = manyhot("eval", Path(folder, dtype), test)["log_loss"] - loss
                cells += f"{change:+.6f}", bytes_text(size)
        table.row(name, *cells)


if __name__ == "__main__":
    main()

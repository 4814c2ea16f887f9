"""What smaller exports of a deep model save in size, and cost in test log loss.

    python benchmarks/export_quality.py FOLDER

FOLDER holds NAME.train.* and NAME.test.* for each set.
"""

import argparse
import tempfile
from pathlib import Path

from command import manyhot
from train_quality import LABELS

SETS = dict.fromkeys(("census", "answers", "flights", "history"), "label") | LABELS
TYPES = {"float32": [], "float16": ["--float16"], "int8": ["--int8"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sets", nargs="+", choices=[*SETS], default=[*SETS])
    parser.add_argument("--model", default="deepfm")
    options = parser.parse_args()
    for name in options.sets:
        train, test = (next(options.folder.glob(f"{name}.{part}.*")) for part in ("train", "test"))
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder, "model")
            manyhot("train", train, "--label", SETS[name], "--model", options.model, "--out", model)
            loss = manyhot("eval", model, test)["log_loss"]
            line = f"{name:<10} {loss:.4f}"
            for dtype, flags in TYPES.items():
                size = manyhot("export", model, "--out", Path(folder, dtype), *flags)["bytes"]
                change = manyhot("eval", Path(folder, dtype), test)["log_loss"] - loss
                line += f"   {dtype} {change:+.6f} {size / 1e6:5.2f} MB"
        print(line, flush=True)


if __name__ == "__main__":
    main()

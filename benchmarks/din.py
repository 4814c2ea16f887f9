"""Test log loss of `din` beside mean pooling and the linear model.

    python benchmarks/din.py [FOLDER]

FOLDER holds history.train.* and history.test.*. In the generated log, each item has a hidden kind
and quality. The label follows the quality of the one item in the history that is of the
candidate's kind.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from command import train_and_test

KINDS, ITEMS_PER_KIND, MOST_SEEN, STRENGTH = 30, 10, 15, 2.5
CONTENDERS = {
    "linear": [],
    "deepfm (mean pooling)": ["--model", "deepfm"],
    "din": ["--model", "din"],
}


def write_matching_log(path: Path, rows: int, seed: int) -> float:
    """Returns the log loss of the true probabilities."""
    random = np.random.default_rng(seed)
    names = np.random.default_rng(0).integers(2**32, size=(KINDS, ITEMS_PER_KIND))
    lines, losses = ["label,item,history\n"], []
    for _ in range(rows):
        kinds = random.permutation(KINDS)[: random.integers(5, MOST_SEEN + 1)]
        members, match = (
            random.integers(ITEMS_PER_KIND, size=len(kinds)),
            random.integers(len(kinds)),
        )
        logit = STRENGTH if members[match] % 2 else -STRENGTH
        label = int(random.logistic() < logit)
        losses.append(np.logaddexp(0, logit) - logit * label)
        history = "|".join(f"i{name:x}" for name in names[kinds, members])
        lines.append(f"{label},i{random.choice(names[kinds[match]]):x},{history}\n")
    path.write_text("".join(lines))
    return float(np.mean(losses))


def compare(title: str, train: Path, test: Path, model: Path) -> None:
    print(f"\n{title}")
    for name, options in CONTENDERS.items():
        columns = "--label", "label", "--multi", "history:|"
        summary, scores = train_and_test(train, test, model, *columns, *options)
        print(f"  {name:<24}{scores['log_loss']:.4f} after {summary['epochs']} passes", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--rows", type=int, default=50_000, help="0 leaves the generated log out")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        train, test, model = (Path(folder, name) for name in ("train.csv", "test.csv", "model"))
        if options.rows:
            write_matching_log(train, options.rows, seed=1)
            best = write_matching_log(test, 20_000, seed=2)
            compare(f"Generated, where the best possible is {best:.4f}", train, test, model)
        if options.folder:
            paths = [next(options.folder.glob(f"history.{part}.*")) for part in ("train", "test")]
            compare("MovieLens histories", *paths, model)


if __name__ == "__main__":
    main()

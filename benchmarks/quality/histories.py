"""Test log loss of `din` beside mean pooling and the linear model.

In the generated log, each item has a hidden kind and quality. The label follows the quality of the
one item in the history that is of the candidate's kind.
"""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common.processes import train_and_test
from benchmarks.common.public_sets import files_of
from benchmarks.common.table import Table

KINDS, ITEMS_PER_KIND, MOST_SEEN, STRENGTH = 30, 10, 15, 2.5
MODELS = "linear", "deepfm", "din"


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


def losses_of(train: Path, test: Path, model: Path) -> list[str]:
    columns = "--label", "label", "--multi", "history:|"
    results = [train_and_test(train, test, model, *columns, "--model", kind) for kind in MODELS]
    return [f"{scores['log_loss']:.4f}" for _, scores in results]


def main() -> None:
    table = Table("Log", *MODELS, "Best possible")
    with tempfile.TemporaryDirectory() as folder:
        train, test, model = (Path(folder, name) for name in ("train.csv", "test.csv", "model"))
        write_matching_log(train, 50_000, seed=1)
        best = write_matching_log(test, 20_000, seed=2)
        table.row("Generated", *losses_of(train, test, model), f"{best:.4f}")
        table.row("MovieLens histories", *losses_of(*files_of("history"), model), "unknown")


if __name__ == "__main__":
    main()

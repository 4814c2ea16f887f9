"""manyhot demo"""

from pathlib import Path
from typing import Annotated

from typer import Option

from manyhot.cli.printing import print_table
from manyhot.cli.progress_bar import progress_bar
from manyhot.cli.train_summary import print_summary
from manyhot.wording import metric_text


def demo(
    save: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the logs there, as day1.csv and day2.csv.")
    ] = None,
) -> None:
    """Train and evaluate on a generated log."""
    from manyhot.evaluation.demo import HELD_OUT_ROWS, TRAINING_ROWS, run_demo

    print(
        f"This log is synthetic: {TRAINING_ROWS:,} training rows, {HELD_OUT_ROWS:,} held out.\n",
        flush=True,
    )
    with progress_bar(always_say_compiling=True) as on_progress:
        summary, losses = run_demo(on_progress, save)
    print_summary(summary)
    print()
    rows = [
        ("Always the average rate", metric_text(losses.constant)),
        ("This model", metric_text(losses.model)),
        ("Best possible (the true probabilities)", metric_text(losses.best)),
    ]
    print_table(rows, ("Held-out rows", "Log loss"), numbers_from=1)
    print("\nOn your own log: manyhot train clicks.csv --label click --out model")

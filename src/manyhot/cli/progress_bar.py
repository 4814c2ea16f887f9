"""Progress on standard error, where that is a terminal."""

import contextlib
import sys
import time
from collections.abc import Iterator

from manyhot.progress import OnProgress, Progress, ignore_progress

_COMPILING = "Compiling kernels for this machine. Later runs start at once."


@contextlib.contextmanager
def progress_bar(
    *, hidden: bool = False, always_say_compiling: bool = False
) -> Iterator[OnProgress]:
    shown = not hidden and sys.stderr.isatty()
    with contextlib.ExitStack() as stack:
        if shown or always_say_compiling:
            from manyhot.kernels.compiler.jit import on_first_compile

            stack.enter_context(on_first_compile(lambda: print(_COMPILING, file=sys.stderr)))
        yield stack.enter_context(_bar()) if shown else ignore_progress


@contextlib.contextmanager
def _bar() -> Iterator[OnProgress]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(bar_width=20),
        progress.TextColumn("{task.fields[figures]}"),
        progress.TimeRemainingColumn(compact=True),
    )
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        stage, task, started = "", bar.add_task("Starting", total=None, figures=""), 0.0
        first_rows = 0

        def on_progress(now: Progress) -> None:
            nonlocal stage, task, started, first_rows
            figures = f"{now.rows:,} rows"
            if now.stage != stage:
                bar.remove_task(task)
                task = bar.add_task(
                    now.stage, total=None if now.share is None else 1, figures=figures
                )
                stage, started, first_rows = now.stage, time.perf_counter(), now.rows
            else:
                figures += (
                    f"  {(now.rows - first_rows) / (time.perf_counter() - started):,.0f} rows/s"
                )
            if now.loss is not None:
                figures += f"  loss {now.loss:.4g}"
            bar.update(task, completed=now.share, figures=figures)

        yield on_progress

"""The `manyhot` command. Commands import their work when they run, so that help is quick."""

import atexit
import contextlib
import gc
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from manyhot.cli.command import Command
from manyhot.cli.demo import demo
from manyhot.cli.evaluate import evaluate
from manyhot.cli.export import export
from manyhot.cli.inspect import inspect
from manyhot.cli.predict import predict
from manyhot.cli.recommend import recommend
from manyhot.cli.serve import serve
from manyhot.cli.train import train
from manyhot.errors import CheckpointError, InputError
from manyhot.extras import MissingExtraError
from manyhot.wording import printable

_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_CLOSED_PIPE = 141  # as if SIGPIPE had ended it

# A thread that comes back from a kernel waits this long for the GIL. Python's default is 5 ms.
_SWITCH_SECONDS = 0.0002

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _command in (train, evaluate, predict, recommend, inspect, export, serve, demo):
    app.command("eval" if _command is evaluate else None, cls=Command)(_command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"manyhot {version('manyhot')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Learn from features too many to list."""


def run(arguments: Sequence[str]) -> int:
    """Run a command, and return its status. A fault that the user can mend is printed as a line."""
    try:
        command = typer.main.get_command(app)
        status = command.main(list(arguments or ["--help"]), "manyhot", standalone_mode=False)
        sys.stdout.flush()
    except BrokenPipeError:
        return _CLOSED_PIPE
    except SystemExit as error:
        # Typer makes this of a closed pipe, and Python's own exit would then trip over it.
        if not isinstance(error.__context__, BrokenPipeError):
            raise
        return _CLOSED_PIPE
    except KeyboardInterrupt:
        return 130
    except typer.TyperException as error:
        return _fail(error.format_message(), 2)
    except (InputError, CheckpointError, MissingExtraError, OSError) as error:
        return _fail(str(error), 1)
    except MemoryError:
        return _fail("out of memory; bound the model with --max-rows or --entry", 1)
    return int(status or 0)


def main() -> NoReturn:
    # Our own threads divide all work, and OpenBLAS's idle ones spin on the cores that they need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # At Python's own threshold, looking for cycles takes a fifth of the time that imports do.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # It was closed before the start, as a daemon's may be.
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115
    logging.basicConfig(format="manyhot: %(message)s")
    sys.setswitchinterval(_SWITCH_SECONDS)
    status = run(sys.argv[1:])
    # A normal exit can abort while a reader still waits on a pipe, and spends time on teardown.
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)


def _fail(message: str, status: int) -> int:
    with contextlib.suppress(BrokenPipeError):
        print(f"manyhot: {printable(message)}", file=sys.stderr)
    return status

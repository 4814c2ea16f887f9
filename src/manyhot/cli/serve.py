"""manyhot serve"""

import logging
from typing import Annotated

from typer import Option

from manyhot.cli.options import Model
from manyhot.cli.progress_bar import progress_bar
from manyhot.extras import needing


def serve(
    model: Model,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Where to listen. Whoever can reach it can score.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 takes a free one.")] = 8000,
    workers: Annotated[int, Option(metavar="N", min=1, help="Processes that answer.")] = 1,
) -> None:
    """Score requests over HTTP, with whatever model the folder holds at the time."""
    with needing("serve"):
        from manyhot.serving.server import workers as server

    logging.getLogger("manyhot").setLevel(logging.INFO)
    with progress_bar(hidden=True, always_say_compiling=True):
        server.serve(model, host, port, workers)

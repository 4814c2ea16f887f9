"""The processes of a server.

Workers are forked. Uvicorn's own supervisor spawns them, so each would import, load and warm
everything again, in memory of its own. One that is replaced while the folder is damaged would
have no model.
"""

import contextlib
import logging
import multiprocessing
import os
import resource
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import uvicorn

from manyhot.errors import InputError
from manyhot.serving.server.app import App
from manyhot.serving.server.connection import BoundedConnection
from manyhot.serving.server.published import Published
from manyhot.serving.server.statistics import Slot, Statistics

_POLL_SECONDS = 0.2
_SHUTDOWN_SECONDS = 30
_BACKLOG = 2048
_STOPS = (signal.SIGTERM, signal.SIGINT)

_log = logging.getLogger("manyhot")


def serve(directory: Path, host: str, port: int, workers: int) -> None:
    """Answer requests until SIGTERM or SIGINT, and then finish those under way."""
    with contextlib.suppress(ValueError):  # Some systems refuse a hard limit of infinity.
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with contextlib.ExitStack() as stack:
        copies = None
        if workers > 1:
            with contextlib.suppress(OSError):
                folder = tempfile.TemporaryDirectory(prefix="manyhot-", ignore_cleanup_errors=True)
                copies = Path(stack.enter_context(folder))
        # A connection is accepted only when it can be answered at once.
        published = Published(directory, copies)
        listener = stack.enter_context(_listener(host, port))
        shown = f"[{host}]" if ":" in host else host
        address = f"http://{shown}:{listener.getsockname()[1]}"

        def announce() -> None:
            _log.info("serving %s on %s", published.current.digest, address)

        if workers == 1:
            slot = Slot()
            _work(published, listener, Statistics(published, [slot], slot), announce)
        else:
            _supervise(published, listener, workers, announce)


def _listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    # Connections inherit it. Without it, an answer's body waits 40 ms for its head's receipt.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _work(
    published: Published,
    listener: socket.socket,
    statistics: Statistics,
    announce: Callable[[], None],
) -> None:
    config = uvicorn.Config(
        App(published, statistics),
        interface="asgi3",
        http=BoundedConnection,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(config)
    # Uvicorn raises the signal again when it is done, which would end the process as a failure.
    for number in _STOPS:
        signal.signal(number, server.handle_exit)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
    supervisor = multiprocessing.parent_process()

    def watch() -> None:
        while not server.should_exit:
            time.sleep(_POLL_SECONDS)
            published.refresh()
            statistics.share()
            if supervisor and os.getppid() != supervisor.pid:
                server.should_exit = True

    threading.Thread(target=watch, daemon=True).start()
    announce()
    server.run([listener])


def _supervise(
    published: Published,
    listener: socket.socket,
    count: int,
    announce: Callable[[], None],
) -> None:
    """Keep `count` workers alive. They are forked, so they start with the warm model."""
    stopping = threading.Event()
    for number in _STOPS:
        signal.signal(number, lambda *_: stopping.set())

    slots = [Slot() for _ in range(count)]

    def work(slot: Slot) -> None:
        published.swaps = published.refusals = 0
        logging.getLogger(Published.__module__).disabled = True  # This process says it once.
        _work(published, listener, Statistics(published, slots, slot), lambda: None)

    def start(slot: Slot) -> Any:
        worker = multiprocessing.get_context("fork").Process(target=work, args=[slot])
        # A stop waits until the worker has its own handler.
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
        worker.start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
        return worker

    workers = [*map(start, slots)]
    announce()
    while not stopping.is_set():
        time.sleep(_POLL_SECONDS)
        published.refresh()  # A new worker must start with a model that is present and sound.
        for place, worker in enumerate(workers):
            if not worker.is_alive() and not stopping.is_set():
                _log.warning("a worker ended with status %s; starting another", worker.exitcode)
                workers[place] = start(slots[place])
    listener.close()
    for worker in workers:
        worker.terminate()
    for worker in workers:
        worker.join()

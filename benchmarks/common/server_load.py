"""A load generator for `manyhot serve` on 127.0.0.1, cheap enough that the server is the limit."""

import contextlib
import itertools
import json
import re
import select
import socket
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.common.processes import MANYHOT

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
_LENGTH = re.compile(rb"content-length: (\d+)\r\n")


@dataclass(frozen=True)
class Server:
    port: int
    pid: int


@dataclass
class Result:
    seconds: float = 0.0
    latencies: list[float] = field(default_factory=list)
    statuses: Counter[int] = field(default_factory=Counter)

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.seconds


@contextlib.contextmanager
def serving(model: Path, *options: str) -> Iterator[Server]:
    command = [*MANYHOT, "serve", model, "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            announced = next(line for line in process.stderr if "http://" in line)
            yield Server(int(announced.rpartition(":")[2]), process.pid)
        finally:
            process.terminate()


def post(question: dict) -> bytes:
    body = json.dumps(question, separators=(",", ":")).encode()
    head = "POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def load(
    server: Server,
    requests: Sequence[bytes],
    connections: int,
    goes_on: Callable[[float], bool],
    on_answer: Callable[[int, bytes], None] = lambda number, body: None,
) -> Result:
    """Keep a request under way on each connection, while `goes_on(seconds so far)`.

    `on_answer` gets the request's place in `requests`, and the body of its answer.
    """
    result, upcoming = Result(), itertools.cycle(enumerate(requests))
    sockets, waiting = {}, {}

    def send(descriptor: int) -> None:
        number, request = next(upcoming)
        waiting[descriptor] = number, time.perf_counter()
        sockets[descriptor].sendall(request)

    with contextlib.ExitStack() as stack:
        ready = stack.enter_context(select.epoll())
        started = time.perf_counter()
        for _ in range(connections):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sockets[connection.fileno()] = connection
            ready.register(connection, select.EPOLLIN)
            send(connection.fileno())
        while waiting:
            for descriptor, _ in ready.poll():
                status, body = _answer(sockets[descriptor])
                now = time.perf_counter()
                number, sent_at = waiting.pop(descriptor)
                result.latencies.append(now - sent_at)
                result.statuses[status] += 1
                on_answer(number, body)
                if goes_on(now - started):
                    send(descriptor)
        result.seconds = time.perf_counter() - started
    return result


def _answer(connection: socket.socket) -> tuple[int, bytes]:
    received = b""
    while True:
        if not (more := connection.recv(1 << 16)):
            raise ConnectionError("the server closed a connection")
        received += more
        head, gap, body = received.partition(b"\r\n\r\n")
        if gap and len(body) == int(_LENGTH.search(received)[1]):
            return int(head[9:12]), body

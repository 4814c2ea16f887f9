"""The routes of the server, as a bare ASGI application.

A framework's layers would take half as long as scoring a row.
"""

import json
import logging
import time
import traceback
import zlib
from collections.abc import Awaitable, Callable
from typing import Any

from manyhot.errors import InputError
from manyhot.serving.server.connection import CONNECTIONS
from manyhot.serving.server.protocol import MAX_BODY_BYTES, Refusal, in_callers_terms
from manyhot.serving.server.published import Published
from manyhot.serving.server.scheduler import RequestScheduler
from manyhot.serving.server.statistics import Statistics

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
_Header = tuple[bytes, bytes]

_JSON = (b"content-type", b"application/json")
_PROMETHEUS = (b"content-type", b"text/plain; version=0.0.4; charset=utf-8")
_GZIP_WINDOW = 16 + zlib.MAX_WBITS
_log = logging.getLogger("manyhot")


class App:
    def __init__(self, published: Published, statistics: Statistics) -> None:
        self._published = published
        self._statistics = statistics
        self._scheduler = RequestScheduler(published, CONNECTIONS.unanswered)
        self._pages: dict[str, Callable[[], tuple[_Header, bytes]]] = {
            "/health": lambda: (_JSON, b'{"status":"ok"}'),
            "/model": lambda: (_JSON, _as_json(published.current.describe())),
            "/metrics": lambda: (_PROMETHEUS, statistics.page().encode()),
            "/openapi.json": lambda: (_JSON, _as_json(published.current.openapi())),
        }

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        path, method = scope["path"], scope["method"]
        if method == "POST" and path in self._published.current.posts:
            status, answer = await self._post(scope, receive)
            headers = [_JSON]
        elif method in ("GET", "HEAD") and path in self._pages:
            content_type, answer = self._pages[path]()
            status, headers = 200, [content_type]
        else:
            status, headers, answer = self._no_route(path)
        headers.append((b"content-length", b"%d" % len(answer)))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": answer})

    def _no_route(self, path: str) -> tuple[int, list[_Header], bytes]:
        posts = self._published.current.posts
        advice = f"POST to {' or '.join(posts)}, or GET /openapi.json"
        if path not in posts and path not in self._pages:
            return 404, [_JSON], _as_json({"error": f"not found; {advice}"})
        allowed = (b"allow", b"POST" if path in posts else b"GET, HEAD")
        return 405, [_JSON, allowed], _as_json({"error": f"method not allowed; {advice}"})

    async def _post(self, scope: Message, receive: Receive) -> tuple[int, bytes]:
        started = time.perf_counter()
        status, rows = 200, 0
        try:
            answer, rows = await self._scheduler.reply(
                scope["path"], await self._body(scope, receive)
            )
        except InputError as error:
            status = error.status if isinstance(error, Refusal) else 422
            answer = json.dumps({"error": in_callers_terms(str(error))}).encode()
        except Exception as error:
            # Its message may quote the request.
            frames = "".join(traceback.format_tb(error.__traceback__))
            _log.error("a request failed with %s\n%s", type(error).__name__, frames)
            status, answer = 500, b'{"error":"the server failed; see its log"}'
        self._statistics.record(status, rows, time.perf_counter() - started)
        return status, answer

    async def _body(self, scope: Message, receive: Receive) -> bytes:
        encoding = None
        for name, value in scope["headers"]:
            if name == b"content-length":
                _check_size(int(value))
            elif name == b"content-encoding":
                encoding = value.lower()
        message = await receive()
        if message.get("more_body", True):
            body = await self._body_in_pieces(message, receive)
        else:
            body = message["body"]
        if encoding not in (None, b"identity"):
            body = _unpacked(body, encoding)
        _check_size(len(body))
        return body

    async def _body_in_pieces(self, message: Message, receive: Receive) -> bytes:
        body = bytearray()
        try:
            while message["type"] != "http.disconnect":
                body += message["body"]
                self._scheduler.held_bytes += len(message["body"])
                _check_size(len(body))
                self._scheduler.check_room(len(body))
                if not message["more_body"]:
                    return bytes(body)
                message = await receive()
            raise Refusal(408, "the request never arrived whole")
        finally:
            self._scheduler.held_bytes -= len(body)


def _as_json(found: dict[str, Any]) -> bytes:
    return json.dumps(found, separators=(",", ":")).encode()


def _unpacked(body: bytes, encoding: bytes | None) -> bytes:
    """The decompressed body, cut off just past the limit on its size."""
    if encoding not in (b"gzip", b"x-gzip"):
        raise Refusal(415, "the only Content-Encoding that is read is gzip")
    try:
        return zlib.decompressobj(_GZIP_WINDOW).decompress(body, MAX_BODY_BYTES + 1)
    except zlib.error:
        raise Refusal(400, "the Content-Encoding is gzip, but the body is not") from None


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise Refusal(413, f"the body is larger than the limit of {MAX_BODY_BYTES:,} bytes")

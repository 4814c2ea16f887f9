"""Clients' connections, with the limits that Uvicorn's fast protocol lacks."""

import asyncio
import json
import re
import resource
from collections import OrderedDict
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from manyhot.serving.server import protocol

_MAX_CONNECTIONS = 10_000
# For the model's files, and for connections that are accepted before others have closed.
_SPARE_FILES = 128
# So many connections have their turn to speak before an older one that has spoken goes.
_NEWCOMERS = 64
# Of the bytes that wait for their turn in all connections, and of those that one may always hold.
_MAX_UNREAD_BYTES = 32 << 20
_USUAL_HEAD_BYTES = 2 << 10

_BLANK_LINE = b"\r\n\r\n"
_LENGTH_OR_UPGRADE = re.compile(rb"\n(?:content-length:[ \t]*0*(\d{1,20})|upgrade:)", re.I)
_UPGRADE = re.compile(rb"\r\nupgrade:[^\r]*", re.I)


class _OpenConnections:
    """One worker's connections. When there is no room for a new one, the least useful is closed.

    Attributes:
        unanswered: those that have a request under way.
    """

    def __init__(self) -> None:
        self.silent: OrderedDict[BoundedConnection, None] = OrderedDict()
        self.heard: OrderedDict[BoundedConnection, None] = OrderedDict()
        self.unanswered: set[BoundedConnection] = set()
        self.unread_bytes = 0

    def admit(self, connection: "BoundedConnection") -> None:
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        room = min(max(files - _SPARE_FILES, files // 2), _MAX_CONNECTIONS)
        if len(self.silent) + len(self.heard) >= room:
            keeps_newcomers = self.heard and len(self.silent) <= _NEWCOMERS
            oldest, _ = (self.heard if keeps_newcomers else self.silent).popitem(last=False)
            oldest.transport.abort()
        self.silent[connection] = None

    def hear(self, connection: "BoundedConnection") -> None:
        if connection in self.heard:
            self.heard.move_to_end(connection)
        else:
            self.silent.pop(connection, None)
            self.heard[connection] = None

    def remove(self, connection: "BoundedConnection") -> None:
        self.silent.pop(connection, None)
        self.heard.pop(connection, None)
        self.unanswered.discard(connection)


CONNECTIONS = _OpenConnections()


class _JoiningTransport:
    """Sends an answer's head with its body. Apart, each costs a third of a small request."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.is_closing = transport.is_closing
        self._transport = transport
        self._head = b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if data.startswith(b"HTTP/1.1 200"):
            self._head = data
        else:
            self._transport.write(self._head + data)
            self._head = b""

    def flush(self) -> None:
        """The answer to HEAD has no body."""
        if self._head:
            self.write(b"")

    def close(self) -> None:
        self.flush()
        self._transport.close()


class BoundedConnection(HttpToolsProtocol):
    """A connection that gives Uvicorn a request only when the one before has been answered.

    So a client that reads no answers is soon not read from either. A head is passed on whole, which
    bounds its size. Most requests come in one piece, and so never pay for a timer.
    """

    _unread = b""
    _is_in_body = False
    _body_left = 0  # Or 0 for a body in chunks.
    _between_chunks = 0  # The bytes since the last of the body, which the parser may be keeping.
    _has_ended = False
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._joining = _JoiningTransport(transport)
        super().connection_made(cast(asyncio.Transport, self._joining))
        CONNECTIONS.admit(self)
        self._heard_at = self.loop.time()
        self._close_when_idle()

    def connection_lost(self, exc: Exception | None) -> None:
        CONNECTIONS.remove(self)
        CONNECTIONS.unread_bytes -= len(self._unread)
        self._unread = b""
        self._idle_timer.cancel()
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        CONNECTIONS.hear(self)
        self._heard_at = self.loop.time()
        self._pass_on(data)

    def eof_received(self) -> bool:  # type: ignore[override]
        """A client that has no more to send may still be waiting for its answers."""
        self._has_ended = True
        return self in CONNECTIONS.unanswered and not self._is_in_body

    def on_body(self, body: bytes) -> None:
        self._between_chunks = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_in_body = False
        self._stop_timer()
        super().on_message_complete()

    def on_response_complete(self) -> None:
        # Uvicorn's own would start a timer for each request, and none is ever queued there.
        CONNECTIONS.unanswered.discard(self)
        self._joining.flush()
        self.flow.resume_reading()
        if self._unread and not self.transport.is_closing():
            self.transport.resume_reading()
            self._pass_on(b"")
        if self._has_ended and (self._is_in_body or self not in CONNECTIONS.unanswered):
            self.transport.close()

    def _pass_on(self, more: bytes) -> None:
        was_holding = bool(self._unread)
        data, start = self._unread + more, 0
        while start < len(data) and not self.transport.is_closing():
            if self._is_in_body:
                end = self._pass_body(data, start)
            elif self in CONNECTIONS.unanswered:
                break
            else:
                end = self._pass_head(data, start)
            if end == start:
                break
            start = end
        if was_holding or start < len(data) or self._is_in_body:
            self._hold(data[start:])

    def _pass_head(self, data: bytes, start: int) -> int:
        """Pass on a whole head, with any of its body. Returns where those bytes end."""
        blank = data.find(_BLANK_LINE, start, start + protocol.MAX_HEAD_BYTES)
        if blank < 0:
            if len(data) - start >= protocol.MAX_HEAD_BYTES:
                self._refuse_head()
            return start
        end = blank + len(_BLANK_LINE)
        head = data[start:end]
        if head.isspace():  # Some clients send empty lines between requests.
            return end
        self._body_left = self._between_chunks = 0
        for length in _LENGTH_OR_UPGRADE.findall(head):
            if length:
                self._body_left = int(length)
            else:
                # The parser would take the body for the start of another protocol.
                head = _UPGRADE.sub(b"", head)
        self._is_in_body = True
        CONNECTIONS.unanswered.add(self)
        body = data[end : end + self._body_left]
        self._body_left -= len(body)
        super().data_received(head + body)
        return end + len(body)

    def _pass_body(self, data: bytes, start: int) -> int:
        if self._body_left:
            end = min(start + self._body_left, len(data))
            self._body_left -= end - start
        else:
            end = _possible_end_of_chunks(data, start)
            self._between_chunks += end - start
        super().data_received(data[start:end])
        if self._between_chunks > protocol.MAX_HEAD_BYTES:
            self._refuse_head()
        return end

    def _hold(self, unread: bytes) -> None:
        """Keep what must wait: for the rest of its request, or for an earlier one's answer."""
        CONNECTIONS.unread_bytes += len(unread) - len(self._unread)
        self._unread = unread
        if self.transport.is_closing():
            return
        if CONNECTIONS.unread_bytes > _MAX_UNREAD_BYTES and len(unread) > _USUAL_HEAD_BYTES:
            self.transport.abort()
        elif unread and self in CONNECTIONS.unanswered:
            self.transport.pause_reading()
        elif self._timer is None and (self._is_in_body or unread.strip()):
            seconds = protocol.ARRIVAL_SECONDS
            message = f"the request took more than {seconds} s to arrive"
            self._timer = self.loop.call_later(
                seconds, self._refuse, "408 Request Timeout", message
            )

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _close_when_idle(self) -> None:
        left = self._heard_at + protocol.KEEP_ALIVE_SECONDS - self.loop.time()
        if left > 0:
            self._idle_timer = self.loop.call_later(left, self._close_when_idle)
        else:
            self.transport.abort()

    def _refuse_head(self) -> None:
        limit = f"{protocol.MAX_HEAD_BYTES:,} bytes"
        self._refuse("400 Bad Request", f"the head is larger than the limit of {limit}")

    def _refuse(self, status: str, message: str) -> None:
        if self.transport.is_closing():
            return
        body = json.dumps({"error": message})
        head = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
        self.transport.write(f"HTTP/1.1 {status}\r\n{head}\r\n\r\n{body}".encode())
        self.transport.close()


def _possible_end_of_chunks(data: bytes, start: int) -> int:
    """The next place where a chunked body may end: after an empty line, begun here or earlier."""
    if start == 0:
        return data.find(b"\n") + 1 or len(data)
    found = data.find(b"\n\r\n", max(start - 2, 0))
    return len(data) if found < 0 else found + 3

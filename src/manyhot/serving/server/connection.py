"""One client's connection, with the limits that Uvicorn's fast parser lacks."""

import asyncio
import json

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from manyhot.serving.server import protocol


class BoundedConnection(HttpToolsProtocol):
    """It bounds the size of a request's head, and the time that a request may take to arrive.

    Most requests come in one piece, and so never pay for a timer.
    """

    _outside_body = 0
    _is_arriving = False
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Uvicorn would start this only after a first answer.
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def data_received(self, data: bytes) -> None:
        self._outside_body += len(data)
        self._is_arriving = True
        super().data_received(data)
        if not self._is_arriving:
            return
        if self._outside_body > protocol.MAX_HEAD_BYTES:
            limit = f"{protocol.MAX_HEAD_BYTES:,} bytes"
            self._refuse("400 Bad Request", f"the head is larger than the limit of {limit}")
        elif self._timer is None:
            seconds = protocol.ARRIVAL_SECONDS
            message = f"the request took more than {seconds} s to arrive"
            self._timer = self.loop.call_later(
                seconds, self._refuse, "408 Request Timeout", message
            )

    def on_message_begin(self) -> None:
        self._is_arriving = True
        super().on_message_begin()

    def on_body(self, body: bytes) -> None:
        self._outside_body = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._outside_body = 0
        self._is_arriving = False
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        super().on_message_complete()

    def _refuse(self, status: str, message: str) -> None:
        if self.transport.is_closing():
            return
        body = json.dumps({"error": message})
        head = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
        self.transport.write(f"HTTP/1.1 {status}\r\n{head}\r\n\r\n{body}".encode())
        self.transport.close()

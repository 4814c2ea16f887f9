"""The routes of the server."""

import asyncio
import json
import logging
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from manyhot.arrays import Array
from manyhot.errors import InputError
from manyhot.serving.server.openapi import openapi
from manyhot.serving.server.protocol import (
    MAX_BODY_BYTES,
    Refusal,
    read_question,
)
from manyhot.serving.server.published import Published
from manyhot.serving.server.scoring import Allowance, ServedModel
from manyhot.serving.server.statistics import Statistics

# A request within these is answered on the event loop, which a thread's round trip would slow.
_SMALL_BODY = 128 << 10
_SMALL_WORK = Allowance(features=1 << 16, predictions=1024, copied_bytes=1 << 18)
# The bodies that are arriving or waiting for their turn, in one worker.
_MAX_HELD_BYTES = 64 << 20

_JSON = (b"content-type", b"application/json")
_log = logging.getLogger("manyhot")


def make_app(published: Published, statistics: Statistics) -> ASGIApp:
    async def health(_: Request) -> Response:
        return Response(b'{"status":"ok"}', media_type="application/json")

    async def model(_: Request) -> Response:
        served = published.current.model
        found = {
            "version": served.digest,
            "model": served.kind,
            "date": served.state.provenance.date,
            "exported_from": served.state.provenance.exported_from,
            "export": served.state.export,
            "loss": served.schema.loss,
            **served.schema.describe_targets(),
            "outputs": served.loss.for_each_output(served.loss.heading),
            "rows": served.state.rows,
            "columns": served.schema.describe(),
        }
        return JSONResponse(found)

    async def metrics(_: Request) -> Response:
        return Response(statistics.page(), media_type="text/plain; version=0.0.4")

    async def description(_: Request) -> Response:
        return JSONResponse(openapi(published.current.model))

    predict = _Predict(published, statistics)
    routes = [
        Route("/predict", predict, methods=["POST"]),
        Route("/health", health),
        Route("/model", model),
        Route("/metrics", metrics),
        Route("/openapi.json", description),
    ]
    routed = Starlette(routes=routes)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # It words its own errors, and Starlette's layers take half as long as scoring a row.
        is_prediction = scope["path"] == "/predict" and scope["method"] == "POST"
        await (predict if is_prediction else routed)(scope, receive, send)

    return app


class _Predict:
    """The endpoint, as a bare ASGI application. Large requests take turns on one other thread."""

    def __init__(self, published: Published, statistics: Statistics) -> None:
        self._published = published
        self._statistics = statistics
        self._large = ThreadPoolExecutor(1, "manyhot-large")
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        status, rows = 200, 0
        try:
            body = await self._body(scope, receive)
            served = self._published.current
            answer, unseen, rows = _answer_if_small(served, body) or await self._wait(served, body)
            served.unseen.add(unseen)
        except InputError as error:
            status = error.status if isinstance(error, Refusal) else 422
            answer = json.dumps({"error": str(error)}).encode()
        except Exception as error:
            # Its message may quote the request.
            frames = "".join(traceback.format_tb(error.__traceback__))
            _log.error("a request failed with %s\n%s", type(error).__name__, frames)
            status, answer = 500, b'{"error":"the server failed; see its log"}'
        self._statistics.record(status, rows, time.perf_counter() - started)
        headers = [_JSON, (b"content-length", b"%d" % len(answer))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": answer})

    async def _body(self, scope: Scope, receive: Receive) -> bytes:
        for name, value in scope["headers"]:
            if name == b"content-length":
                _check_size(int(value))
        message = await receive()
        if not message.get("more_body", True):
            _check_size(len(message["body"]))
            return bytes(message["body"])
        return await self._body_in_pieces(message, receive)

    async def _body_in_pieces(self, message: Message, receive: Receive) -> bytes:
        body = bytearray()
        try:
            while message["type"] != "http.disconnect":
                body += message["body"]
                self._held_bytes += len(message["body"])
                _check_size(len(body))
                if len(body) > _SMALL_BODY:
                    self._check_room()
                if not message["more_body"]:
                    return bytes(body)
                message = await receive()
            raise Refusal(408, "the request never arrived whole")
        finally:
            self._held_bytes -= len(body)

    async def _wait(self, served: ServedModel, body: bytes) -> tuple[bytes, Array, int]:
        def answer() -> tuple[bytes, Array, int]:
            question = read_question(body)
            return *served.answer(question, Allowance()), len(question.rows)

        self._check_room()
        self._held_bytes += len(body)
        try:
            return await asyncio.wrap_future(self._large.submit(answer))
        finally:
            self._held_bytes -= len(body)

    def _check_room(self) -> None:
        if self._held_bytes > _MAX_HELD_BYTES:
            raise Refusal(429, "too many large requests are waiting; try again")


def _answer_if_small(served: ServedModel, body: bytes) -> tuple[bytes, Array, int] | None:
    if len(body) > _SMALL_BODY:
        return None
    question = read_question(body)
    try:
        return *served.answer(question, _SMALL_WORK), len(question.rows)
    except Refusal:
        return None


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise Refusal(413, f"the body is larger than the limit of {MAX_BODY_BYTES:,} bytes")

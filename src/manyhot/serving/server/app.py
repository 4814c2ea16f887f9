"""The routes of the server."""

import json
import logging
import time
import traceback

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from manyhot.errors import InputError
from manyhot.serving.server.openapi import openapi
from manyhot.serving.server.protocol import (
    MAX_BODY_BYTES,
    Refusal,
)
from manyhot.serving.server.published import Published
from manyhot.serving.server.statistics import Statistics
from manyhot.serving.server.turns import SMALL_BODY, Turns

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
    routed = Starlette(routes=routes, exception_handlers={HTTPException: _no_route})

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # It words its own errors, and Starlette's layers take half as long as scoring a row.
        is_prediction = scope["path"] == "/predict" and scope["method"] == "POST"
        await (predict if is_prediction else routed)(scope, receive, send)

    return app


async def _no_route(_: Request, error: Exception) -> Response:
    """An unknown path or method gets the same form of error as a bad request."""
    assert isinstance(error, HTTPException)
    message = f"{error.detail.lower()}; POST rows to /predict, or GET /openapi.json"
    return JSONResponse({"error": message}, error.status_code, error.headers)


class _Predict:
    """The endpoint, as a bare ASGI application."""

    def __init__(self, published: Published, statistics: Statistics) -> None:
        self._turns = Turns(published)
        self._statistics = statistics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        status, rows = 200, 0
        try:
            answer, rows = await self._turns.reply(await self._body(scope, receive))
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
                self._turns.held_bytes += len(message["body"])
                _check_size(len(body))
                if len(body) > SMALL_BODY:
                    self._turns.check_room()
                if not message["more_body"]:
                    return bytes(body)
                message = await receive()
            raise Refusal(408, "the request never arrived whole")
        finally:
            self._turns.held_bytes -= len(body)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise Refusal(413, f"the body is larger than the limit of {MAX_BODY_BYTES:,} bytes")

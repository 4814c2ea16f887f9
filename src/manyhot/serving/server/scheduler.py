"""Decide where and when each request is scored, so that none holds up the others."""

import asyncio
from collections.abc import Callable, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor

from manyhot.serving.server.protocol import Allowance, Question, Refusal, Reply, read_question
from manyhot.serving.server.published import Published, Service
from manyhot.serving.server.scoring import PREDICT, ServedModel

# A request within these is answered on the event loop, which a thread's round trip would slow.
_SMALL_BODY = 128 << 10
_SMALL_WORK = Allowance(features=1 << 16, predictions=1024, copied_bytes=1 << 18)
# Up to this size, starting a scorer costs more than a request's own rows.
_TINY_BODY = 8 << 10
_TINY_ROWS = 8
_MOST_TOGETHER = 64
# The bodies that are arriving or waiting to be scored, in one worker.
_MAX_HELD_BYTES = 64 << 20


class RequestScheduler:
    """Tiny requests that arrive together are scored together, and large ones on another thread.

    Attributes:
        held_bytes: of the bodies that are arriving or waiting.
    """

    def __init__(self, published: Published, under_way: Sized) -> None:
        """`under_way` are the requests that have begun to arrive, and have no answer yet."""
        self._under_way = under_way
        self.held_bytes = 0
        self._published = published
        self._large = ThreadPoolExecutor(1, "manyhot-large")
        self._tiny: list[tuple[Question, asyncio.Future[bytes | None]]] = []

    def check_room(self, size: int) -> None:
        """Refuse a body of this size if too many bytes are held. A tiny one is never refused."""
        if size > _TINY_BODY and self.held_bytes > _MAX_HELD_BYTES:
            raise Refusal(429, "too many large requests are waiting; try again")

    async def reply(self, path: str, body: bytes) -> Reply:
        if len(body) <= _SMALL_BODY:
            try:
                return await self._reply_if_small(path, body)
            except Refusal as refusal:
                if refusal.status != 413:  # That one only says that the work is not small.
                    raise
        return await self._reply_on_thread(path, body)

    async def _reply_if_small(self, path: str, body: bytes) -> Reply:
        served = self._published.current
        if path != PREDICT or not isinstance(served, ServedModel):
            return self._post(path)(body, _SMALL_WORK)
        question = read_question(body)
        rows = len(question.rows)
        is_tiny = question.has_only_rows and rows <= _TINY_ROWS and len(body) <= _TINY_BODY
        if is_tiny and len(self._under_way) > 1 and (answer := await self._with_others(question)):
            return answer, rows
        return served.answer(question, _SMALL_WORK), rows

    def _post(self, path: str) -> Callable[[bytes, Allowance], Reply]:
        if (post := self._published.current.posts.get(path)) is None:
            raise Refusal(404, f"the model that is served now has no {path}")
        return post

    def _with_others(self, question: Question) -> asyncio.Future[bytes | None]:
        """The answer, scored with the others that have arrived. None means that it goes alone."""
        loop = asyncio.get_running_loop()
        if not self._tiny:
            loop.call_soon(self._answer_tiny)
        self._tiny.append((question, future := loop.create_future()))
        return future

    def _answer_tiny(self) -> None:
        waiting, self._tiny = self._tiny, []
        served = self._published.current
        for start in range(0, len(waiting), _MOST_TOGETHER):
            questions, futures = zip(*waiting[start : start + _MOST_TOGETHER], strict=True)
            for future, answer in zip(futures, _together(served, questions), strict=True):
                if not future.cancelled():
                    future.set_result(answer)

    async def _reply_on_thread(self, path: str, body: bytes) -> Reply:
        self.check_room(len(body))
        self.held_bytes += len(body)
        try:
            return await asyncio.wrap_future(
                self._large.submit(self._post(path), body, Allowance())
            )
        finally:
            self.held_bytes -= len(body)


def _together(served: Service, questions: Sequence[Question]) -> Sequence[bytes | None]:
    alone = [None] * len(questions)
    if not isinstance(served, ServedModel):
        return alone
    try:
        return served.answer_together(questions, _SMALL_WORK)
    except Exception:  # The one at fault then gets its own error.
        return alone

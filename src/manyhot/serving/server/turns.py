"""Decide where and when each request is scored, so that none holds up the others."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from manyhot.arrays import Array
from manyhot.serving.server.protocol import Question, Refusal, read_question
from manyhot.serving.server.published import Published
from manyhot.serving.server.scoring import Allowance, ServedModel

# A request within these is answered on the event loop, which a thread's round trip would slow.
SMALL_BODY = 128 << 10
_SMALL_WORK = Allowance(features=1 << 16, predictions=1024, copied_bytes=1 << 18)
# Up to this size, starting a scorer costs more than a request's own rows.
_TINY_BODY = 8 << 10
_TINY_ROWS = 8
_MOST_TOGETHER = 64
# The bodies that are arriving or waiting for their turn, in one worker.
_MAX_HELD_BYTES = 64 << 20

# The body of an answer, and how many rows were scored for it.
Reply = tuple[bytes, int]


class Turns:
    """Tiny requests that arrive together are scored together, and large ones on another thread.

    Attributes:
        held_bytes: of the bodies that are arriving or waiting.
    """

    def __init__(self, published: Published) -> None:
        self.held_bytes = 0
        self._published = published
        self._large = ThreadPoolExecutor(1, "manyhot-large")
        self._tiny: list[tuple[Question, asyncio.Future[bytes | None]]] = []

    def check_room(self) -> None:
        if self.held_bytes > _MAX_HELD_BYTES:
            raise Refusal(429, "too many large requests are waiting; try again")

    async def reply(self, body: bytes) -> Reply:
        if len(body) > SMALL_BODY:
            return await self._reply_on_thread(body)
        question = read_question(body)
        rows = len(question.rows)
        is_plain = not question.context and question.top_k is None
        is_tiny = is_plain and rows <= _TINY_ROWS and len(body) <= _TINY_BODY
        if is_tiny and (answer := await self._with_others(question)):
            return answer, rows
        served = self._published.current
        try:
            answer, unseen = served.answer(question, _SMALL_WORK)
        except Refusal:
            del question  # It takes many times the memory of its body.
        else:
            served.unseen.add(unseen)
            return answer, rows
        return await self._reply_on_thread(body)

    def _with_others(self, question: Question) -> asyncio.Future[bytes | None]:
        """It waits only for requests that have arrived. None means that it must go alone."""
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

    async def _reply_on_thread(self, body: bytes) -> Reply:
        served = self._published.current

        def answer() -> tuple[bytes, Array, int]:
            question = read_question(body)
            return *served.answer(question, Allowance()), len(question.rows)

        self.check_room()
        self.held_bytes += len(body)
        try:
            content, unseen, rows = await asyncio.wrap_future(self._large.submit(answer))
        finally:
            self.held_bytes -= len(body)
        served.unseen.add(unseen)
        return content, rows


def _together(served: ServedModel, questions: Sequence[Question]) -> Sequence[bytes | None]:
    try:
        answers, unseen = served.answer_together(questions, _SMALL_WORK)
    except Exception:  # Each goes alone, and the one at fault then gets its own error.
        return [None] * len(questions)
    served.unseen.add(unseen)
    return answers

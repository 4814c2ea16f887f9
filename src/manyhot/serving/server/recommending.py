"""The routes of a recommender."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

import msgspec

from manyhot.recommending import KIND, saved
from manyhot.recommending.model import MOST_LISTED, MOST_SOURCES, Asked, Listed, RecommenderModel
from manyhot.serving.server.openapi import document
from manyhot.serving.server.protocol import Allowance, Reply, decode

_Name = str | int | float


class _Filtered(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    top_k: Annotated[int, msgspec.Meta(ge=1, le=MOST_LISTED)] = 10
    among: list[_Name] | None = None
    without: list[_Name] | None = None


class UserQuestion(_Filtered, kw_only=True):
    """A list for a user, for a history of items with the oldest first, or for both."""

    user: _Name | None = None
    history: list[_Name] | None = None
    repeats: bool | None = None
    explain: Annotated[int, msgspec.Meta(ge=0, le=MOST_SOURCES)] = 0


class ItemQuestion(_Filtered, kw_only=True):
    """The items that share the most users with one."""

    item: _Name


class ListAnswer(msgspec.Struct, omit_defaults=True, kw_only=True):
    """Best first. With explain, `because` has the items of the history that led to each."""

    items: list[str]
    scores: list[float]
    because: list[list[str]] | None = None
    model: str


_USER_QUESTIONS = msgspec.json.Decoder(UserQuestion)
_ITEM_QUESTIONS = msgspec.json.Decoder(ItemQuestion)


class ServedRecommender:
    """A loaded recommender, with its kernels warm. It has the interface of a `ServedModel`."""

    kind = KIND

    def __init__(self, model: RecommenderModel) -> None:
        self.digest = str(model.digest)
        self._model = model
        # No request then waits for a kernel, or for the order of the names.
        self._recommend(b'{"user": "", "history": [""], "explain": 1}', Allowance())

    @property
    def posts(self) -> Mapping[str, Callable[[bytes, Allowance], Reply]]:
        return {"/recommend": self._recommend, "/similar": self._similar}

    def describe(self) -> dict[str, Any]:
        """The answer to `GET /model`. The names of its files are no caller's business."""
        hidden = "inputs", "input_count"
        return {name: x for name, x in saved.describe(self._model).items() if name not in hidden}

    def openapi(self) -> dict[str, Any]:
        questions = {"/recommend": UserQuestion, "/similar": ItemQuestion}
        return document(self.digest, questions, ListAnswer)

    def id_counts(self) -> Mapping[str, list[float]]:
        return {}

    def _recommend(self, body: bytes, allowance: Allowance) -> Reply:
        question = decode(body, _USER_QUESTIONS, '{"user": USER, "history": [ITEM]}')
        allowance.check_predictions(question.top_k * (1 + question.explain))
        rules = self._model.rules(question.repeats, question.among, question.without)
        listed = self._model.recommend(
            question.user, question.history, Asked(question.top_k, rules, question.explain)
        )
        return self._reply(listed, is_explained=question.explain > 0)

    def _similar(self, body: bytes, _: Allowance) -> Reply:
        question = decode(body, _ITEM_QUESTIONS, '{"item": ITEM}')
        rules = self._model.rules(None, question.among, question.without)
        listed = self._model.similar(question.item, Asked(question.top_k, rules))
        return self._reply(listed, is_explained=False)

    def _reply(self, listed: Listed, *, is_explained: bool) -> Reply:
        because = listed.sources if is_explained else None
        scores = listed.scores.tolist()
        answer = ListAnswer(items=listed.items, scores=scores, because=because, model=self.digest)
        return msgspec.json.encode(answer), 1

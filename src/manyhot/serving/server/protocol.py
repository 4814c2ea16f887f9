"""What a request and its answer hold, and their limits."""

from typing import Annotated, Any

import msgspec

from manyhot.errors import InputError

MAX_BODY_BYTES = 4 << 20
MAX_HEAD_BYTES = 64 << 10
MAX_ROWS = 10_000
MAX_PREDICTIONS = 1 << 20  # rows times the outputs of each
MAX_NESTING = 3  # of lists and objects within one value
MAX_FEATURES = 1 << 21
MAX_COPIED_BYTES = 16 << 20  # of the context's values that must be read for each row
ARRIVAL_SECONDS = 10

_MAX_MESSAGE = 300
_FORM = '{"rows": [{"COLUMN": VALUE}]}'


class Refusal(InputError):
    """A request that gets an error with this HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def _value_type(nesting: int) -> Any:
    """The decoder stops at the first level that a type does not allow."""
    plain = bool | int | float | str | None
    if nesting == 0:
        return plain
    inner = _value_type(nesting - 1)
    return plain | list[inner] | dict[str, inner]  # type: ignore[valid-type]


_Row: Any = dict[str, _value_type(MAX_NESTING)]  # type: ignore[misc]


class Question(msgspec.Struct, forbid_unknown_fields=True):
    """Rows to score. A row's own keys win over those of the context."""

    rows: list[_Row]
    context: _Row | None = None
    top_k: Annotated[int, msgspec.Meta(ge=1)] | None = None


class Answer(msgspec.Struct, omit_defaults=True, kw_only=True):
    """A prediction for each row or, with top_k, for the rows at `indices`, best first.

    With several labels or classes, each is a list in the order of `outputs` in /model.
    """

    predictions: list[float | list[float]]
    indices: list[int] | None = None
    model: str


_decode = msgspec.json.Decoder(Question).decode


def read_question(body: bytes) -> Question:
    try:
        question = _decode(body)
    except msgspec.ValidationError as error:
        raise Refusal(422, _worded(str(error))) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Refusal(400, f"the body is not JSON in UTF-8: {str(error)[:_MAX_MESSAGE]}") from None
    if len(question.rows) > MAX_ROWS:
        raise Refusal(413, f"the request has more than the limit of {MAX_ROWS:,} rows")
    return question


def _worded(message: str) -> str:
    if message.startswith("Expected `bool | int | float | str | null`"):
        place = message.rpartition(" - ")[2]
        return f"a value passes the limit of {MAX_NESTING} levels of nesting, {place}"
    if " - at `$" not in message:  # The fault is in the outermost object.
        return f"{message[:_MAX_MESSAGE]}; a request is {_FORM}, and may have context and top_k"
    return message[:_MAX_MESSAGE]

"""What a request and its answer hold, and their limits."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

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
# Longer than load balancers keep an idle connection, so that none sends on one that is closing.
KEEP_ALIVE_SECONDS = 620

_MAX_MESSAGE = 300
_FORM = '{"rows": [{"COLUMN": VALUE}]}, and /openapi.json lists its other keys'
# Python's `json.dumps` writes these for floats, though JSON lacks them. Strings are stepped over.
_NOT_FINITE = {b"NaN": b"null", b"Infinity": b'"inf"', b"-Infinity": b'"-inf"'}
_STRING_OR_NOT_FINITE = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|NaN|-?Infinity', re.DOTALL)
# What a caller can do where a message advises an option of the command, by that option.
_REMEDIES = {
    "--decimal": "send it as a JSON number",
    "--dates": "write dates with the year first, as in 2024-05-31",
    "--zone": "leave the offset out",
    "--role": "send IDs as integers or strings",
}
_ADVICE = re.compile(rf"; [^;']*({'|'.join(_REMEDIES)})[^;']*$")

Decoded = TypeVar("Decoded")
# The body of an answer, and how many rows were scored for it.
Reply = tuple[bytes, int]


class Refusal(InputError):
    """A request that gets an error with this HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Allowance:
    """How much work a request may cause."""

    features: int = MAX_FEATURES
    predictions: int = MAX_PREDICTIONS
    copied_bytes: int = MAX_COPIED_BYTES

    def check_features(self, count: int) -> None:
        if count > self.features:
            raise Refusal(413, f"the request has more than the limit of {self.features:,} features")

    def check_predictions(self, count: int) -> None:
        if count > self.predictions:
            limit = f"{self.predictions:,} predictions or effects"
            raise Refusal(413, f"the request asks for more than the limit of {limit}")

    def check_copies(self, copied: Mapping[Any, Any], rows: int) -> None:
        if len(msgspec.json.encode(copied)) * rows > self.copied_bytes:
            raise Refusal(
                413,
                "the context's values that must be read for each row pass the limit of "
                f"{self.copied_bytes:,} bytes over all rows",
            )


def _value_type(nesting: int) -> Any:
    """The decoder stops at the first level that a type does not allow."""
    plain = bool | int | float | str | None
    if nesting == 0:
        return plain
    inner = _value_type(nesting - 1)
    return plain | list[inner] | dict[str, inner]  # type: ignore[valid-type]


_Row: Any = dict[str, _value_type(MAX_NESTING)]  # type: ignore[misc]


class Question(msgspec.Struct, forbid_unknown_fields=True):
    """Rows to score. A row's own keys win over those of the context.

    `values` says what each of several labels or classes is worth, for `top_k` and `choose`.
    """

    rows: list[_Row]
    context: _Row | None = None
    top_k: Annotated[int, msgspec.Meta(ge=1)] | None = None
    choose: bool = False
    values: dict[str, float] | None = None
    explain: Annotated[int, msgspec.Meta(ge=1)] | None = None
    uncertainty: bool = False

    @property
    def has_only_rows(self) -> bool:
        asks_for_more = self.top_k or self.choose or self.explain or self.uncertainty
        return not (self.context or self.values or asks_for_more)


class Reason(msgspec.Struct):
    column: str
    effect: float


class Explanation(msgspec.Struct, omit_defaults=True, kw_only=True):
    """The columns with the largest effects. With `base` and `rest` they add up to the logit."""

    explained_class: str | None = None
    base: float
    reasons: list[Reason]
    rest: float


class Answer(msgspec.Struct, omit_defaults=True, kw_only=True):
    """A prediction for each row or, with top_k, for the rows at `indices`, best first.

    With several labels or classes, each is a list in the order of `outputs` in /model.
    `explanations` and `logit_std` go with the predictions. `index` is the chosen row's place in
    the request, and `chance` the probability with which it was chosen.
    """

    predictions: list[float | list[float]]
    indices: list[int] | None = None
    index: int | None = None
    chance: float | None = None
    explanations: list[Explanation | list[Explanation]] | None = None
    logit_std: list[float | list[float]] | None = None
    model: str


_QUESTIONS = msgspec.json.Decoder(Question)


def decode(body: bytes, decoder: msgspec.json.Decoder[Decoded], form: str) -> Decoded:
    """`form` says what a request looks like, for one that is something else altogether."""
    try:
        try:
            return decoder.decode(body)
        except msgspec.DecodeError:
            if b"NaN" not in body and b"Infinity" not in body:
                raise
        strict = _STRING_OR_NOT_FINITE.sub(lambda found: _NOT_FINITE.get(found[0], found[0]), body)
        return decoder.decode(strict)
    except msgspec.ValidationError as error:
        raise Refusal(422, _worded(str(error), form)) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Refusal(400, f"the body is not JSON in UTF-8: {str(error)[:_MAX_MESSAGE]}") from None


def read_question(body: bytes) -> Question:
    question = decode(body, _QUESTIONS, _FORM)
    if len(question.rows) > MAX_ROWS:
        raise Refusal(413, f"the request has more than the limit of {MAX_ROWS:,} rows")
    return question


def in_callers_terms(message: str) -> str:
    """The readers of rows serve the command too, whose options a caller over HTTP cannot pass."""
    return _ADVICE.sub(lambda advice: f"; {_REMEDIES[advice[1]]}", message)


def _worded(message: str, form: str) -> str:
    if message.startswith("Expected `bool | int | float | str | null`"):
        place = message.rpartition(" - ")[2]
        return f"a value passes the limit of {MAX_NESTING} levels of nesting, {place}"
    if " - at `$" not in message:  # The fault is in the outermost object.
        return f"{message[:_MAX_MESSAGE]}; a request is {form}"
    return message[:_MAX_MESSAGE]

"""Settle how a log of positives is read, by its first rows."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from manyhot.data.cells import Cells, cells_of, excerpt
from manyhot.data.features.schema import Column, Schema
from manyhot.data.features.times import holds_times
from manyhot.data.inference.clock import likely_clock, named_clock
from manyhot.data.inference.columns import infer_columns
from manyhot.data.inference.look_ahead import LookAhead
from manyhot.data.inference.numbers import DistinctValues
from manyhot.data.kernels.values import MISSING_IDS
from manyhot.data.log import Log
from manyhot.data.selection import Selection, folded
from manyhot.errors import InputError
from manyhot.models.settings import NO_CLOCK
from manyhot.recommending.options import Choices
from manyhot.recommending.state import Columns
from manyhot.wording import Decision

# Under these names plain numbers are a clock too. Others, such as `watch_time`, may be durations.
_CLOCK_NAMES = ("time", "timestamp", "ts")
# Other flags, such as `is_gift`, say nothing against a row.
_LABEL_NAME = re.compile(
    r"(is|has|did|was)?_?(label|target|y|outcome|response|reward|positive|relevant|click(ed)?"
    r"|conver(ted|sion)|purchased?|bought|buy|liked?|watched|rating)"
)
_NEGATIVES, _POSITIVES = ["0", "-1", "false", "no", "No"], ["1", "+1", "true", "yes", "Yes"]


def settle_columns(log: Log, choices: Choices) -> tuple[Columns, list[Decision]]:
    """The columns, and what was guessed of them."""
    user, item = choices.user, choices.item
    if user is None or item is None:
        raise InputError("name the items' column with --recommend, and the users' with --for")
    selection = Selection(item, None, [user], ignored=choices.ignore)
    look = LookAhead(log, selection)
    first = look.first_blocks[0]
    if first.columns[user] == first.columns[item]:
        raise InputError(f"column {excerpt(item)} cannot hold both the users and the items")
    samples = {name: look.first_values(name) for name in selection.names}
    for name in (user, item):
        DistinctValues.of(sample := samples.pop(name), name).refuse_rounded_ids(sample, name)
    assert selection.layout is not None
    schema = Schema((item,), None, (), (), selection.layout, "")
    clock, why = _choose_clock(log, schema, look, samples, choices.time)
    separators = choices.multi or {}
    if {*map(folded, separators)} - {folded(item)}:
        raise InputError(f"a recommender takes --multi only for its items, {excerpt(item)}")
    separator = next(iter(separators.values()), None)
    columns = Columns(user, item, clock, selection.layout, separator, tuple(choices.ignore))
    decision = Decision(what="clock", chosen=columns.clock_name, why=why, option="--time")
    return columns, [decision, *_possible_labels(samples)]


def _choose_clock(
    log: Log, schema: Schema, look: LookAhead, samples: dict[str, Cells], given: str | None
) -> tuple[Column | None, str]:
    if given is not None:
        return (None if given == NO_CLOCK else named_clock(log, schema, given)), "as asked"
    filled = {name: x for name, x in samples.items() if len(x) and name not in (x.forms or ())}
    timed = [name for name, sample in filled.items() if holds_times(name, sample)]
    columns = infer_columns(look, timed, {}, None)
    timed_schema = Schema(schema.labels, None, columns, (), schema.layout, "")
    if clock := likely_clock(log, timed_schema, (), look):
        return clock, "it has the latest times" if len(timed) > 1 else "it holds times"
    for name, sample in filled.items():
        if folded(name) in _CLOCK_NAMES and DistinctValues.of(sample, name).role != "id":
            return Column(name, "amount"), "it holds numbers, and is named so"
    return None, "no column holds times"


def refuse_negatives(log: Log, columns: Columns) -> None:
    """A column that is named as a label, and is not ignored, must mark no row as a negative."""
    selection = Selection(columns.item, None, layout=columns.layout)
    next(log.repeatable().blocks(selection), None)
    ignored = {*map(folded, (columns.user, *columns.ignored))}
    for name in selection.unread:
        if folded(name) in ignored or not _LABEL_NAME.fullmatch(folded(name)):
            continue
        blocks = log.repeatable().blocks(selection.narrowed([name]))
        # A file is read to its end, since it may be sorted by its label.
        if _has_negatives(islice(blocks, 1) if log.is_stream else blocks, name):
            raise InputError(
                f"column {excerpt(name)} of {log.name} marks some rows as negatives, but a "
                "recommender takes every row for a positive; predict it with --label instead, or "
                "keep only the positive rows, or pass it over with --ignore in training"
            )


def _possible_labels(samples: dict[str, Cells]) -> Iterator[Decision]:
    """A column of 0 and 1 under another name might be a label too, so it is shown."""
    for name, sample in samples.items():
        if not _LABEL_NAME.fullmatch(folded(name)) and _has_negatives([sample], name):
            why = "it holds 0 and 1, but is not named as a label"
            yield Decision(what="no label", chosen=name, why=why, option="--label")


def _has_negatives(blocks: Iterable[Cells], name: str) -> bool:
    """Whether a column holds flags, of which one is false. Counts and stars are no flags."""
    negatives, positives = (cells_of(x, [""], "").ids("") for x in (_NEGATIVES, _POSITIVES))
    allowed = np.concatenate([negatives, positives, MISSING_IDS.view(np.int64)])
    for cells in blocks:
        ids = cells.ids(name)
        if not np.isin(ids, allowed).all():
            return False
        if np.isin(ids, negatives).any():
            return True
    return False


def check_same_columns(columns: Columns, choices: Choices, model: str) -> None:
    """What a training that goes on says of the columns must be what the model has."""
    for flag, given, own in (
        ("--recommend", choices.item, columns.item),
        ("--for", choices.user, columns.user),
        ("--time", choices.time, columns.clock_name),
        ("--multi", next(iter((choices.multi or {}).values()), None), columns.separator or ""),
    ):
        if given is not None and folded(given) != folded(own):
            raise InputError(f"{flag} differs from {model}; drop it, or train anew")

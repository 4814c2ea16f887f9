"""Choose each column's role."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from manyhot.arrays import Array
from manyhot.data.cells import LIST_SEPARATOR, Cells, excerpt
from manyhot.data.features.composing import composed
from manyhot.data.features.declared import declared_columns, declared_crosses
from manyhot.data.features.label_columns import empty_cells
from manyhot.data.features.schema import Column, Schema
from manyhot.data.features.times import holds_times
from manyhot.data.formats.sparse_text import BASE
from manyhot.data.inference import shapes
from manyhot.data.inference.clock import likely_clock
from manyhot.data.inference.lists import ListSample
from manyhot.data.inference.look_ahead import FIRST_ROWS, LookAhead
from manyhot.data.inference.numbers import DistinctValues, distinct_among, range_bits
from manyhot.data.inference.pieces import compact
from manyhot.data.inference.times import spans_a_year, time_column
from manyhot.data.log import Log
from manyhot.data.options import ColumnOptions
from manyhot.data.selection import Selection
from manyhot.errors import InputError
from manyhot.options import as_names

# So many different cells show a column's shape.
_JUDGED_CELLS = 200
# Integers that repeat more often are learned well enough one by one, with no fine ranges.
_MOST_INTEGERS_WITHOUT_RANGES = FIRST_ROWS // 4
# A value that occurs this often is learned well enough by itself. Amounts are counted among ten
# times as many cells as texts, since there may be a thousand codes that look like decimals.
_ENOUGH_REPEATS = 10
_CELLS_OF_AMOUNTS = 10_000
# Of the first values of even so many codes, at most two thirds differ. This spares most counts.
_MOST_DISTINCT_AT_FIRST = 0.75
# With fewer unlabelled rows, a column may be empty in just those by chance.
_LEAST_UNLABELLED = 10
# What a list looks like while it holds one value.
_ROLES_OF_ONE_ITEM = ("id", "integer")
_ROLES_OF_FORMS = {"list": ("multi", "vector", "text", "weighted"), "weighted": ("weighted",)}


def infer_schema(
    log: Log, options: ColumnOptions, loss: str, *, with_clock: bool = False
) -> Schema:
    """How to read each column of a log. It has no classes yet.

    Its `dropped` columns are those that only labelled rows fill.
    """
    offset = options.offset
    selection = Selection(
        options.label,
        options.weight,
        as_names(offset),
        trials=options.trials,
        ignored=options.ignored,
    )
    selection.whole = list(options.roles or ())
    look = LookAhead(log, selection)
    assert selection.layout is not None
    source = look.first_blocks[0].source
    if selection.layout.format == "vw" and BASE in selection.names:
        if offset not in (None, BASE):
            raise InputError(f"{source} has base values, so it takes no other --offset")
        offset = selection.offset = BASE
    special = [
        *(("the label", name) for name in selection.labels),
        ("the weight", selection.weight),
        ("the trials", selection.trials),
        ("the offset", offset),
    ]
    _refuse_double_use(special, look.first_blocks[0].columns)
    taken = {name for _, name in special}
    names = [name for name in selection.names if name not in taken]
    if not names:
        raise InputError(f"{source} has no column to learn from, besides the label")
    forced = declared_columns(options, names, source)
    crosses = tuple(sorted(declared_crosses(options, names, source)))
    asked_for = {*forced, *itertools.chain(*crosses)}
    dropped = _filled_with_label(look, selection.labels, [x for x in names if x not in asked_for])
    if len(dropped) == len(names):
        dropped = ()
    columns = infer_columns(look, [x for x in names if x not in dropped], forced, options.zone)
    labels = tuple(selection.labels)
    schema = Schema(labels, selection.weight, columns, crosses, selection.layout, loss)
    schema = replace(schema, trials=options.trials, offset=offset, dropped=dropped)
    if with_clock:
        return replace(schema, clock=likely_clock(log, schema, options.ignored, look))
    return schema


def _filled_with_label(
    look: LookAhead, labels: Sequence[str], names: Sequence[str]
) -> tuple[str, ...]:
    """The columns that are empty in just the rows with no label.

    Like the chance with which an offer was chosen, they are not known when a prediction is asked.
    """

    def empty_rows(name: str) -> Array:
        return np.concatenate([empty_cells(cells, name) for cells in look.first_rows])

    unlabelled = np.all([*map(empty_rows, labels)], 0)
    if unlabelled.sum() < _LEAST_UNLABELLED or unlabelled.all():
        return ()
    return tuple(name for name in names if np.array_equal(empty_rows(name), unlabelled))


def _refuse_double_use(uses: Sequence[tuple[str, str | None]], places: Mapping[str, int]) -> None:
    taken: dict[int, str] = {}
    for use, name in uses:
        if name is None:
            continue
        if earlier := taken.get(places[name]):
            raise InputError(f"column {name!r} cannot be both {earlier} and {use}")
        taken[places[name]] = use


def infer_columns(
    look: LookAhead, names: Sequence[str], forced: Mapping[str, Column], zone: str | None
) -> tuple[Column, ...]:
    first = {name: look.first_values(name) for name in names}
    evidence = {name: _Evidence(name, values, look, zone) for name, values in first.items()}
    ranged = [name for name in names if evidence[name].needs_range(forced.get(name))]
    for name, values in look.further_values(first, ranged).items():
        evidence[name] = _Evidence(name, values, look, zone)
    return tuple(evidence[name].column(forced.get(name)) for name in names)


class _Evidence:
    """What a column's first real values show."""

    def __init__(self, name: str, sample: Cells, look: LookAhead, zone: str | None) -> None:
        self._name = name
        self._sample = sample
        self._look = look
        self._zone = zone
        self._form = (sample.forms or {}).get(name)
        # Wide digits and the minus sign are judged as a column of numbers would read them.
        as_numbers = composed(compact(sample, [name]), [Column(name, "amount")])
        self._distinct = DistinctValues.of(as_numbers, name)

    @functools.cached_property
    def _holds_times(self) -> bool:
        return not self._form and len(self._sample) > 0 and holds_times(self._name, self._sample)

    def needs_range(self, forced: Column | None) -> bool:
        """Whether it holds times, or amounts whose first ones may be only their smallest."""
        if forced.role == "time" if forced else self._holds_times:
            return True
        role = forced.role if forced else self._distinct.role
        may_be_amount = role == "amount" or self._name in self._sample.float_bits
        return may_be_amount and self._distinct.are_sorted

    def column(self, forced: Column | None) -> Column:
        if forced:
            return self._forced(forced)
        column = self._found()
        if column.role in _ROLES_OF_ONE_ITEM and self._name not in self._sample.float_bits:
            return self._later_list() or column
        if column.role == "amount" and self._amounts_repeat():
            # Its ranges, by which it is crossed, must tell a few versions or codes apart too.
            bits = range_bits(self._distinct.numbers, are_few=True)
            return replace(column, with_ids=True, bits=max(bits, column.bits))
        return column

    def _amounts_repeat(self) -> bool:
        """Whether they may be versions, codes or list prices. One common value says nothing."""
        if len(self._distinct.rows) > _MOST_DISTINCT_AT_FIRST * len(self._sample):
            return False
        if not self._distinct.are_short:
            return False
        counts = self._look.repeats(self._name)[:-1]
        cells = min(counts.sum(), _CELLS_OF_AMOUNTS)
        return bool(0 < distinct_among(counts, cells) <= cells / _ENOUGH_REPEATS)

    def _texts_repeat(self) -> bool:
        """Categories of several words repeat, and free text seldom does, but for runs of rows."""
        counts = self._look.repeats(self._name)
        # The commonest may be a placeholder that fills the first rows.
        counts = counts[:-1] if counts[-1:].sum() > max(FIRST_ROWS, counts.sum() / 2) else counts
        if counts.sum() <= len(self._sample):
            counts = self._distinct.counts
        cells = min(counts.sum(), FIRST_ROWS)
        return bool(distinct_among(counts, cells) < max(shapes.MANY_CELLS, cells / _ENOUGH_REPEATS))

    def _later_list(self) -> Column | None:
        """The column as a list, if that is what it holds past its first rows."""
        later = self._look.later_values(self._name)
        if later is None:
            return None
        evidence = _Evidence(self._name, later, self._look, self._zone)
        if evidence._distinct.role != "id":
            return None
        column = evidence._words()
        return column if column.role == "multi" else None

    def _found(self) -> Column:
        name, sample = self._name, self._sample
        if self._form == "weighted":
            return Column(name, "weighted")
        if self._form == "list":
            return ListSample(sample, name, LIST_SEPARATOR).column()
        if not len(sample):
            return Column(name, "open", zone=self._zone or sample.zones.get(name, "UTC"))
        if self._holds_times:
            return self._time()
        role = self._distinct.role
        if role == "id":
            return self._words()
        self._distinct.refuse_rounded_ids(sample, name)
        is_inexact = sample.float_bits.get(name) == 32 and self._distinct.has_large_ids
        return self._numbers("amount" if is_inexact else role)

    def _forced(self, column: Column) -> Column:
        name, role = self._name, column.role
        if self._form and role not in _ROLES_OF_FORMS[self._form]:
            raise InputError(f"column {excerpt(name)} holds many values, so it cannot be {role}")
        if role == "time":
            return self._time()
        if role == "vector":
            separator = LIST_SEPARATOR if self._form else shapes.vector_separator(self._texts())
            return ListSample(self._sample, name, separator).vector()
        if role == "text" or self._form == "weighted":
            return column
        if role not in ("multi", "weighted"):
            return self._numbers(role)
        lists = ListSample(self._sample, name, column.separator or " ")
        if lists.hold_amounts or (role == "weighted" and self._distinct.role == "amount"):
            cure = "amount" if self._distinct.role == "amount" else "vector"
            raise InputError(
                f"column {excerpt(name)} holds decimals, each of which would be an ID of its own; "
                f"give it the role {cure} with --role"
            )
        if role == "multi":
            return lists.ids()
        return replace(column, separator=shapes.pair_separator(self._texts()))

    def _texts(self) -> list[str]:
        rows = self._distinct.rows[:_JUDGED_CELLS]
        return [text.strip() for text in self._sample.texts(rows, self._name)]

    def _words(self) -> Column:
        name, texts = self._name, self._texts()
        if {text.lower() for text in texts} <= {"true", "false"}:
            return Column(name, "id", is_flag=True)
        if shapes.are_plain(texts):
            return Column(name, "id")
        if shapes.are_named_values(texts):
            return Column(name, "weighted")
        if shapes.have_decimal_values(texts) and (separator := shapes.pair_separator(texts)):
            return Column(name, "weighted", separator)
        if separator := shapes.list_separator(texts):
            return ListSample(self._sample, name, separator).column()
        is_text = shapes.have_several_words(texts) and not self._texts_repeat()
        return Column(name, "text" if is_text else "id")

    def _numbers(self, role: str) -> Column:
        amounts = self._distinct.numbers
        if role != "amount":
            has_ranges = role == "integer" and len(amounts) > _MOST_INTEGERS_WITHOUT_RANGES
            bits = range_bits(amounts) if has_ranges else 0
            return Column(self._name, role, bits=bits, large_ids=self._distinct.has_large_ids)
        if self._distinct.are_sorted:
            far = np.concatenate([x.numbers(self._name)[1] for x in self._look.far_rows()])
            amounts = np.unique(far[:: max(len(far) // FIRST_ROWS, 1)])
        return Column(self._name, role, bits=range_bits(amounts))

    def _time(self) -> Column:
        column = time_column(self._name, self._sample, self._look, self._zone)
        has_months = not len(self._sample) or spans_a_year(column, self._look)
        return replace(column, has_months=has_months)

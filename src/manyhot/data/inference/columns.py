"""Choose each column's role."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from manyhot.data.cells import LIST_SEPARATOR, Cells, excerpt
from manyhot.data.features.declared import declared_columns, declared_crosses
from manyhot.data.features.schema import Column, Schema
from manyhot.data.features.times import TimeColumn, digits_order, holds_times, written_zone
from manyhot.data.formats.sparse_text import BASE
from manyhot.data.inference import shapes
from manyhot.data.inference.lists import Lists
from manyhot.data.inference.numbers import Distinct, range_bits
from manyhot.data.inference.samples import SAMPLE_ROWS, Sampler
from manyhot.data.log import Log
from manyhot.data.options import ColumnOptions
from manyhot.data.selection import Selection
from manyhot.errors import InputError
from manyhot.options import as_names

_JUDGED_CELLS = 200
_YEAR = 365 * 86_400
# What a list looks like while it holds one value.
_ROLES_OF_ONE_ITEM = ("id", "integer")
_ROLES_OF_FORMS = {"list": ("multi", "vector", "text", "weighted"), "weighted": ("weighted",)}


def infer_schema(log: Log, options: ColumnOptions, loss: str) -> Schema:
    """How to read each column of a log. It has no classes yet."""
    offset = options.offset
    selection = Selection(
        options.label,
        options.weight,
        as_names(offset),
        trials=options.trials,
        ignored=options.ignored,
    )
    selection.whole = list(options.roles or ())
    sampler = Sampler(log, selection)
    assert selection.layout is not None
    source = sampler.blocks[0].source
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
    _refuse_double_use(special, sampler.blocks[0].columns)
    taken = {name for _, name in special}
    names = [name for name in selection.names if name not in taken]
    if not names:
        raise InputError(f"{source} has no column to learn from, besides the label")
    forced = declared_columns(options, names, source)
    crosses = tuple(sorted(declared_crosses(options, names, source)))
    columns = infer_columns(sampler, names, forced, options.zone)
    labels = tuple(selection.labels)
    schema = Schema(labels, selection.weight, columns, crosses, selection.layout, loss)
    return replace(schema, trials=options.trials, offset=offset)


def _refuse_double_use(uses: Sequence[tuple[str, str | None]], places: Mapping[str, int]) -> None:
    taken: dict[int, str] = {}
    for use, name in uses:
        if name is None:
            continue
        if earlier := taken.get(places[name]):
            raise InputError(f"column {name!r} cannot be both {earlier} and {use}")
        taken[places[name]] = use


def infer_columns(
    sampler: Sampler, names: Sequence[str], forced: Mapping[str, Column], zone: str | None
) -> tuple[Column, ...]:
    return tuple(
        _Evidence(name, sample, sampler, zone).column(forced.get(name))
        for name, sample in sampler.values(names).items()
    )


class _Evidence:
    """What a column's first real values show."""

    def __init__(self, name: str, sample: Cells, sampler: Sampler, zone: str | None) -> None:
        self._name = name
        self._sample = sample
        self._sampler = sampler
        self._zone = zone
        self._form = (sample.forms or {}).get(name)
        self._distinct = Distinct.of(sample, name)

    def column(self, forced: Column | None) -> Column:
        if forced:
            return self._forced(forced)
        column = self._found()
        if column.role in _ROLES_OF_ONE_ITEM:
            return self._later_list() or column
        return column

    def _later_list(self) -> Column | None:
        """The column as a list, if that is what it holds past its first rows."""
        later = self._sampler.later_values(self._name)
        if later is None:
            return None
        evidence = _Evidence(self._name, later, self._sampler, self._zone)
        if evidence._distinct.role != "id":
            return None
        column = evidence._words()
        return column if column.role == "multi" else None

    def _found(self) -> Column:
        name, sample = self._name, self._sample
        if self._form == "weighted":
            return Column(name, "weighted")
        if self._form == "list":
            return Lists(sample, name, LIST_SEPARATOR).column()
        if not len(sample):
            return Column(name, "open", zone=self._zone or sample.zones.get(name, "UTC"))
        if holds_times(name, sample):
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
            return Lists(self._sample, name, separator).vector()
        if role == "text" or self._form == "weighted":
            return column
        if role not in ("multi", "weighted"):
            return self._numbers(role)
        lists = Lists(self._sample, name, column.separator or " ")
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
            return Lists(self._sample, name, separator).column()
        is_text = shapes.are_free_text(texts, len(self._distinct.rows), len(self._sample))
        return Column(name, "text" if is_text else "id")

    def _numbers(self, role: str) -> Column:
        amounts = self._distinct.numbers
        if role != "amount":
            # Integers that repeat often are learned well enough one by one.
            has_ranges = role == "integer" and len(amounts) > SAMPLE_ROWS / 4
            bits = range_bits(amounts) if has_ranges else 0
            return Column(self._name, role, bits=bits, large_ids=self._distinct.has_large_ids)
        steps = np.diff(amounts)
        if len(steps) > 1 and ((steps > 0).all() or (steps < 0).all()):
            amounts = self._sampler.spread_amounts(self._name)
        return Column(self._name, role, bits=range_bits(amounts))

    def _time(self) -> Column:
        name, sample = self._name, self._sample
        if not len(sample):
            return Column(name, "time", bits=1, zone=self._zone or sample.zones.get(name, "UTC"))
        order = digits_order(name, sample)
        zone = self._zone or written_zone(name, sample, order)
        column = Column(name, "time", bits=1, date_order=order, zone=zone)
        reader = TimeColumn(column)
        # Whole blocks first, since a later date may settle the order of day and month.
        for cells in self._sampler.blocks:
            reader.seconds(cells)
        if np.isnan(reader.seconds(sample)).all():
            raise sample.fault(0, name, "which is not a time in a spelling that manyhot reads")
        # Within one year, a month is no season. It would take a lasting change for its own effect.
        is_short = self._sampler.ends_within(name, reader.seconds, _YEAR)
        return replace(column, bits=0 if is_short else 1, date_order=reader.order or order)

"""Say in words what a feature stands for. A model holds only hashes, so this takes a row of it."""

import calendar
import re
from dataclasses import replace

import numpy as np

from manyhot.data.batch import Batch
from manyhot.data.cells import Cells, cells_of, text_ids
from manyhot.data.features.schema import Column, Schema
from manyhot.data.features.times import TimeColumn
from manyhot.data.kernels.free_text import ALONE, BREAK, SILENT, letter_table
from manyhot.data.kernels.lists import find_items, place_ids
from manyhot.data.kernels.values import DECIMAL, INTEGER

_EMPTY = "(empty)"
_SHOWN_CHARACTERS = 40
_PLACE_OF_EXACT_AMOUNT = 2
_CLOCK_PARTS = ("{day} {hour}", "{hour}", "{day}", "the month of {text}", "the year of {text}")


def feature_name(schema: Schema, cells: Cells, batch: Batch, feature: int) -> str:
    row = int(np.searchsorted(batch.offsets, feature, "right")) - 1
    cells, one = cells.slice(row, row + 1), batch.slice(row, row + 1)
    field = batch.fields[feature]
    place = int(feature - batch.offsets[row] - np.searchsorted(one.fields, field))
    if field < len(schema.columns):
        return _name(schema.columns[field], cells, place, batch.ids[feature])
    names = []
    for member in schema.crosses[field - len(schema.columns)]:
        column = schema.columns[number := schema.names.index(member)]
        ids = one.ids[one.fields == number]
        place, choice = divmod(place, len(ids) if column.holds_many else 1)
        names.append(_name(column, cells, choice, ids[choice]))
    return " \N{MULTIPLICATION SIGN} ".join(names)


def _name(column: Column, cells: Cells, place: int, id_: int) -> str:
    """`place` is the feature's number among those of its cell."""
    text = cells.cell(0, column.name).strip(" ")
    if column.role == "multi":
        values = _list_values(column, cells)
        if not values:
            return _EMPTY
        items = cells_of(values, [""], "")
        found = np.flatnonzero((items.ids("") == id_) | (items.plain_ids("") == id_))
        return values[found[0]] if len(found) else f"one of {text[:_SHOWN_CHARACTERS]}"
    if column.role == "text":
        return _words_name(text, place)
    if column.role == "weighted":
        names = [token.partition(":")[0] for token in re.split(r"[\s|]+", text)]
        found = np.flatnonzero(text_ids(names) == id_)
        return (
            names[found[0]] if len(found) else f"a range or pair among {text[:_SHOWN_CHARACTERS]}"
        )
    if column.role == "vector":
        places = np.flatnonzero(place_ids(len(column.centres)) == id_)
        if len(places):
            return f"number {places[0] + 1}"
    if column.role in ("vector", "sizes"):
        return (
            f"a range among {cells.shown(0, column.name)[:_SHOWN_CHARACTERS]}" if text else _EMPTY
        )
    if column.holds_times:
        known_order = replace(column, date_order=column.date_order or "mdy")
        seconds = TimeColumn(known_order).seconds(cells)[0]
        if not np.isnan(seconds):
            day, hour = calendar.day_name[int(seconds // 86_400 + 3) % 7], int(seconds // 3600 % 24)
            return _CLOCK_PARTS[place].format(day=day, hour=f"{hour:02}:00", text=text)
    if column.role in ("integer", "amount", "open"):
        kind = cells.numbers(column.name)[0][0]
        is_exact = column.with_ids and place == _PLACE_OF_EXACT_AMOUNT
        if not is_exact and (
            place or kind == DECIMAL or (kind == INTEGER and column.role == "amount")
        ):
            return f"about {text}"
    return text or _EMPTY


def _list_values(column: Column, cells: Cells) -> list[str]:
    place = cells.columns[column.name]
    start, end = cells.spans[0, place]
    items = np.empty((end - start + 1, 2), np.int32)
    count = np.zeros(1, np.int64)
    find_items(cells.text, cells.spans, place, column.mark, items, count)
    values = (
        str(cells.text[left:right].data, "utf-8", "replace") for left, right in items[: count[0]]
    )
    return [value for value in values if value]


def _words_name(text: str, place: int) -> str:
    """The features of a text are the whole, the first word, and each later word and its pair."""
    if place == 0:
        return text or _EMPTY
    table = letter_table()
    spaced = []
    for char in text:
        letter = table[ord(char)] if ord(char) < len(table) else ALONE
        if letter != SILENT:
            spaced.append(" " if letter == BREAK else f" {char} " if letter & ALONE else char)
    words = "".join(spaced).lower().split()
    last, is_pair = divmod(place, 2)
    if last >= len(words):
        return text
    return f"{words[last - 1]} {words[last]}" if is_pair and last else words[last]

"""Choose how to read each column, from the first rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from manyhot.arrays import Array
from manyhot.data.cells import LIST_SEPARATOR, Cells, cells_of, excerpt
from manyhot.data.features.declared import declared_columns, declared_crosses
from manyhot.data.features.schema import Column, Schema
from manyhot.data.features.times import TimeColumn, digits_order, holds_times
from manyhot.data.kernels.values import AMBIGUOUS, DECIMAL, INTEGER, TEXT
from manyhot.data.log import Log
from manyhot.data.options import ColumnOptions
from manyhot.data.selection import Selection
from manyhot.errors import InputError

SAMPLE_ROWS = 1_000
_MAX_SAMPLE_BYTES = 256 << 20
# A column of numbers may spell "missing" in this many ways, such as NA, null and ?.
_MISSING_SPELLINGS = 3
_RANGES_WANTED = 6
_MAX_BITS = 12
_LONG_SPAN_SECONDS = 366 * 86_400


def infer_schema(log: Log, options: ColumnOptions, loss: str) -> Schema:
    """How to read each column, by the log's first rows. It has no classes yet."""
    selection = Selection(options.label, options.weight, ignored=options.ignored)
    blocks = _first_blocks(log, selection)
    last_rows = SAMPLE_ROWS - sum(map(len, blocks[:-1]))
    sample = [*blocks[:-1], blocks[-1].slice(0, last_rows)]
    label, weight = selection.label, selection.weight
    assert label is not None and selection.layout is not None
    places, source = sample[0].columns, sample[0].source
    if weight is not None and places[weight] == places[label]:
        raise InputError(f"column {label!r} cannot be both the label and the weight")
    names = [name for name in selection.names if name not in (label, weight)]
    if not names:
        raise InputError(f"{source} has no column to learn from, besides the label")
    forced = declared_columns(options, names, source)
    crosses = tuple(sorted(declared_crosses(options, names, source)))
    columns = tuple(_infer_column(name, forced.get(name), blocks, sample) for name in names)
    return Schema(label, weight, columns, crosses, selection.layout, loss)


def _first_blocks(log: Log, selection: Selection) -> list[Cells]:
    """Only the last of them passes SAMPLE_ROWS."""
    blocks: list[Cells] = []
    rows = size = 0
    for cells in log.repeatable().blocks(selection):
        blocks.append(cells)
        rows += len(cells)
        size += cells.text.nbytes
        if rows >= SAMPLE_ROWS or size >= _MAX_SAMPLE_BYTES:
            break
    if not blocks:
        raise log.no_rows()
    return blocks


def _infer_column(
    name: str, forced: Column | None, blocks: Sequence[Cells], sample: Sequence[Cells]
) -> Column:
    form = (sample[0].forms or {}).get(name)
    if form and forced and (form, forced.role) not in (("list", "multi"), ("weighted",) * 2):
        raise InputError(f"column {excerpt(name)} holds many values, so it cannot be {forced.role}")
    if form == "weighted":
        return Column(name, form)
    if form == "list":
        return forced or _infer_list(name, sample)
    if forced.role == "time" if forced else holds_times(name, sample):
        return _infer_time(name, blocks, sample)

    kinds, amounts = _distinct_values(name, sample)
    column = forced or Column(name, _infer_role(kinds))
    # Integers that repeat often are learned well enough one by one.
    if column.role == "amount" or (column.role == "integer" and len(amounts) > SAMPLE_ROWS / 4):
        return replace(column, bits=_infer_bits(amounts))
    return column


def _distinct_values(name: str, sample: Sequence[Cells]) -> tuple[Array, Array]:
    """Their kinds and amounts. Then neither a common filler nor a stray cell decides."""
    kinds, amounts, ids = map(
        np.concatenate, zip(*(cells.numbers(name) for cells in sample), strict=True)
    )
    distinct = np.unique(ids, return_index=True)[1]
    kinds, amounts = kinds[distinct], amounts[distinct]
    return kinds, amounts[(kinds == INTEGER) | (kinds == DECIMAL)]


def _infer_list(name: str, sample: Sequence[Cells]) -> Column:
    texts = (cells.cell(row, name) for cells in sample for row in range(len(cells)))
    values = [value for text in texts for value in text.split(LIST_SEPARATOR, 100)[:100]]
    kinds, amounts = _distinct_values(name, [cells_of(values, [name], sample[0].source)])
    if _infer_role(kinds) == "amount":
        return Column(name, "vector", LIST_SEPARATOR, _infer_bits(amounts))
    return Column(name, "multi", LIST_SEPARATOR)


def _infer_time(name: str, blocks: Sequence[Cells], sample: Sequence[Cells]) -> Column:
    order = digits_order(name, sample)
    reader = TimeColumn(name, order)
    # Whole blocks, since a later date may settle the order of day and month.
    seconds = np.concatenate([reader.seconds(cells) for cells in blocks])[:SAMPLE_ROWS]
    seconds = seconds[~np.isnan(seconds)]
    if not len(seconds):
        raise sample[0].fault(0, name, "which is not a time in a spelling that manyhot reads")
    long_span = np.ptp(seconds) > _LONG_SPAN_SECONDS
    return Column(name, "time", bits=int(long_span), date_order=reader.order or order)


def _infer_role(kinds: Array) -> str:
    counts = np.bincount(kinds, minlength=AMBIGUOUS + 1)
    words, numbers = counts[TEXT], counts[[INTEGER, DECIMAL, AMBIGUOUS]].sum()
    if words > max(min(numbers, _MISSING_SPELLINGS), numbers / 10):
        return "id"
    return "amount" if counts[DECIMAL] > numbers / 10 else "integer"


def _infer_bits(amounts: Array) -> int:
    """One range per doubling suits counts, but would put all latitudes or prices in one."""
    margin = len(amounts) // 20
    middle = np.sort(amounts)[margin : len(amounts) - margin]
    patterns = np.clip(middle, -1e38, 1e38).astype(np.float32).view(np.uint32)
    wanted = min(_RANGES_WANTED, len(middle) // _RANGES_WANTED)
    enough = (
        bits for bits in range(_MAX_BITS) if len(np.unique(patterns >> (23 - bits))) >= wanted
    )
    return next(enough, _MAX_BITS)

"""Tell words, whole numbers and amounts apart."""

import re
from dataclasses import dataclass

import numpy as np

from manyhot.arrays import Array
from manyhot.data.cells import Cells
from manyhot.data.features.checks import EXACT_IN_FLOAT32, ROUNDED_ID
from manyhot.data.kernels.values import AMBIGUOUS, DECIMAL, INTEGER, TEXT

# A column of numbers may hold this many different words, such as "refused" and "other".
_STRAY_WORDS = 3
# A kind of value that has a smaller share of the different values is a stray, and decides nothing.
_STRAY_SHARE = 0.1
# Ranges are made finer until the amounts fill this many, once one in twenty is cut off each end.
_RANGES_WANTED = 6
_ONE_OUTLIER_IN = 20
# The finest range is 4 bits finer still, and then has 16 of float32's 23.
_MAX_BITS = 12
_FRACTION_BITS, _LARGEST_FLOAT32 = 23, 1e38
# So many digits come through float32, JSON and a spreadsheet as they were typed.
_TYPED_DIGITS = 6
# From where a float loses digits, up to the largest 64-bit ID.
_LONG_IDS = 1e15, 2.0**64
# A spreadsheet shows only the first digits of a number from this size on.
_LEAST_ROUNDED, _ROUNDED = 1e11, re.compile(r" *\d[.,]\d{2,5}E\+1[1-9] *")


@dataclass(frozen=True)
class DistinctValues:
    """The different values of a sample, so that neither a common one nor a stray one decides.

    Attributes:
        rows: where each is first, in the order of the rows.
        counts: how often each occurs.
    """

    rows: Array
    counts: Array
    kinds: Array
    amounts: Array

    @staticmethod
    def of(sample: Cells, name: str) -> "DistinctValues":
        kinds, amounts, ids = sample.numbers(name)
        _, rows, counts = np.unique(ids, return_index=True, return_counts=True)
        order = np.argsort(rows)
        rows = rows[order]
        return DistinctValues(rows, counts[order], kinds[rows], amounts[rows])

    @property
    def numbers(self) -> Array:
        numbers: Array = self.amounts[(self.kinds == INTEGER) | (self.kinds == DECIMAL)]
        return numbers

    @property
    def are_sorted(self) -> bool:
        steps = np.diff(self.numbers)
        return len(steps) > 1 and bool((steps > 0).all() or (steps < 0).all())

    @property
    def are_short(self) -> bool:
        """Whether nearly all numbers have few digits. Longer ones are rounded by each writer."""
        rounded = np.array([float(f"{x:.{_TYPED_DIGITS}g}") for x in self.numbers.tolist()])
        is_short = np.isclose(rounded, self.numbers, rtol=np.finfo(np.float32).eps, atol=0)
        return bool(is_short.sum() > (1 - _STRAY_SHARE) * len(is_short))

    @property
    def role(self) -> str:
        counts = np.bincount(self.kinds, minlength=AMBIGUOUS + 1)
        words, numbers = counts[TEXT], counts[[INTEGER, DECIMAL, AMBIGUOUS]].sum()
        if words > max(min(numbers, _STRAY_WORDS), _STRAY_SHARE * numbers):
            return "id"
        return "amount" if counts[DECIMAL] > _STRAY_SHARE * numbers else "integer"

    @property
    def _large(self) -> Array:
        large: Array = (self.kinds == INTEGER) & (np.abs(self.amounts) > EXACT_IN_FLOAT32)
        return large

    @property
    def has_large_ids(self) -> bool:
        """Whether many are whole numbers that float32 would round."""
        return bool(self._large.sum() > _STRAY_SHARE * len(self.rows))

    def refuse_rounded_ids(self, sample: Cells, name: str) -> None:
        """Amounts that all have the size of 64-bit IDs are IDs that have passed through floats."""
        decimals = self.kinds == DECIMAL
        sizes = np.abs(self.amounts[decimals])
        if self.role == "amount" and ((_LONG_IDS[0] <= sizes) & (sizes <= _LONG_IDS[1])).all():
            raise sample.fault(self.rows[decimals.argmax()], name, ROUNDED_ID)
        for row in self.rows[self.amounts >= _LEAST_ROUNDED] if self.role == "integer" else ():
            if _ROUNDED.fullmatch(sample.cell(row, name)):
                raise sample.fault(row, name, ROUNDED_ID)
        # Large counts seldom repeat, and lose nothing that matters.
        if sample.float_bits.get(name) == 32 and self.role == "integer" and self.has_large_ids:
            repeated = self._large & (self.counts > 1)
            if self.counts[repeated].sum() > _STRAY_SHARE * self.counts[self._large].sum():
                raise sample.fault(self.rows[repeated.argmax()], name, ROUNDED_ID)


def distinct_among(counts: Array, cells: int) -> float:
    """How many values to expect among so many cells, drawn at random from those that were counted.

    Unlike a count among the first cells, it is the same in any order of the rows.
    """
    passed_over = 1 - cells / max(counts.sum(), 1)
    return float((1 - passed_over**counts).sum())


def range_bits(amounts: Array, *, are_few: bool = False) -> int:
    """One range per doubling suits counts, but would put all latitudes or prices in one.

    If the different `amounts` `are_few` because they repeat, each may get a range of its own.
    """
    margin = len(amounts) // _ONE_OUTLIER_IN
    middle = np.sort(amounts)[margin : len(amounts) - margin]
    patterns = (
        np.clip(middle, -_LARGEST_FLOAT32, _LARGEST_FLOAT32).astype(np.float32).view(np.uint32)
    )
    wanted = min(_RANGES_WANTED, len(middle) if are_few else len(middle) // _RANGES_WANTED)
    for bits in range(_MAX_BITS):
        if len(np.unique(patterns >> (_FRACTION_BITS - bits))) >= wanted:
            return bits
    return _MAX_BITS

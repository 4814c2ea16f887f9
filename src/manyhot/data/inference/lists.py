"""Tell lists of IDs from vectors, and measure a vector's places."""

import re
import warnings
from dataclasses import replace

import numpy as np

from manyhot.arrays import Array
from manyhot.data.cells import Cells, excerpt, number_room
from manyhot.data.features.schema import Column
from manyhot.data.inference.numbers import DistinctValues, range_bits
from manyhot.data.kernels.features import MAX_ROW_FEATURES
from manyhot.data.kernels.lists import find_items, read_amounts
from manyhot.errors import InputError

# So many values tell their kind, and with fewer lists their places show no pattern.
_MAX_JUDGED_VALUES = 20_000
_MIN_JUDGED_LISTS = 20
# So few different decimals are learned well enough as IDs.
_FEW_DECIMALS = 50
# Lists of decimals are vectors unless they have more lengths, and the usual one a smaller share.
# Lists of whole numbers are likelier IDs, so nearly all must have one length.
_MOST_LENGTHS_OF_VECTORS = 2
_USUAL_SHARE_OF_DECIMALS, _USUAL_SHARE_OF_INTEGERS = 0.8, 0.99
# Flags take two values, and a third for a missing one. Ranges tell no more of them.
_VALUES_OF_FLAGS = 3
# Scores on a short scale have no more different values than this, and IDs far more.
_VALUES_FOR_EACH_PLACE = 2
# IDs would have half of their values in the upper half of their range. Counts have under this.
_UPPER_SHARE_OF_COUNTS = 0.25
# The places of a list of IDs explain next to none of the variance of its values' ranks.
_VARIANCE_BY_PLACE = 0.25
_VECTOR_NAME = re.compile(r"dense|vec|emb|counts", re.IGNORECASE)
# Counts and scores stay below this, and hashed IDs do not.
_SMALL = 2**15
# A short vector holds unrelated measures, whose effects need not be linear.
_MAX_LENGTH_WITH_SIZES = 16
# Larger sizes are cut off here, so that one outlier does not set a scale.
_OUTLIER_PERCENTILE = 99


class ListSample:
    """The values of a sample of lists."""

    def __init__(self, sample: Cells, name: str, separator: str) -> None:
        self._sample = sample
        self._column = Column(name, "multi", separator)
        items = np.empty((MAX_ROW_FEATURES, 2), np.int32)
        lengths = np.empty(len(sample), np.int64)
        rows = find_items(sample.text, sample.spans, 0, self._column.mark, items, lengths)
        self._lengths = lengths[:rows]
        self._items = items[: self._lengths.sum()]
        spans = self._items[:_MAX_JUDGED_VALUES, None]
        records = sample.records[:rows].repeat(self._lengths)[:_MAX_JUDGED_VALUES]
        self._values = replace(sample, spans=np.ascontiguousarray(spans), records=records)
        self._distinct = DistinctValues.of(self._values, name)
        counts = np.bincount(self._lengths[self._lengths > 0], minlength=1)
        self._length = int(counts.argmax())
        self._usual_share = counts.max() / max(counts.sum(), 1)
        self._different_lengths = np.count_nonzero(counts)

    @property
    def hold_amounts(self) -> bool:
        """Whether most values are decimals that do not repeat, which make useless IDs."""
        distinct = len(self._distinct.rows)
        return self._distinct.role == "amount" and distinct > max(
            len(self._values) / 2, _FEW_DECIMALS
        )

    def column(self) -> Column:
        role = self._distinct.role
        self._distinct.refuse_rounded_ids(self._values, self._column.name)
        if role == "amount":
            # A few lists of another length are faulty vectors, and reading names the first.
            has_many_lengths = self._different_lengths > _MOST_LENGTHS_OF_VECTORS
            varies = has_many_lengths and self._usual_share < _USUAL_SHARE_OF_DECIMALS
            if varies or self._length == 1:
                return replace(self._column, role="sizes", bits=range_bits(self._distinct.numbers))
            return self.vector()
        is_even = self._length > 1 and self._usual_share >= _USUAL_SHARE_OF_INTEGERS
        if is_even and self._are_measures():
            return self.vector()
        return self.ids()

    def ids(self) -> Column:
        return replace(self._column, large_ids=self._distinct.has_large_ids)

    def vector(self) -> Column:
        name = self._column.name
        if not self._length:
            raise InputError(
                f"{self._sample.source}: column {excerpt(name)} has no values in its first rows, "
                "so the length of its vectors is unknown"
            )
        matrix = self._matrix()
        centres, scales = _standards(np.where(np.isinf(matrix), np.nan, matrix))
        are_flags = len(self._distinct.rows) <= _VALUES_OF_FLAGS
        return replace(
            self._column,
            role="vector",
            bits=range_bits(self._distinct.numbers),
            centres=tuple(centres.tolist()),
            scales=tuple(scales.tolist()),
            with_sizes=1 < self._length <= _MAX_LENGTH_WITH_SIZES and not are_flags,
        )

    def _matrix(self) -> Array:
        """The lists of the usual length. NaN is missing, and infinity is no number."""
        items = self._items[(self._lengths == self._length).repeat(self._lengths)]
        amounts = np.empty(len(items))
        read_amounts(self._sample.text, items, self._sample.number_style, number_room(), amounts)
        return amounts.reshape(-1, self._length)

    def _are_measures(self) -> bool:
        """Whether lists of whole numbers, all of one length, hold counts or flags and not IDs."""
        matrix = self._matrix()
        if np.isinf(matrix).any():
            return False
        matrix = np.nan_to_num(matrix)
        name = self._column.name
        if _VECTOR_NAME.search(name):
            return True
        if np.median(np.abs(matrix)) > _SMALL or _are_padded(matrix):
            return False
        values = np.unique(matrix)
        if name in self._sample.float_bits or values[0] < -1:
            return True
        if len(matrix) < _MIN_JUDGED_LISTS:
            return False
        if _have_few_values(matrix, values):
            return True
        return _are_like_counts(matrix, values) or _differ_by_place(matrix)


def _are_padded(matrix: Array) -> bool:
    """Whether short lists are filled up at one end, with a value that occurs nowhere else."""
    for lists in (matrix, matrix[:, ::-1]):
        for filler in (0, -1):
            is_filler = lists == filler
            only_trails = (is_filler[:, 1:] >= is_filler[:, :-1]).all()
            if only_trails and is_filler[:, -1].any() and len(np.unique(lists)) > _VALUES_OF_FLAGS:
                return True
    return False


def _have_few_values(matrix: Array, values: Array) -> bool:
    """Whether the lists hold just two values, or so few that most lists have one twice."""
    if len(values) > _VALUES_FOR_EACH_PLACE * matrix.shape[1]:
        return False
    has_repeat = (np.diff(np.sort(matrix, 1), axis=1) == 0).any(1)
    return bool(has_repeat.sum() > len(matrix) / 2) or len(values) < _VALUES_OF_FLAGS


def _are_like_counts(matrix: Array, values: Array) -> bool:
    """Counts start at 0 and thin out, while IDs fill their range."""
    return bool(values[0] == 0 and (matrix > values[-1] / 2).mean() < _UPPER_SHARE_OF_COUNTS)


def _differ_by_place(matrix: Array) -> bool:
    """Whether the places have sizes of their own, other than by being sorted."""
    steps = np.diff(matrix, axis=1)
    if (steps >= 0).all() or (steps <= 0).all():
        return False
    ranks = np.searchsorted(np.sort(matrix, None), matrix)
    return bool(ranks.mean(0).var() > _VARIANCE_BY_PLACE * ranks.var())


def _standards(matrix: Array) -> tuple[Array, Array]:
    """Each place's centre and scale. Together the places weigh as much as one ID.

    The centre is the median and the scale leaves out the rows at it, so sparse places stay sparse
    and a rare flag is not blown up.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # A place may have no value.
        centres = np.nan_to_num(np.nanmedian(matrix, 0)).astype(np.float32)
    sizes = np.nan_to_num(np.abs(matrix - centres))
    usual = np.percentile(sizes, _OUTLIER_PERCENTILE, 0)
    sizes = np.minimum(sizes, np.where(usual > 0, usual, np.inf))
    counts = np.count_nonzero(sizes, 0)
    scales = np.sqrt(np.square(sizes).sum(0) / np.maximum(counts, 1))
    scales[counts == 0] = scales.max() or np.abs(centres).max() or 1
    return centres, scales * np.sqrt(max(counts.sum() / len(matrix), 1))

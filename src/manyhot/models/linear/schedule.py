"""Where a log is cut into pieces, and how many of those may be learned at once.

Pieces that are learned at once each correct the same errors, and their corrections are added up.
That does no harm while they hold a small share of all that is known. Every size here follows from
the rows alone, so no result depends on the threads or on how rows come in batches.
"""

from dataclasses import dataclass

# A piece's IDs are to stay in the cache, and yet its work must dwarf its calls from Python.
_LEAST_FEATURES, _MOST_FEATURES = 1 << 18, 1 << 20
_MOST_ROWS = 1 << 15
_MOST_NUMBERS = 1 << 22  # features, times outputs
_MOST_LANES, _USUAL_LANES = 16, 4
# An intercept remembers a twelfth of the rows, and swings unless well fewer are outstanding.
_LEAST_KNOWN_PER_OUTSTANDING = 32
# Ranks have no in-turn start, and their first pieces cannot be fewer at once.
_CAUTION_OF_RANKS = 2
_LEAST_ROWS_OF_RANKS = 8
# Nothing is outstanding after each of this many parts of the rows so far, so a run can pause.
_PAUSES_PER_DOUBLING = 4
_MOST_ROWS_BETWEEN_PAUSES = 1 << 20


@dataclass(frozen=True)
class Schedule:
    """`known` is how many different rows the model knows, and `place` where its pass stands.

    Attributes:
        row_features: how many a row has on average.
    """

    row_features: float
    outputs: int
    ranks: int

    @property
    def most_features(self) -> int:
        """The most in one rank's share of a piece, should rows grow."""
        return _MOST_NUMBERS // self.outputs

    def is_in_turn(self, known: int) -> bool:
        """Whether pieces are learned one after another, so that their ends do not matter."""
        return known < self._end_of_turns

    def piece_rows(self, known: int, place: int) -> int:
        least, most = self._rows_for(_LEAST_FEATURES), self._rows_for(_MOST_FEATURES)
        if self.is_in_turn(known):
            return min(most, self._end_of_turns - place % self._end_of_turns)
        outstanding = known / self._known_per_outstanding
        wanted = min(max(outstanding / _USUAL_LANES, least * self.ranks), most * self.ranks)
        size = power_of_two(max(min(wanted, outstanding), _LEAST_ROWS_OF_RANKS))
        return size - place % size

    def rows_to_pause(self, known: int, place: int) -> int:
        """How many more rows it takes until nothing is outstanding."""
        if self.is_in_turn(known):
            return 0
        wanted = max(known / _PAUSES_PER_DOUBLING, _LEAST_ROWS_OF_RANKS)
        return -place % power_of_two(min(wanted, _MOST_ROWS_BETWEEN_PAUSES))

    def lanes(self, known: int, piece_rows: int, crowding: float) -> int:
        """How many pieces may be outstanding. `Common` explains `crowding`."""
        if self.is_in_turn(known):
            return 1
        outstanding = known / max(_LEAST_KNOWN_PER_OUTSTANDING, crowding or self.row_features)
        return min(max(int(outstanding / piece_rows), 1), _MOST_LANES)

    @property
    def _known_per_outstanding(self) -> float:
        least = _LEAST_KNOWN_PER_OUTSTANDING * (_CAUTION_OF_RANKS if self.ranks > 1 else 1)
        return max(least, self.row_features)

    @property
    def _end_of_turns(self) -> int:
        """About where two of the least pieces may first be outstanding."""
        if self.ranks > 1:
            return 0
        return 2 * power_of_two(2 * self._rows_for(_LEAST_FEATURES) * self._known_per_outstanding)

    def _rows_for(self, features: int) -> int:
        rows = min(features, self.most_features) / max(self.row_features, 1)
        return power_of_two(min(rows, _MOST_ROWS))


def power_of_two(wanted: float) -> int:
    """The largest up to `wanted`, and at least 1."""
    return 1 << max(int(wanted).bit_length() - 1, 0)

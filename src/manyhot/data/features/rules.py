"""The rules by which cells are read, each under a name.

A model holds only IDs, so a column must go on being read as it was when it was first learned. A
better reading is therefore a new rule, which new columns follow and saved ones do not. No rule ever
changes: `tests/data/features/corpus.json` pins what cells become with each and without it.
"""

import functools
import operator
from collections.abc import Iterable
from enum import Flag, auto


class Rule(Flag):
    """One rule, or a set of them. A rule about a whole file holds if all its columns follow it."""

    # A list may stand in brackets, and a typed list's column also reads `a|b`.
    WRITTEN_LISTS = auto()
    # Among numbers and times, `NA` and the like are the empty cell, at a list's end too.
    MISSING_WORDS = auto()
    # Among numbers and flags, `true` is 1.
    TRUTH_NUMBERS = auto()
    # A duration is its seconds, and a percentage its share. Among amounts, `1e3` is no code.
    UNITS = auto()
    # `(0.0, 10.0]` is `(0, 10]`.
    INTERVALS = auto()
    # An ID that a float has rounded is refused.
    EXACT_IDS = auto()
    # Tokens are read as Vowpal Wabbit reads them.
    VW_TOKENS = auto()
    # A map is refused where the model reads a list, and a written list where it reads a map.
    DISTINCT_FORMS = auto()
    # A typed value has the text that a CSV file would hold, and not Python's or Arrow's own.
    CSV_SPELLING = auto()
    # Months are the calendar's, and not twelfths of a mean year.
    CALENDAR_MONTHS = auto()
    # `20240305T134500` and `2024-03-05_13-45-00` are times.
    COMPACT_TIMES = auto()
    # Digits are times also under names such as `created` and `ctime`.
    FURTHER_TIME_NAMES = auto()
    # Its times may put files in order. Without it, a run that resumes counts rows as they came.
    TIME_ORDER = auto()
    # Of a file: between tabs, a cell such as `"5"" disk"` shows that quotes enclose cells.
    QUOTES_BETWEEN_TABS = auto()
    # Of a file: a number such as `1.250,5` shows that points group thousands.
    BOTH_MARKS = auto()

    # `Asia/Tokyo`, `BRT` and the like name a time's zone.
    ZONE_NAMES = auto()
    # `2024-W10-2`, `20240305T1345Z`, `1.7096427E9`, `45356,57` and Unix milliseconds before 2001
    # are times.
    FURTHER_TIMES = auto()
    # Parquet's INT96 holds instants in UTC, as Spark and Hive write it, and no local clock.
    INT96_IN_UTC = auto()
    # An escape such as `\ud83d` with no second half is U+FFFD, and leaves the text after it.
    HALF_CHARACTERS = auto()
    # An accent that is stored apart, as macOS does, joins its letter. Wide numbers are plain ones.
    COMPOSED_TEXT = auto()
    # Of a file: `1.1` and `1.10`, or `101` and `0101`, are two classes.
    CLASS_CODES = auto()
    # No two parts of a time share an ID. Without it, each weekday is also an hour of the day.
    DISTINCT_TIME_PARTS = auto()
    # Curled quotes, dashes, an ellipsis and no-break spaces are the characters that were typed.
    PLAIN_PUNCTUATION = auto()
    # A spreadsheet may respell a date. Among times, its count of days is read also before 1970 and
    # for a clock alone, and so is `05.03.24`. A block of times that cannot be read is refused, and
    # so is a date among numbers, which may have been such counts.
    SPREADSHEET_DATES = auto()
    # An ID of 12 to 15 digits that a spreadsheet has rounded, such as `4.00638E+12`, is refused.
    SPREADSHEET_ROUNDING = auto()
    # Of a file: between tabs, quotes enclose cells if just the cells with a comma have them.
    QUOTED_COMMAS = auto()


NO_RULES = Rule(0)
ALL_RULES = ~NO_RULES
_OF_VERSION_2 = (
    Rule.WRITTEN_LISTS
    | Rule.MISSING_WORDS
    | Rule.TRUTH_NUMBERS
    | Rule.UNITS
    | Rule.INTERVALS
    | Rule.EXACT_IDS
    | Rule.VW_TOKENS
    | Rule.DISTINCT_FORMS
    | Rule.CSV_SPELLING
    | Rule.CALENDAR_MONTHS
    | Rule.COMPACT_TIMES
    | Rule.FURTHER_TIME_NAMES
    | Rule.TIME_ORDER
    | Rule.QUOTES_BETWEEN_TABS
    | Rule.BOTH_MARKS
)
# These formats saved a column's version. Later ones save the names of its rules.
RULES_OF_VERSION = {1: NO_RULES, 2: _OF_VERSION_2}


def rule_names(rules: Rule) -> list[str]:
    return [name.lower() for name, rule in Rule.__members__.items() if rule in rules]


def named_rules(names: Iterable[str]) -> Rule:
    return functools.reduce(operator.or_, (Rule[name.upper()] for name in names), NO_RULES)


def shared_rules(of_columns: Iterable[Rule]) -> Rule:
    return functools.reduce(operator.and_, set(of_columns), ALL_RULES)

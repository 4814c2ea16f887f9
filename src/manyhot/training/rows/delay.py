"""Leave the rows whose labels may still arrive for a later run."""

import math
import time
from collections import Counter
from dataclasses import dataclass

import numpy as np

from manyhot.arrays import Array
from manyhot.data.cells import excerpt
from manyhot.data.features.schema import Schema
from manyhot.data.features.times import ClockReader
from manyhot.data.log import Log
from manyhot.errors import InputError
from manyhot.models.settings import parse_delay
from manyhot.training.rows.sample import DAY, STRAY_SHARE


@dataclass(frozen=True)
class Ripe:
    """The times whose rows a run learns: from just `after` the one, `until` the other."""

    after: float
    until: float

    def holds(self, times: Array) -> Array:
        return (times > self.after) & (times <= self.until)


def ripe_times(log: Log, schema: Schema, delay: str, learned_until: float | None) -> Ripe:
    """The times to learn now. It reads the clock of the whole log, to find where that ends."""
    clock = schema.clock
    if clock is None:
        raise InputError(f"--label-delay needs a clock; name a column of {log.name} with --time")
    span, has_unit = parse_delay(delay)
    if span and has_unit != clock.holds_times:
        holds, example = ("times", "7d") if clock.holds_times else ("plain numbers", "7")
        raise InputError(
            f"the clock {excerpt(clock.name)} holds {holds}, so write --label-delay like {example}"
        )
    width = max(span, DAY if clock.holds_times else 1)
    counts: Counter[float] = Counter()
    latest: dict[float, float] = {}
    earliest = math.inf
    selection = schema.selection(labelled=True, others=[clock.name])
    for times in log.repeatable().survey(selection, ClockReader(clock).times):
        times = np.sort(times[~np.isnan(times)])[::-1]
        earliest = min(earliest, times.min(initial=math.inf))
        found = np.unique(times // width, return_index=True, return_counts=True)
        for period, last, count in zip(*(x.tolist() for x in found), strict=True):
            counts[period] += count
            latest[period] = max(latest.get(period, -math.inf), float(times[last]))
    if not counts:
        raise InputError(f"no row of {log.name} has a time in {excerpt(clock.name)}")
    after = -math.inf if learned_until is None else learned_until
    if span and earliest > after + span > -math.inf:
        raise InputError(
            f"{log.name} lacks the rows that the last run left waiting for their labels; "
            "with --label-delay, name the files that hold those too"
        )
    tomorrow = (time.time() + DAY) // width if clock.holds_times else math.inf
    return Ripe(after, max(latest[_last_period(counts, tomorrow)] - span, after))


def _last_period(counts: Counter[float], tomorrow: float) -> float:
    """A few stray times far past the rest would make every later run skip its rows."""
    periods = sorted(counts)
    if 2 * sum(counts[x] for x in periods if x <= tomorrow) > counts.total():
        periods = [period for period in periods if period <= tomorrow]
    so_far = np.cumsum([counts[period] for period in periods])
    last = periods[int(so_far.searchsorted((1 - STRAY_SHARE) * so_far[-1]))]
    while last + 1 in counts:
        last += 1
    return last

"""Time zones, as the tables of offsets that the kernel takes."""

import datetime
import functools
import re
import zoneinfo

import numpy as np

from manyhot.arrays import Array
from manyhot.errors import InputError

# The "zone" under which each time keeps the clock that it was written in.
AS_WRITTEN = "written"
_FIXED = re.compile(r"([-+])([01]\d|2[0-3]):?([0-5]\d)")
_YEARS = 1900, 2100
# No zone has kept an offset for less than about a week.
_PROBE_SECONDS = 6 * 86_400
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


@functools.cache
def zone_table(name: str | None) -> Array:
    """The Unix times from which each offset holds, with that offset. None is read as UTC."""
    if name == AS_WRITTEN:
        return np.empty((0, 2))
    if name in (None, "UTC"):
        return np.array([[-np.inf, 0]])
    if fixed := _FIXED.fullmatch(str(name)):
        size = 3600 * int(fixed[2]) + 60 * int(fixed[3])
        return np.array([[-np.inf, size if fixed[1] == "+" else -size]])
    try:
        return _changes(zoneinfo.ZoneInfo(str(name)))
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise InputError(
            f"{name!r} is no time zone that this machine knows; --zone takes a name such as "
            f"Asia/Tokyo, an offset such as +09:00, or {AS_WRITTEN}"
        ) from None


def offsets_at(zone: Array, unix_times: Array) -> Array:
    offsets: Array = zone[zone[:, 0].searchsorted(unix_times, "right") - 1, 1]
    return offsets


def offsets_of_clocks(zone: Array, seconds: Array) -> Array:
    """For times on the zone's own clocks. An hour that comes twice is taken for the first."""
    starts, offsets = zone.T
    larger = np.maximum(offsets, np.append(offsets[0], offsets[:-1]))
    return offsets_at(np.column_stack([starts + larger, offsets]), seconds)


def offset_name(seconds: float) -> str:
    hours, minutes = divmod(abs(int(seconds)) // 60, 60)
    return f"{'-' if seconds < 0 else '+'}{hours:02}:{minutes:02}" if seconds else "UTC"


def _changes(zone: zoneinfo.ZoneInfo) -> Array:
    def offset_at(unix_time: int) -> float:
        offset = (_EPOCH + datetime.timedelta(seconds=unix_time)).astimezone(zone).utcoffset()
        return offset.total_seconds() if offset else 0.0

    first, last = (int((_EPOCH.replace(year=year) - _EPOCH).total_seconds()) for year in _YEARS)
    changes = [(-np.inf, offset_at(first))]
    for after in range(first, last, _PROBE_SECONDS):
        if offset_at(after) == changes[-1][1]:
            continue
        before = after - _PROBE_SECONDS
        while after - before > 1:
            middle = (before + after) // 2
            if offset_at(middle) == changes[-1][1]:
                before = middle
            else:
                after = middle
        changes.append((after, offset_at(after)))
    return np.array(changes)

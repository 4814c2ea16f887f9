"""What a server has done, in Prometheus's text format. It holds nothing that a request sent."""

import bisect
import itertools
import json
import mmap
import struct
import threading
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from manyhot.serving.server.published import Published, Service

_BOUNDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0)
_HELP = {
    "requests_total": ("counter", "POST requests, by status."),
    "rows_total": ("counter", "Rows scored."),
    "request_seconds": ("histogram", "From a request's headers to its answer."),
    "ids_total": ("counter", "IDs looked up by the present model, by column."),
    "unseen_ids_total": ("counter", "Those among them that it has no weight for."),
    "unseen_share": ("gauge", "The second of those over the first."),
    "unreadable_values_total": ("counter", "Unknown words where a number or a time belongs."),
    "model_swaps_total": ("counter", "New models taken, summed over the workers."),
    "model_refusals_total": ("counter", "New models refused, summed over the workers."),
    "model_info": ("gauge", "The model of the worker that answers."),
}
# Only the pages that are written take memory.
_SLOT_BYTES = 16 << 20
_SLOT_HEAD = struct.Struct("II")  # The length of the counts, and their checksum.
_READINGS = 100


class Slot:
    """Memory in which one worker shows its counts to the processes that were forked with it.

    It has no lock, which a killed worker could leave taken.
    """

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _SLOT_BYTES)

    def write(self, counts: dict[str, Any]) -> None:
        text = json.dumps(counts).encode()
        content = _SLOT_HEAD.pack(len(text), zlib.crc32(text)) + text
        self._memory[: len(content)] = content

    def read(self) -> dict[str, Any]:
        for _ in range(_READINGS):
            length, checksum = _SLOT_HEAD.unpack_from(self._memory)
            text = self._memory[_SLOT_HEAD.size : _SLOT_HEAD.size + length]
            if zlib.crc32(text) == checksum:
                counts: dict[str, Any] = json.loads(text or "{}")
                return counts
            time.sleep(0.001)  # It is being written.
        return {}


class Statistics:
    """One worker's counts. It goes on from those that an earlier worker left in its `own` slot."""

    def __init__(self, published: Published, slots: list[Slot], own: Slot) -> None:
        self._published = published
        self._slots = slots
        self._own = own
        self._earlier = own.read()
        self._sharing = threading.Lock()
        self._statuses = {200: 0}
        self._buckets = [0] * (len(_BOUNDS) + 1)
        self._seconds = 0.0
        self._rows = 0

    def record(self, status: int, rows: int, seconds: float) -> None:
        self._statuses[status] = self._statuses.get(status, 0) + 1
        self._buckets[bisect.bisect_left(_BOUNDS, seconds)] += 1
        self._seconds += seconds
        self._rows += rows

    def share(self) -> None:
        with self._sharing:
            served = self._published.current
            totals, ids = _sums([self._earlier], served.digest)
            totals.update(self._totals())
            ids.update(_ids(served))
            self._own.write({"model": served.digest, "totals": totals, "ids": ids})

    def page(self) -> str:
        """The sums over all workers. Even this one's come from its slot, so no count falls."""
        self.share()
        served = self._published.current
        totals, ids = _sums([slot.read() for slot in self._slots], served.digest)
        samples: dict[str, float] = {**totals, **ids}
        for label in map(_column_label, served.id_counts()):
            if looked_up := ids[f"ids_total{label}"]:
                samples[f"unseen_share{label}"] = ids[f"unseen_ids_total{label}"] / looked_up
        samples[f'model_info{{version="{served.digest}",kind="{served.kind}"}}'] = 1
        return "".join(_lines(samples))

    def _totals(self) -> dict[str, float]:
        totals: dict[str, float] = {
            f'requests_total{{status="{status}"}}': count
            for status, count in self._statuses.copy().items()
        }
        at_most = [*itertools.accumulate(self._buckets)]
        for bound, count in zip((*_BOUNDS, "+Inf"), at_most, strict=True):
            totals[f'request_seconds_bucket{{le="{bound}"}}'] = count
        return totals | {
            "request_seconds_sum": self._seconds,
            "request_seconds_count": at_most[-1],
            "rows_total": self._rows,
            "model_swaps_total": self._published.swaps,
            "model_refusals_total": self._published.refusals,
        }


def _sums(shared: list[dict[str, Any]], model: str) -> tuple[Counter[str], Counter[str]]:
    """The totals of some slots, and their counts of this model's IDs."""
    totals: Counter[str] = Counter()
    ids: Counter[str] = Counter()
    for counts in filter(None, shared):
        totals.update(counts["totals"])
        if counts["model"] == model:
            ids.update(counts["ids"])
    return totals, ids


def _ids(served: Service) -> dict[str, float]:
    counts = {}
    for name, (seen, unseen, unreadable) in served.id_counts().items():
        label = _column_label(name)
        counts[f"ids_total{label}"] = seen + unseen
        counts[f"unseen_ids_total{label}"] = unseen
        counts[f"unreadable_values_total{label}"] = unreadable
    return counts


def _column_label(name: str) -> str:
    escaped = name.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    return f'{{column="{escaped}"}}'


def _lines(samples: dict[str, float]) -> Iterator[str]:
    for family, (kind, meaning) in _HELP.items():
        yield f"# HELP manyhot_{family} {meaning}\n# TYPE manyhot_{family} {kind}\n"
        for name, value in samples.items():
            if name.startswith(family):
                yield f"manyhot_{name} {value}\n"

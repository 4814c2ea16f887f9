"""What a server has done, in Prometheus's text format. It holds nothing that a request sent."""

import bisect
import itertools
import json
import os
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from manyhot.serving.server.published import Published
from manyhot.serving.server.scoring import ServedModel

_BOUNDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0)
_HELP = {
    "requests_total": ("counter", "Requests to /predict, by status."),
    "rows_total": ("counter", "Rows scored."),
    "request_seconds": ("histogram", "From a request's headers to its answer."),
    "ids_total": ("counter", "IDs looked up by the present model, by column."),
    "unseen_ids_total": ("counter", "Those among them that it has no weight for."),
    "unseen_share": ("gauge", "The second of those over the first."),
    "model_swaps_total": ("counter", "New models taken, summed over the workers."),
    "model_refusals_total": ("counter", "New models refused, summed over the workers."),
    "model_info": ("gauge", "The model of the worker that answers."),
}


class Statistics:
    """One worker's counts. Workers share them through files in a temporary `folder`."""

    def __init__(self, published: Published, folder: Path) -> None:
        self._published = published
        self._folder = folder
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
            counts = {"model": served.model.digest, "all": self._totals(), "own": _ids(served)}
            draft = self._folder / f"{os.getpid()}.draft"
            draft.write_text(json.dumps(counts))
            draft.replace(draft.with_suffix(".json"))

    def page(self) -> str:
        """The sums over all workers. Even this one's come from its file, so no count falls."""
        self.share()
        model = self._published.current.model
        sums: Counter[str] = Counter()
        for path in sorted(self._folder.glob("*.json")):
            counts = json.loads(path.read_text())
            sums.update(counts["all"])
            if counts["model"] == model.digest:
                sums.update(counts["own"])
        samples: dict[str, float] = dict(sums)
        for label in map(_column_label, model.schema.field_names):
            if looked_up := sums[f"ids_total{label}"]:
                samples[f"unseen_share{label}"] = sums[f"unseen_ids_total{label}"] / looked_up
        samples[f'model_info{{version="{model.digest}",kind="{model.kind}"}}'] = 1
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


def _ids(served: ServedModel) -> dict[str, float]:
    counts = {}
    for name, (seen, unseen) in served.unseen.counts().items():
        counts[f"ids_total{_column_label(name)}"] = seen + unseen
        counts[f"unseen_ids_total{_column_label(name)}"] = unseen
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

"""Where a model comes from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

_MAX_NAMES = 100


@dataclass(frozen=True)
class Provenance:
    """A model of format version 1 has only the defaults.

    Attributes:
        date: when its latest training ended.
        inputs: the names of the first files of that training, which had `input_count` in all.
        parent: the version of the saved model that it went on from.
        exported_from: the version of the model, if this is its export.
        fingerprints: the saved `Fingerprint` of every file that it has learned in any training.
        learned_until: the time up to which it has learned rows under a label delay.
    """

    date: str | None = None
    inputs: tuple[str, ...] = ()
    input_count: int = 0
    parent: str | None = None
    exported_from: str | None = None
    fingerprints: tuple[str, ...] = ()
    learned_until: float | None = None

    def after_training(self, inputs: Sequence[str], parent: str | None) -> "Provenance":
        return Provenance(
            date=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            inputs=tuple(inputs[:_MAX_NAMES]),
            input_count=len(inputs),
            parent=parent,
            fingerprints=self.fingerprints,
            learned_until=self.learned_until,
        )

    def describe(self) -> dict[str, Any]:
        return {
            "date": self.date,
            "inputs": list(self.inputs),
            "input_count": self.input_count,
            "parent": self.parent,
            "exported_from": self.exported_from,
        }

    def to_saved(self) -> dict[str, Any]:
        learned = {"fingerprints": list(self.fingerprints), "learned_until": self.learned_until}
        return self.describe() | learned

    @staticmethod
    def from_saved(saved: Mapping[str, Any] | None) -> "Provenance":
        if saved is None:
            return Provenance()
        return Provenance(
            date=saved["date"],
            inputs=tuple(saved["inputs"]),
            input_count=saved["input_count"],
            parent=saved["parent"],
            exported_from=saved["exported_from"],
            fingerprints=tuple(saved["fingerprints"]),
            learned_until=saved.get("learned_until"),
        )

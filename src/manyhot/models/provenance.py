"""Where a model comes from."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from typing import Any

from manyhot.models.storage import from_json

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
        partly_learned: likewise of those that an unfinished training had begun to learn.
        learned_until: the time up to which it has learned rows under a label delay.
    """

    date: str | None = None
    inputs: tuple[str, ...] = ()
    input_count: int = 0
    parent: str | None = None
    exported_from: str | None = None
    fingerprints: tuple[str, ...] = ()
    partly_learned: tuple[str, ...] = ()
    learned_until: float | None = None

    def after_training(self, inputs: Sequence[str], parent: str | None) -> "Provenance":
        return replace(
            self,
            date=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            inputs=tuple(inputs[:_MAX_NAMES]),
            input_count=len(inputs),
            parent=parent,
            exported_from=None,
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
        return asdict(self)

    @staticmethod
    def from_saved(saved: Mapping[str, Any] | None) -> "Provenance":
        return from_json(Provenance, saved or {})

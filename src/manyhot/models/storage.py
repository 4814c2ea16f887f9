"""What saving needs of any kind of model: records as JSON, and groups of parts."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields
from typing import Any, TypeVar, get_origin

from manyhot.arrays import Array
from manyhot.checkpoint.part import Part
from manyhot.checkpoint.spool import Spool
from manyhot.checkpoint.store import PartSource, RankParts

Groups = Mapping[str, Iterable[Part]]
# It gives a group's parts: those of one shard, or all.
ReadGroup = Callable[[int | None], Iterable[dict[str, Array]]]
Record = TypeVar("Record")


def from_json(record: type[Record], saved: Mapping[str, Any], **restored: Any) -> Record:
    """The inverse of `dataclasses.asdict`. A field that an older version lacks has its default.

    Lists become tuples where the field is one. Any other field that JSON changes is `restored`.
    """
    values = {}
    for declared in fields(record):  # type: ignore[arg-type]
        if declared.name in saved:
            value = saved[declared.name]
            values[declared.name] = tuple(value) if get_origin(declared.type) is tuple else value
    return record(**values | restored)


class SpooledParts:
    """Groups of parts in a temporary file. Under several ranks, these are one rank's own."""

    name = "a copy of the model"

    def __init__(self, groups: Groups) -> None:
        self._spool = Spool()
        self._tickets = {name: [*map(self._spool.put, parts)] for name, parts in groups.items()}
        self._sharded = {name for name, parts in groups.items() if isinstance(parts, RankParts)}

    def parts(
        self, group: str, shard: int | None = None, *, mapped: bool = False
    ) -> Iterator[dict[str, Array]]:
        return map(self._spool.get, self._tickets[group])

    def groups(self) -> dict[str, Iterable[Part]]:
        return {
            name: RankParts(self.parts(name)) if name in self._sharded else self.parts(name)
            for name in self._tickets
        }


class ReplacedParts:
    """A source's parts, with some groups read in another way."""

    def __init__(self, source: PartSource, replaced: Mapping[str, ReadGroup]) -> None:
        self.name = source.name
        self._source = source
        self._replaced = replaced

    def parts(
        self, group: str, shard: int | None = None, *, mapped: bool = False
    ) -> Iterator[dict[str, Array]]:
        if group in self._replaced:
            return iter(self._replaced[group](shard))
        return self._source.parts(group, shard, mapped=mapped)

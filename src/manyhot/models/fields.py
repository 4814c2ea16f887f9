"""Carry a saved model over to other fields, when columns or crosses are added or dropped."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from manyhot.arrays import Array
from manyhot.checkpoint.store import PartSource
from manyhot.data.features.schema import Schema

# The new number of a field that is dropped.
DROPPED = -1


@dataclass(frozen=True)
class FieldChange:
    """Where each field of a model goes.

    Attributes:
        schema: the new one.
        numbers: each old field's new number, or DROPPED.
    """

    schema: Schema
    numbers: Array

    @staticmethod
    def between(old: Schema, new: Schema) -> "FieldChange":
        numbers = {members: field for field, members in enumerate(new.field_members)}
        moved = [numbers.get(members, DROPPED) for members in old.field_members]
        return FieldChange(new, np.array(moved, np.int32))

    @property
    def fields(self) -> int:
        return len(self.schema.field_members)

    def carried(self, old: Array, fresh: Array, axis: int = -1) -> Array:
        """A copy of `fresh` with the numbers of the fields that stay.

        Along `axis`, both arrays have one run of equal length for each field.
        """
        stays = np.flatnonzero(self.numbers != DROPPED)
        run = np.arange(old.shape[axis] // len(self.numbers))
        sources = (stays[:, None] * len(run) + run).ravel()
        targets = (self.numbers[stays, None] * len(run) + run).ravel()
        result = fresh.copy()
        np.moveaxis(result, axis, 0)[targets] = np.moveaxis(old, axis, 0)[sources]
        return result


class ChangedParts:
    """A saved model's parts under the new numbers of its fields.

    An ID's rank depends on its field, so a table is given as one shard. See `one_shard`.

    Args:
        tables: the groups whose IDs go by field.
        replaced: groups of one part, to give instead of the saved ones.
    """

    def __init__(
        self,
        source: PartSource,
        change: FieldChange,
        tables: Collection[str],
        replaced: dict[str, dict[str, Array]],
    ) -> None:
        self.name = source.name
        self._source = source
        self._numbers = change.numbers
        self._tables = tables
        self._replaced = replaced

    def parts(
        self, group: str, shard: int | None = None, *, mapped: bool = False
    ) -> Iterator[dict[str, Array]]:
        if group in self._replaced:
            return iter([self._replaced[group]])
        if group in self._tables:
            return map(self._renumbered, self._source.parts(group))
        return self._source.parts(group, shard, mapped=mapped)

    def _renumbered(self, part: dict[str, Array]) -> dict[str, Array]:
        fields = self._numbers[part["field"]].astype(part["field"].dtype)
        stays = fields != DROPPED
        return {name: array[stays] for name, array in (part | {"field": fields}).items()}


def one_shard(sizes: Sequence[Sequence[int]]) -> list[list[int]]:
    """The sizes that `restore_share` takes, for a table of `ChangedParts`."""
    return [[sum(kind) for kind in zip(*sizes, strict=True)]]

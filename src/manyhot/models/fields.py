"""Carry a saved model over to other fields, when columns or crosses are added or dropped."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from manyhot.arrays import Array
from manyhot.checkpoint.store import PartSource
from manyhot.data.features.schema import Schema
from manyhot.models.storage import ReplacedParts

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

    def parts(
        self, source: PartSource, tables: Iterable[str], replaced: Mapping[str, dict[str, Array]]
    ) -> PartSource:
        """A saved model's parts, with the IDs of its `tables` under the new numbers of the fields.

        `replaced` are groups of one part, to give instead of the saved ones.
        """

        def read(group: str, shard: int | None) -> Iterable[dict[str, Array]]:
            if group in replaced:
                return [replaced[group]]
            return map(self._renumbered, source.parts(group))

        return ReplacedParts(source, {x: partial(read, x) for x in (*tables, *replaced)})

    def _renumbered(self, part: dict[str, Array]) -> dict[str, Array]:
        fields = self.numbers[part["field"]].astype(part["field"].dtype)
        stays = fields != DROPPED
        return {name: array[stays] for name, array in (part | {"field": fields}).items()}


def one_shard(sizes: Sequence[Sequence[int]]) -> list[list[int]]:
    """The sizes that `restore_share` takes. An ID's rank depends on its field, so shards mix."""
    return [[sum(kind) for kind in zip(*sizes, strict=True)]]

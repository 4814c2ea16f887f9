"""Load a table that any number of ranks saved into any number of ranks."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from manyhot.arrays import Array
from manyhot.checkpoint.store import PartSource
from manyhot.ranks import Ranks


class Restorable(Protocol):
    """One table, or several that share a rank's IDs."""

    def __len__(self) -> int: ...

    @property
    def waiting(self) -> int: ...

    def reserve(self, rows: int, waiting: int = 0) -> None: ...

    def restore(self, part: Mapping[str, Array]) -> None: ...


def count_shards(table: Restorable, ranks: Ranks) -> list[list[int]]:
    """Each rank's numbers of rows and of waiting IDs, to be saved for `restore_share`."""
    return ranks.gather("a save", [len(table), table.waiting])


def restore_share(
    checkpoint: PartSource,
    group: str,
    sizes: list[list[int]],
    table: Restorable,
    ranks: Ranks,
    names: Mapping[str, str] | None = None,
    fields: Array | None = None,
) -> None:
    """Fill an empty table with this rank's IDs. `names` chooses arrays and renames them.

    With `fields`, the IDs of any others are left out. Ranks own ranges of one hash, so a rank reads
    only the shards whose range meets its own.
    """
    shares = [ranks.share_of(shard, len(sizes)) for shard in range(len(sizes))]
    expected = (
        sum(x * n for x, n in zip(shares, kind, strict=True)) for kind in zip(*sizes, strict=True)
    )
    table.reserve(*map(round, expected))
    for shard, share in enumerate(shares):
        for part in checkpoint.parts(group, shard) if share else ():
            if names is not None:
                part = {names[key]: array for key, array in part.items() if key in names}
            if share < 1:
                own = ranks.owners(part["field"], part["id"]) == ranks.rank
                part = {key: array[own] for key, array in part.items()}
            if fields is not None:
                wanted = np.isin(part["field"], fields)
                part = {key: array[wanted] for key, array in part.items()}
            table.restore(part)

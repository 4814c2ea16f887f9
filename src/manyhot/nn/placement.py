"""Where a table's rows are. Here they are all in this process; sharding subclasses this."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from manyhot.arrays import Array
from manyhot.kernels.cpu.index import COUNT, NO_ROW
from manyhot.nn.replay import is_replay
from manyhot.ranks import SINGLE_PROCESS, Ranks
from manyhot.table.base import BaseTable
from manyhot.table.cpu.batch import Batch
from manyhot.table.cpu.gradient import RowGradient
from manyhot.table.cpu.pooling import Pooling

if TYPE_CHECKING:
    from manyhot.nn.parameter import TableParameter
    from manyhot.nn.table import EmbeddingTable


class Unchanged:
    """Remembers how often a table had changed by the time of a lookup."""

    def __init__(self, table: "EmbeddingTable") -> None:
        self.table = table
        self._removals, self._writes = table.core.removals, table.writes

    def check(self, *, values_needed: bool) -> None:
        """Raise if the table has changed too much for this lookup's backward."""
        if self.table.core.removals != self._removals:
            raise RuntimeError(
                "rows were removed from the table between a lookup and its backward; "
                "remove, evict, load and step only after backward"
            )
        if values_needed and self.table.writes != self._writes:
            raise RuntimeError(
                "the table's rows changed between a lookup and its backward, but the "
                "gradient of per_sample_weights needs them; step only after backward"
            )


class Found(Unchanged):
    """What one lookup found: `rows` has the place of each distinct ID in `matrix`."""

    def __init__(self, table: "EmbeddingTable", rows: Array) -> None:
        super().__init__(table)
        self.rows = rows

    @property
    def matrix(self) -> Array:
        return self.table.on_host().rows

    def row_gradient(self, pooling: Pooling, grad: Array) -> RowGradient:
        chosen, values = pooling.merge(grad)
        keys = pooling.batch.fields[chosen], pooling.batch.ids[chosen], self.rows[chosen]
        return RowGradient(*keys, values, self._removals)

    def backward(self, parameter: "TableParameter", pooling: Pooling, grad: Array) -> None:
        """Hand the gradient of the pooled result to the rows."""
        parameter.accumulate(self.row_gradient(pooling, grad))


class Placement:
    """The steps of a table's work that would involve other processes."""

    ranks: Ranks = SINGLE_PROCESS

    def find(self, table: "EmbeddingTable", batch: Batch, action: int, threads: int) -> Found:
        core, keys = table.on_host(), (batch.fields, batch.ids, batch.repeats)
        rows = core.look_up(*keys, action=action, padding_id=table.padding_id, threads=threads)
        if is_replay():
            if (hidden := table.log.first_hidden_row(_fingerprint(batch))) is not None:
                rows[rows >= hidden] = NO_ROW
        elif action == COUNT and core.entry is not None:
            table.log.add(_fingerprint(batch), core.next_row)
        return Found(table, rows)

    def device_lookup(self, *terms: Any) -> Any:
        from manyhot.nn.device_lookup import DeviceLookup  # This imports Triton.

        return DeviceLookup(*terms)

    def to_owners(self, fields: Tensor, ids: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
        """Of the IDs that the ranks name, and their `values`, those that belong here."""
        return fields, ids, *values

    def ask_owners(
        self, fields: Tensor, ids: Tensor, answer: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """What `answer` gives for each ID, in the process where the ID belongs."""
        return answer(fields, ids)

    def end_step(self, core: BaseTable) -> None:
        core.end_step(self.ranks)

    def show(self, grad: Tensor) -> Tensor:
        """What the table's parameter gives as its `grad`."""
        return grad

    def check_whole(self) -> None:
        """Raise unless a `state_dict` or a copy made here would hold the whole table."""


def _fingerprint(batch: Batch) -> tuple[int, int]:
    return batch.size, hash(batch.ids.tobytes())

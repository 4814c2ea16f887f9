"""Count off rows, however they are cut into batches."""

import sys
from collections.abc import Iterable, Iterator

from manyhot.data.batch import Batch


class RowStream:
    """Batches as one run of rows, from which any number can be taken."""

    def __init__(self, batches: Iterable[Batch]) -> None:
        self._batches = (batch for batch in batches if len(batch))
        self._ahead: list[Batch] = []

    def __iter__(self) -> Iterator[Batch]:
        return self.take(sys.maxsize)

    def take(self, count: int) -> Iterator[Batch]:
        """The next `count` rows, or as many as are left."""
        while count and (batch := self._ahead.pop() if self._ahead else next(self._batches, None)):
            if len(batch) > count:
                self._ahead.append(batch.slice(count, len(batch)))
                batch = batch.slice(0, count)
            count -= len(batch)
            yield batch

    def take_within(self, count: int, most_features: int | None) -> list[Batch]:
        """`take`, but no more rows than fit this many features, and at least one."""
        taken: list[Batch] = []
        room = sys.maxsize if most_features is None else most_features
        for batch in self.take(count):
            if len(batch.ids) > room:
                fitting = max(int(batch.offsets.searchsorted(room, "right")) - 1, not taken)
                if fitting < len(batch):
                    self._ahead.append(batch.slice(fitting, len(batch)))
                return [*taken, batch.slice(0, fitting)] if fitting else taken
            taken.append(batch)
            room -= len(batch.ids)
        return taken

    def next(self, count: int) -> Batch | None:
        """`take`, as one batch."""
        pieces = list(self.take(count))
        return Batch.join(pieces) if len(pieces) > 1 else pieces[0] if pieces else None

    def cut(self, sizes: Iterable[int]) -> Iterator[Batch]:
        """Batches of these sizes, until the rows end."""
        for size in sizes:
            if (batch := self.next(size)) is None:
                return
            yield batch

    def sample(self, most_rows: int, most_features: int) -> Batch | None:
        """The first rows, which stay in the stream."""
        pieces, features = [], 0
        for batch in self.take(most_rows):
            pieces.append(Batch.join([batch]))
            if (features := features + len(batch.ids)) > most_features:
                break
        if not pieces:
            return None
        self._ahead.append(rows := Batch.join(pieces))
        fitting = int(rows.offsets.searchsorted(most_features, "right")) - 1
        return rows.slice(0, max(fitting, 1))

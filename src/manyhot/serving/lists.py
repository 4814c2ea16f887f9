"""Write a recommender's lists as a table: a row for each user and item."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from manyhot.arrays import Array
from manyhot.progress import OnProgress, Progress
from manyhot.recommending.histories import Histories
from manyhot.recommending.model import Asked, Lists, RecommenderModel
from manyhot.recommending.names import UNKNOWN, Names
from manyhot.serving.writers.arrays import binary_array, number_array
from manyhot.serving.writers.formats import Writer


def list_columns(asked: Asked) -> pa.Schema:
    columns = {"user": pa.string(), "rank": pa.int32(), "item": pa.string(), "score": pa.float32()}
    columns |= {f"because_{place + 1}": pa.string() for place in range(asked.explain)}
    return pa.schema(columns)


def write_lists(
    model: RecommenderModel,
    given: tuple[Names, Histories] | None,
    asked: Asked,
    writer: Writer,
    threads: int,
    on_progress: OnProgress,
) -> None:
    """Write the lists of the `given` users, or else of all."""
    positives = model.positives
    users = given[0] if given else _in_order_of_text(positives.users)
    histories = positives.histories.take(positives.users.find(users.ids))
    if given:
        histories = histories.followed_by(given[1])

    def encode(block: slice, lists: Lists) -> tuple[int, Any]:
        rows, places = at = np.nonzero(lists.items != UNKNOWN)
        arrays = [
            _texts(users, rows + block.start),
            number_array((places + 1).astype(np.int32)),
            _texts(positives.items, lists.items[at]),
            number_array(lists.scores[at]),
            *(_texts(positives.items, sources) for sources in lists.sources[at].T),
        ]
        return block.stop, writer.encode(arrays)

    for done, block in model.map_lists(encode, histories, asked, threads):
        writer.write(block)
        on_progress(Progress("Recommending", done, done / len(users)))


def _texts(names: Names, numbers: Array) -> pa.Array:
    """The names with these numbers. UNKNOWN gives no text."""
    is_known = numbers != UNKNOWN
    own = names.take(numbers[is_known])
    return binary_array(own.starts[np.append(0, is_known.cumsum())], own.text)


def _in_order_of_text(names: Names) -> Names:
    """The names, sorted. The shorter come first, so that numbers rise."""
    order = np.from_dlpack(pc.sort_indices(_texts(names, np.arange(len(names))))).astype(np.int64)
    return names.take(order[np.argsort(np.diff(names.starts)[order], kind="stable")])

"""A table on disk that is four times the memory it may keep, against one in memory.

A limit by cgroup needs root, so the script keeps its own: before a step that could pass the limit,
it writes out and drops the next stretches of the file in turn. The system would spare pages that
are in use, so this errs on the slow side. The index, which stays in memory, counts as well.
"""

import argparse
import ctypes
import itertools
import mmap
import tempfile
import time

import numpy as np
import torch

import manyhot as mh
from benchmarks.common.folders import GENERATED
from benchmarks.common.ids import SCATTER
from benchmarks.common.table import Table, bytes_text, ratio_text, time_text

WIDTH, IDS_PER_STEP, STRETCHES, TIMES_MEMORY = 64, 8192, 16, 4
BATCH = 100_000
LIBC = ctypes.CDLL(None, use_errno=True)
# Linux's numbers for these.
MS_SYNC, MADV_PAGEOUT = 4, 21


class Trainer:
    """A table whose IDs have come in the order of their popularity, as they roughly do in a log."""

    def __init__(self, rows: int, storage: str | None) -> None:
        self.layer = mh.nn.DynamicEmbedding(WIDTH, storage=storage, seed=0)
        self.optimizer = mh.optim.Adagrad(self.layer.parameters())
        for piece in torch.arange(rows).split(BATCH):
            self.step(piece)

    def step(self, numbers: torch.Tensor) -> None:
        self.layer(numbers * SCATTER).sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


class Limit:
    """Keeps a table's resident memory within a share of its size."""

    def __init__(self, table: mh.nn.EmbeddingTable) -> None:
        rows = table.store.core.rows[: len(table)]
        # Only mapped pages can be dropped, and growth has mapped the file anew.
        rows[:, 0].sum()
        self.index_bytes = table.nbytes - rows.nbytes
        self.bytes = table.nbytes // TIMES_MEMORY
        self.peak = 0
        self._address = rows.ctypes.data
        self._pages = np.zeros(-(-rows.nbytes // mmap.PAGESIZE), np.uint8)
        self._stretches = itertools.cycle(np.array_split(np.arange(len(self._pages)), STRETCHES))

    def resident(self) -> int:
        self._call(LIBC.mincore, 0, len(self._pages), ctypes.c_void_p(self._pages.ctypes.data))
        return self.index_bytes + np.count_nonzero(self._pages & 1) * mmap.PAGESIZE

    def make_room(self, pages: int) -> None:
        for _ in range(2 * STRETCHES):
            if self.resident() + pages * mmap.PAGESIZE <= self.bytes:
                return
            stretch = next(self._stretches)
            self._call(LIBC.msync, int(stretch[0]), len(stretch), MS_SYNC)
            self._call(LIBC.madvise, int(stretch[0]), len(stretch), MADV_PAGEOUT)
        raise SystemExit("the pages do not leave memory; is the folder on a disk?")

    def _call(self, function: ctypes._CFuncPtr, first: int, pages: int, last: object) -> None:
        address = ctypes.c_void_p(self._address + first * mmap.PAGESIZE)
        if function(address, ctypes.c_size_t(pages * mmap.PAGESIZE), last):
            raise OSError(ctypes.get_errno(), function.__name__)


def compare(
    on_disk: Trainer, in_memory: Trainer, limit: Limit, exponent: float, steps: int
) -> list[str]:
    chances = np.arange(1, len(on_disk.layer.table) + 1) ** -exponent
    shape = 2 * steps, IDS_PER_STEP
    batches = np.random.default_rng(0).choice(len(chances), shape, p=chances / chances.sum())
    seconds = np.zeros((len(batches), 2))
    for number, batch in enumerate(torch.from_numpy(batches)):
        started = time.perf_counter()
        limit.make_room(len(batch))
        on_disk.step(batch)
        between = time.perf_counter()
        in_memory.step(batch)
        seconds[number] = between - started, time.perf_counter() - between
        limit.peak = max(limit.peak, limit.resident())
    # The first half fills the memory that is allowed.
    disk, memory = seconds[steps:].mean(0)
    return [time_text(disk), time_text(memory), ratio_text(disk / memory), bytes_text(limit.peak)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--exponents", nargs="+", type=float, default=[1.3, 1.05])
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=GENERATED) as folder:
        on_disk, in_memory = Trainer(options.rows, folder), Trainer(options.rows, None)
        table = on_disk.layer.table
        limit = Limit(table)
        print(f"\nA table of {bytes_text(table.nbytes)} within {bytes_text(limit.bytes)}")
        results = Table("Zipf exponent", "On disk", "In memory", "Disk / memory", "Most resident")
        for exponent in options.exponents:
            results.row(exponent, *compare(on_disk, in_memory, limit, exponent, options.steps))
        ids = torch.arange(0, options.rows, 997) * SCATTER
        assert torch.equal(table.get(ids), in_memory.layer.table.get(ids))


if __name__ == "__main__":
    main()

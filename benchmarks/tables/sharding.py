"""What sharding gains and costs: speed, memory, traffic, and saving and loading.

Each rank has one thread. Rank 0 also holds the same model unsharded, and runs it while the
others wait.
"""

import argparse
import contextlib
import io
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import manyhot as mh
from benchmarks.common.memory import status_bytes
from benchmarks.common.processes import torchrun
from benchmarks.common.table import Table, bytes_text, ratio_text, time_text
from manyhot.distributed.ranks import all_ranks
from manyhot.kernels.cpu.routing import KEY

FIELDS, IDS_PER_FIELD, WIDTH, BATCH = 26, 200_000, 16, 4096
RANDOM = np.random.default_rng(0)
RAW_IDS = RANDOM.integers(-(2**63), 2**63 - 1, IDS_PER_FIELD)
HEADS = {"layers of 512 and 256": (512, 256), "layers of 64 and 32": (64, 32), "no layers": ()}

Call = Callable[[], object]


class Trainer:
    """A table with a row for every ID, under one of `HEADS`. `ranks` share each batch."""

    def __init__(self, layers: tuple[int, ...], *, sharded: bool) -> None:
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if sharded else (0, 1)
        self.layer = mh.nn.DynamicEmbeddingBag(WIDTH, fields=FIELDS, seed=0)
        self.model = nn.Sequential(self.layer, nn.Flatten())
        for sizes in itertools.pairwise((FIELDS * WIDTH, *layers, 1) if layers else ()):
            self.model.extend([nn.Linear(*sizes), nn.SiLU()])
        if sharded:
            mh.distributed.shard(self.model, gradient_as_bucket_view=True)
        self.optimizer = mh.optim.Adagrad(self.model.parameters())
        self.step(torch.from_numpy(RAW_IDS[:BATCH]).view(-1, 1, 1).expand(-1, FIELDS, 1))
        for piece in torch.from_numpy(RAW_IDS).split(2000):
            self.layer(self.own(piece.view(-1, 1, 1).expand(-1, FIELDS, 1)))

    def own(self, ids: torch.Tensor) -> torch.Tensor:
        return ids.tensor_split(self.ranks)[self.rank]

    def step(self, ids: torch.Tensor) -> None:
        self.model(self.own(ids)).mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def steps(self, batches: list[torch.Tensor]) -> Call:
        return lambda: [self.step(ids) for ids in batches]


def skewed_batches(length: int, count: int) -> list[torch.Tensor]:
    chances = np.arange(1, IDS_PER_FIELD + 1) ** -1.05
    shape = count, BATCH, FIELDS, length
    return list(torch.from_numpy(RANDOM.choice(RAW_IDS, shape, p=chances / chances.sum())))


def ranks_in_turns(
    calls: Mapping[str, Call], rounds: int, before: Call = lambda: None
) -> dict[str, float]:
    """Median seconds from when all ranks start a call until the last has finished."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _, (name, call) in itertools.product(range(rounds), calls.items()):
        before()
        dist.barrier()
        started = time.perf_counter()
        call()
        dist.barrier()
        samples[name].append(time.perf_counter() - started)
    return {name: statistics.median(times) for name, times in samples.items()}


def speed(rounds: int) -> None:
    batches = skewed_batches(1, 8)
    table = Table("Dense layers", "One process", "Sharded", "Speed-up")
    for name, layers in HEADS.items():
        whole = Trainer(layers, sharded=False).steps(batches) if dist.get_rank() == 0 else list
        calls = {"one": whole, "all": Trainer(layers, sharded=True).steps(batches)}
        one, several = (x / len(batches) for x in ranks_in_turns(calls, rounds).values())
        table.row(name, time_text(one), time_text(several), ratio_text(one / several))


def memory(rounds: int) -> None:
    kept, sizes = [Trainer((), sharded=True)], []
    for sharded in (False, True):
        before = status_bytes("RssAnon")
        kept.append(Trainer((), sharded=sharded))
        sizes.append([kept[-1].layer.table.nbytes, status_bytes("RssAnon") - before])
    whole, shares = sizes[0], all_ranks().gather("memory", sizes[1])
    table = Table("Memory", "Bytes an ID alone", "Ranks hold")
    for i, name in enumerate(("nbytes", "resident")):
        each = ", ".join(f"{share[i] / whole[i]:.1%}" for share in shares)
        table.row(name, f"{whole[i] / FIELDS / IDS_PER_FIELD:.0f}", each)


def traffic(rounds: int) -> None:
    """Without removal, each occurrence of another rank's ID would cost a key and two rows."""
    trainer, ranks = Trainer((), sharded=True), all_ranks()
    table = Table("IDs in a bag", "A rank sends, a step", "With duplicates")
    for length in (1, 20):
        (ids,), before = skewed_batches(length, 1), ranks.bytes_sent
        trainer.step(ids)
        sent, own = ranks.bytes_sent - before, trainer.own(ids).numpy()
        fields = np.broadcast_to(np.arange(FIELDS, dtype=np.int32)[:, None], own.shape)
        foreign = np.count_nonzero(ranks.owners(fields.flatten(), own.flatten()) != ranks.rank)
        plain = ranks.total(foreign) * (KEY.itemsize + 2 * WIDTH * 4) / ranks.size
        sent = ranks.total(sent) / ranks.size
        table.row(length, bytes_text(sent), bytes_text(plain))


def checkpoints(rounds: int) -> None:
    trainer, ranks = Trainer((), sharded=True), all_ranks()
    with tempfile.TemporaryDirectory() as own:
        folder, plain = Path(ranks.gather("folder", own)[0], "model"), Path(own, "plain")
        saved = folder, trainer.model, trainer.optimizer
        mh.save(*saved)
        size = sum(path.stat().st_size for path in folder.iterdir())
        content = RANDOM.bytes(size // ranks.size)

        def write() -> None:
            with plain.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())

        def forget() -> None:
            for path in (plain, *folder.iterdir()):
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        reads = {"plain": lambda: np.fromfile(plain, np.uint8), "ours": lambda: mh.load(*saved)}
        results = {
            "save": ranks_in_turns({"plain": write, "ours": lambda: mh.save(*saved)}, rounds),
            "load from disk": ranks_in_turns(reads, rounds, forget),
            "load from the page cache": ranks_in_turns(reads, rounds),
        }
    table = Table(bytes_text(size), "MB/s", "Against plain files")
    for name, seconds in results.items():
        theirs, ours = (size / x / 1e6 for x in seconds.values())
        table.row(name, f"{ours:,.0f}", ratio_text(ours / theirs))


def main() -> None:
    parts = {part.__name__: part for part in (memory, speed, traffic, checkpoints)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()
    if not dist.is_torchelastic_launched():
        subprocess.run([*torchrun(options.ranks, __spec__.name), *sys.argv[1:]], check=True)
        return
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    # All ranks have the same figures, so one prints them.
    with contextlib.redirect_stdout(io.StringIO() if dist.get_rank() else sys.stdout):
        for name in options.parts:
            parts[name](options.rounds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

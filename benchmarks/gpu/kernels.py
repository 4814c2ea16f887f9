"""The Triton kernels beside plain torch, on one GPU."""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

import manyhot as mh
from benchmarks.common.ids import SCATTER
from benchmarks.common.table import Table, time_text
from benchmarks.common.timing import OURS, SpeedTable, measure
from benchmarks.operators.csr_attention import gather_and_scatter


class Work(NamedTuple):
    """A bag of `length` 0 is a single ID, without pooling."""

    optimizer: str
    fields: int
    samples: int
    length: int
    width: int


# The work of NVIDIA's benchmark of DynamicEmb: ten tables of a million rows, and no pooling.
MILLION = Work("Adagrad", 10, 104_857, 0, 128)
WORKS = [
    *(MILLION._replace(optimizer=name) for name in ("SGD", "Adagrad", "Adam")),
    Work("Adagrad", 26, 512, 1, 16),
    Work("Adagrad", 26, 8192, 1, 64),
    Work("Adagrad", 26, 65_536, 1, 128),
    Work("Adagrad", 26, 8192, 20, 128),
]
VOCABULARY = 2**20
BATCHES = 8
ENTRIES, NODES, NUMBERS = 4_000_000, 200_000, 2**28
CALLS = 24

Step = Callable[[], object]


def stepper(
    layer: torch.nn.Module, optimizer: torch.optim.Optimizer, grad: Tensor
) -> Callable[[Tensor], None]:
    def step(ids: Tensor) -> None:
        layer(ids).backward(grad)
        optimizer.step()
        optimizer.zero_grad()

    return step


def over(function: Callable[[Tensor], object], batches: list[Tensor]) -> Step:
    stream = itertools.cycle(batches)
    return lambda: function(next(stream))


def on_one_thread(step: Step) -> Step:
    """Without handing backward over to autograd's thread for the GPU."""

    def run() -> None:
        with torch.autograd.set_multithreading_enabled(False):
            step()

    return run


def replayed(step: Callable[[Tensor], None], batches: list[Tensor]) -> Step:
    """The step as a CUDA graph. Its time includes copying the IDs in."""
    for batch in batches:
        step(batch)
    ids = batches[0].clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(ids)
    # The graph does not keep the table, but the step does.
    return over(lambda batch: (ids.copy_(batch), graph.replay(), step), batches)


class Bench:
    def __init__(self, device: str, shrink: int) -> None:
        self.device, self.shrink = torch.device(device), shrink
        self.results = SpeedTable("Case")

    def time(self, contenders: Mapping[str, Step]) -> dict[str, float]:
        """Calls go in runs, so that launches overlap with the GPU's work as they do in training."""

        def run(step: Step) -> None:
            for _ in range(CALLS):
                step()
            torch.get_device_module(self.device).synchronize()

        runs = {name: lambda step=step: run(step) for name, step in contenders.items()}
        return {name: seconds / CALLS for name, seconds in measure(runs, rounds=3).items()}

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device)

    def skewed_rows(self, work: Work) -> list[Tensor]:
        """Batches of row numbers. Each table's follow a power law of 1.05."""
        size = VOCABULARY // self.shrink
        shape = BATCHES, max(work.samples // self.shrink, 1), work.fields, work.length or 1
        uniform = torch.rand(shape, dtype=torch.float64, device=self.device)
        ranks = ((1 + uniform * (size**-0.05 - 1)) ** -20).long().clamp(max=size) - 1
        rows = torch.randperm(size, device=self.device)[ranks]
        return list(rows if work.length else rows.squeeze(-1))

    def our_step(
        self, work: Work, **settings: object
    ) -> tuple[torch.nn.Module, Callable[[Tensor], None]]:
        kind = mh.nn.DynamicEmbeddingBag if work.length else mh.nn.DynamicEmbedding
        layer = kind(work.width, fields=work.fields, device=self.device, **settings)
        optimizer = getattr(mh.optim, work.optimizer)(layer.parameters(), lr=0.01, capturable=True)
        grad = self.random(max(work.samples // self.shrink, 1), work.fields, work.width)
        return layer, stepper(layer, optimizer, grad)

    def table(self, work: Work) -> None:
        """Lookup, backward and step, on IDs that the tables hold. Torch gets row numbers."""
        rows = self.skewed_rows(work)
        ids = [x * SCATTER for x in rows]
        size = VOCABULARY // self.shrink
        first_rows = torch.arange(work.fields, device=self.device) * size
        shape, options = (work.fields * size, work.width), {"sparse": True, "device": self.device}
        grad = self.random(len(rows[0]), work.fields, work.width)
        if work.length:
            theirs = torch.nn.EmbeddingBag(*shape, mode="sum", **options)
            rows, grad = [(x + first_rows[:, None]).flatten(0, 1) for x in rows], grad.flatten(0, 1)
        else:
            theirs, rows = torch.nn.Embedding(*shape, **options), [x + first_rows for x in rows]
        their_kind = getattr(torch.optim, work.optimizer.replace("Adam", "SparseAdam"))
        their_step = stepper(theirs, their_kind(theirs.parameters(), lr=0.01), grad)
        ours, our_step = self.our_step(work)
        steps = {OURS: over(our_step, ids), "torch, sparse": over(their_step, rows)}
        steps |= {f"{name}, one thread": on_one_thread(step) for name, step in steps.items()}
        if self.device.type == "cuda":
            steps["manyhot, as a graph"] = replayed(self.our_step(work)[1], ids)
        step_seconds = self.time(steps)
        with torch.no_grad():
            lookups = {OURS: over(ours.eval(), ids), "torch": over(theirs, rows)}
            lookup_seconds = self.time(lookups)
        alone = {f"Lookup alone, {name}": time_text(x) for name, x in lookup_seconds.items()}
        self.results.add(", ".join(map(str, work)), step_seconds, alone)

    def eviction(self) -> None:
        """Half of the IDs are new at each step, so counters are evicted at about every second."""
        work = MILLION._replace(width=64)
        limit = 10_000_000 // self.shrink
        _, step = self.our_step(work, max_rows=limit, entry=mh.CountFilterEntry(2))
        synchronize, times = torch.get_device_module(self.device).synchronize, []
        for number in range(150):
            shape = work.samples // self.shrink, work.fields
            uniform = torch.rand(shape, dtype=torch.float64, device=self.device)
            ids = (uniform * 27.6).exp().long() + number * 1000
            synchronize()
            start = time.perf_counter()
            step(ids)
            synchronize()
            times.append(time.perf_counter() - start)
        # The first steps compile the kernels.
        times = times[30:]
        cells = map(time_text, (statistics.median(times), statistics.mean(times), min(times)))
        Table("Case", "Median", "Mean", "Least").row(
            "A step under an entry rule and max_rows", *cells
        )

    def spill(self) -> None:
        work = MILLION._replace(optimizer="RowwiseAdagrad")
        ids, steps = self.skewed_rows(work), {}
        for rows in (None, 1_000_000, 250_000, 0):
            layer, step = self.our_step(work, device_rows=rows and rows // self.shrink)
            for batch in ids:
                step(batch)
            layer.table.remove(ids[0][0, 0])
            steps[OURS if rows is None else f"device_rows={rows:,}"] = over(step, ids)
        self.results.add(f"A step on a table of {len(layer.table):,} rows", self.time(steps))

    def pattern(self, rows: int, entries: int) -> tuple[Tensor, Tensor]:
        numbers = torch.randint(rows, (entries,), device=self.device).sort().values
        return numbers, torch.searchsorted(numbers, torch.arange(rows + 1, device=self.device))

    def softmax(self, mean_length: int) -> None:
        entries = ENTRIES // self.shrink
        count = max(entries // mean_length, 1)
        (rows, offsets), x = self.pattern(count, entries), self.random(entries)

        def scatter() -> Tensor:
            largest = x.new_full((count,), -torch.inf).scatter_reduce_(0, rows, x, "amax")
            terms = (x - largest.index_select(0, rows)).exp_()
            return terms / x.new_zeros(count).scatter_add_(0, rows, terms).index_select(0, rows)

        contenders = {OURS: lambda: mh.csr_softmax(mh.Ragged(x, offsets)).values}
        torch.testing.assert_close(contenders[OURS](), scatter())
        title = f"Softmax, {entries:,} entries, mean row length {mean_length:,}"
        self.results.add(title, self.time(contenders | {"scatter operations": scatter}))

    def attention(self, heads: int, depth: int) -> None:
        nodes = NODES // self.shrink
        rows, offsets = self.pattern(nodes, 20 * nodes)
        columns = torch.randint_like(rows, nodes)
        *inputs, grad = (self.random(nodes, heads, depth).requires_grad_() for _ in range(4))
        functions = {
            OURS: lambda: mh.csr_attention(*inputs, mh.Ragged(columns, offsets)),
            "gather and scatter": lambda: gather_and_scatter(*inputs, rows, columns),
        }
        steps = {
            x: lambda f=f: torch.autograd.grad(f(), inputs, grad) for x, f in functions.items()
        }
        torch.testing.assert_close(*(step() for step in steps.values()), atol=1e-4, rtol=1e-4)
        self.results.add(f"Attention and its backward, {heads} heads of {depth}", self.time(steps))

    def fused(self) -> None:
        @mh.fuse
        def rule(out: Tensor, a: Tensor, b: Tensor, t: float) -> None:
            out[:] = (a * t + b) / (a.abs() + 1)

        out, a, b = self.random(3, NUMBERS // self.shrink)
        contenders = {OURS: lambda: rule(out, a, b, 0.25), "a copy": lambda: out.copy_(a)}
        contenders["eager torch"] = lambda: rule.__wrapped__(out, a, b, 0.25)
        self.results.add(f"Five fused operations on {len(a):,} numbers", self.time(contenders))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divide sizes by this")
    bench = Bench(**vars(parser.parse_args()))
    if bench.device.type == "cuda":
        if not torch.cuda.is_available():
            parser.error("torch finds no CUDA device")
        torch.cuda.set_device(bench.device.index or 0)
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    torch.manual_seed(0)
    torch.sparse.check_sparse_tensor_invariants.disable()
    for work in WORKS:
        bench.table(work)
    bench.eviction()
    bench.spill()
    for mean_length in (16, 256, 1_000_000):
        bench.softmax(mean_length)
    for heads, depth in ((8, 8), (4, 32)):
        bench.attention(heads, depth)
    bench.fused()


if __name__ == "__main__":
    main()

"""The Triton kernels beside plain torch, on one GPU."""

import argparse
import itertools
from collections.abc import Callable, Mapping

import torch
from csr_attention import gather_and_scatter
from timing import OURS, measure, report
from torch import Tensor

import manyhot as mh

# The work of NVIDIA's benchmark of DynamicEmb: ten tables of a million rows, and no pooling.
TABLES, VOCABULARY, SAMPLES, WIDTH = 10, 2**20, 104_857, 128
PUBLISHED = "1.6 to 1.9 ms"
BATCHES = 8
ENTRIES, NODES, NUMBERS = 4_000_000, 200_000, 2**28
CALLS = 8

Step = Callable[[], object]


class Bench:
    def __init__(self, device: str, shrink: int) -> None:
        self.device, self.shrink = torch.device(device), shrink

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

    def skewed_ids(self) -> list[Tensor]:
        """Batches of shape (samples, TABLES). Each table's IDs follow a power law of 1.05."""
        size = VOCABULARY // self.shrink
        shape = BATCHES, SAMPLES // self.shrink, TABLES
        uniform = torch.rand(shape, dtype=torch.float64, device=self.device)
        ranks = ((1 + uniform * (size**-0.05 - 1)) ** -20).long().clamp(max=size) - 1
        return list(torch.randperm(size, device=self.device)[ranks])

    def table(self, name: str) -> None:
        """Lookup without pooling, backward and step, on IDs that the tables already hold."""
        batches = self.skewed_ids()
        grad = self.random(*batches[0].shape, WIDTH)

        def stepper(
            layer: torch.nn.Module, kind: Callable[..., torch.optim.Optimizer], inputs: list[Tensor]
        ) -> Step:
            optimizer, stream = kind(layer.parameters(), lr=0.01), itertools.cycle(inputs)

            def step() -> None:
                layer(next(stream)).backward(grad)
                optimizer.step()
                optimizer.zero_grad()

            return step

        ours = mh.nn.DynamicEmbedding(WIDTH, fields=TABLES, device=self.device)
        size = VOCABULARY // self.shrink
        theirs = torch.nn.Embedding(TABLES * size, WIDTH, sparse=True, device=self.device)
        their_kind = getattr(torch.optim, name.replace("Adam", "SparseAdam"))
        first_rows = torch.arange(TABLES, device=self.device) * size
        contenders = {
            OURS: stepper(ours, getattr(mh.optim, name), batches),
            "nn.Embedding, sparse": stepper(theirs, their_kind, [x + first_rows for x in batches]),
        }
        title = f"A step of {name} on {batches[0].numel():,} IDs in {TABLES} tables"
        report(title, self.time(contenders))
        print(f"  (NVIDIA publishes {PUBLISHED} for DynamicEmb on an H100)")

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
        report(title, self.time(contenders | {"scatter operations": scatter}))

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
        report(f"Attention and its backward, {heads} heads of {depth}", self.time(steps))

    def fused(self) -> None:
        @mh.fuse
        def rule(out: Tensor, a: Tensor, b: Tensor, t: float) -> None:
            out[:] = (a * t + b) / (a.abs() + 1)

        out, a, b = self.random(3, NUMBERS // self.shrink)
        contenders = {OURS: lambda: rule(out, a, b, 0.25), "a copy": lambda: out.copy_(a)}
        contenders["eager torch"] = lambda: rule.__wrapped__(out, a, b, 0.25)
        ratios = report(f"Five fused operations on {len(a):,} numbers", self.time(contenders))
        print(f"  {ratios['a copy'] * 3 / 2:.0%} of the copy's bandwidth")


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
    for name in ("SGD", "Adagrad", "Adam"):
        bench.table(name)
    for mean_length in (16, 256, 1_000_000):
        bench.softmax(mean_length)
    for heads, depth in ((8, 8), (4, 32)):
        bench.attention(heads, depth)
    bench.fused()


if __name__ == "__main__":
    main()

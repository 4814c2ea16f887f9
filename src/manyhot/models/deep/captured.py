"""A deep model's steps as CUDA graphs, since launching their small kernels takes longer than those.

A step is two graphs. Between them the host takes the loss's derivative, as it does on the CPU.
"""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from manyhot.models.deep.networks import DIN, WideAndDeep
from manyhot.nn import EmbeddingTable
from manyhot.ragged import Ragged
from manyhot.ragged.checks import note_checked

# A capture takes as long as about this many steps. They also make the optimizers' state.
_STEPS_BEFORE_CAPTURE = 8


class _Form(NamedTuple):
    """What a graph is fixed to. Its batches have at most `entries` IDs."""

    shape: tuple[int, ...]
    entries: int
    has_factors: bool
    is_counting: bool


class CapturedSteps:
    """The graphs of a network on a GPU, one pair for each form of batch."""

    def __init__(
        self,
        module: WideAndDeep,
        optimizers: Sequence[torch.optim.Optimizer],
        tables: Collection[EmbeddingTable],
    ) -> None:
        self.module = module
        self.optimizers = optimizers
        self.tables = tables
        # DIN and hashed weights have shapes that depend on the IDs, and a graph cannot evict.
        has_fixed_shapes = bool(tables) and not isinstance(module, DIN)
        self._can_capture = has_fixed_shapes and all(table.max_rows is None for table in tables)
        self._times_met: Counter[_Form] = Counter()
        self._steps: dict[_Form, CapturedStep] = {}

    def step_for(self, ids: Ragged, factors: Tensor | None) -> "CapturedStep | None":
        """The step for such a batch, once there have been enough of them."""
        if not self._can_capture:
            return None
        entries = 1 << len(ids.values).bit_length()
        is_counting = all(table.counting for table in self.tables)
        form = _Form(ids.shape, entries, factors is not None, is_counting)
        self._times_met[form] += 1
        if self._times_met[form] == _STEPS_BEFORE_CAPTURE + 1:
            self._steps[form] = CapturedStep(self, form, longest=int(ids.lengths().max()))
        return self._steps.get(form)


class CapturedStep:
    """Call `forward` and then `learn`, with tensors on the CPU."""

    def __init__(self, model: CapturedSteps, form: _Form, longest: int) -> None:
        device = model.module.bias.device
        rows, fields = form.shape
        values = torch.zeros(form.entries, dtype=torch.int64, device=device)
        self._ids = Ragged(values, values.new_zeros(rows * fields + 1), form.shape)
        note_checked(self._ids.offsets, 0, longest)
        self._factors = torch.ones(form.entries, device=device) if form.has_factors else None
        self._tables = model.tables
        self._groups = [group for x in model.optimizers for group in x.param_groups]
        self._rates = torch.zeros(len(self._groups), dtype=torch.float64, device=device)

        self._forward = torch.cuda.CUDAGraph()
        self._learn = torch.cuda.CUDAGraph()
        with torch.cuda.device(device):
            stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
            with torch.cuda.graph(self._forward, stream=stream):
                raw = model.module(self._ids, self._factors)
            self._raw: Tensor = raw.detach()
            self._gradient = torch.empty_like(self._raw)
            pool = self._forward.pool()
            with self._reading_rates(), torch.cuda.graph(self._learn, pool, stream):
                torch.autograd.backward((raw * self._gradient).sum())
                for optimizer in model.optimizers:
                    optimizer.step()
                    optimizer.zero_grad()

    def forward(self, ids: Ragged, factors: Tensor | None) -> Tensor:
        entries = len(ids.values)
        for table in self._tables:
            table.store.core.make_room(entries)
        self._ids.values[:entries] = ids.values
        self._ids.offsets.copy_(ids.offsets)
        if self._factors is not None and factors is not None:
            self._factors[:entries] = factors
        self._forward.replay()
        return self._raw

    def learn(self, gradient: Tensor) -> None:
        rates = [group["lr"] for group in self._groups]
        self._rates.copy_(torch.tensor(rates, dtype=torch.float64))
        self._gradient.copy_(gradient)
        self._learn.replay()

    @contextlib.contextmanager
    def _reading_rates(self) -> Iterator[None]:
        """Only the graph gets its rates as tensors, so the optimizers are saved as on the CPU."""
        kept: list[dict[str, Any]] = [dict(group) for group in self._groups]
        for group, rate in zip(self._groups, self._rates, strict=True):
            group.update(lr=rate, capturable=True)
        try:
            yield
        finally:
            for group, settings in zip(self._groups, kept, strict=True):
                group.clear()
                group.update(settings)

"""Train a deep model on batches from a log."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
from torch import Tensor

from manyhot.arrays import Array
from manyhot.checkpoint.store import PartSource
from manyhot.data.batch import Batch
from manyhot.data.rows import RowStream
from manyhot.distributed import shard
from manyhot.errors import InputError
from manyhot.kernels.compiler.parallel import on_own_threads
from manyhot.models.ages import Ages
from manyhot.models.deep import scorer as scorers
from manyhot.models.deep.captured import CapturedSteps
from manyhot.models.deep.inputs import Inputs, inputs_for
from manyhot.models.deep.kernel_layers import use_kernels
from manyhot.models.deep.lookups import are_known, sighting_of
from manyhot.models.deep.networks import DCN, DIN, FM, DeepFM, WideAndDeep
from manyhot.models.deep.optimizers import (
    WideRates,
    optimizers_for,
    pace_of_pass,
    rates_for,
    set_pace,
)
from manyhot.models.deep.scorer import TABLE_GROUPS, DeepScorer, stand_in_bags
from manyhot.models.learner import SAMPLE_ROWS, Learner, PackedLearner, Pass, Setup
from manyhot.models.losses import loss_of
from manyhot.models.losses.baseline import Targets
from manyhot.models.saved import DENSE, WEIGHTS, SavedModel
from manyhot.models.stand_ins import StandIns, measure
from manyhot.nn import EmbeddingTable
from manyhot.nn.parameter import split_parameters
from manyhot.nn.store import tables_left_out
from manyhot.saving import packed, unpack
from manyhot.table.cpu.table import Table
from manyhot.threads import map_in_order

_MIN_BATCH = 32
_MAX_BATCH = 4096
_MAX_BATCH_NUMBERS = 1 << 23
# On a large log, a batch is this share of the rows so far.
_ROWS_PER_BATCH_ROW = 128
# In a long pass the first rows count for little, so batches grow sooner, up to a large one.
_LONG_PASS = 1 << 19
_ROWS_PER_EARLY_BATCH_ROW = 32
_LARGE_BATCH = 2048
# Preparing a batch takes a fifth of the time of its step.
_MAX_PREPARING_THREADS = 2
# A step's kernels are short, and each thread that joins one must first take the GIL. On 16 threads
# that cost more than it saved.
_MAX_STEP_THREADS = 2
# The saved model's name for each group that `mh.save` would write.
_GROUPS = {"dense": "torch"} | {f"table {layer}.table": x for layer, x in TABLE_GROUPS.items()}


class DeepLearner(Learner):
    """A network with its optimizers. `shape` has the network's arguments that the data decides."""

    network: ClassVar[type[WideAndDeep]]
    # The same forward pass in NumPy.
    scorer_class: ClassVar[type[DeepScorer]]
    sample_rows = 65_536

    def __init__(self, setup: Setup, shape: Mapping[str, Any], rates: WideRates) -> None:
        settings = setup.settings
        self.setup = setup
        self.shape = dict(shape)
        self.loss = loss_of(setup.schema)
        self.baseline = self.loss.baseline()
        self.ages = Ages()
        self.device = find_device(setup.device)
        self._width = self.loss.output_count + shape["dim"]
        self.stand_ins = StandIns.none(self._width)
        # The caller's own random numbers are left as they were.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.unsigned_seed)
            self.module = self.network(
                **shape,
                entry=settings.entry_rule(),
                max_rows=settings.max_rows,
                hashed_weights=settings.hashed_weights,
            ).to(self.device, torch.float32)
        if self.device.type == "cpu":
            use_kernels(self.module)
        if setup.ranks.size > 1:
            shard(self.module)
        self.optimizers = optimizers_for(self.module, rates)
        self.optimizers.wide.param_groups[0]["l1"] = settings.l1
        self.tables: dict[str, EmbeddingTable] = {
            TABLE_GROUPS[name]: cast(EmbeddingTable, layer.table)
            for name, layer in self.module.named_children()
            if name in TABLE_GROUPS and not settings.hashed_weights
        }
        self._graphs = None
        if self.device.type == "cuda" and setup.ranks.size == 1:
            self._graphs = CapturedSteps(self.module, self.optimizers, self.tables.values())

    @classmethod
    def new(cls, setup: Setup, sample: Batch) -> Self:
        """The first rows settle the shape and the rates."""
        schema = setup.schema
        if not len(sample):
            raise InputError("there is no row to learn from")
        shape = cls.scorer_class.shape_for(schema, setup.settings, sample)
        attended = shape.keys() & {"history", "item"}
        columns = {name: schema.names[shape[name]] for name in attended}
        settings = replace(setup.settings, dim=shape["dim"], **columns)
        rates = rates_for(setup, sample, cls.network)
        rates = WideRates(*setup.ranks.gather("the rates", rates)[0])
        learner = cls(replace(setup, settings=settings), shape, rates)
        learner.baseline.begin(sample.slice(0, SAMPLE_ROWS))
        return learner

    @classmethod
    def load(cls, setup: Setup, saved: SavedModel) -> Self:
        state = saved.state.learner
        learner = cls(setup, state["shape"], WideRates())
        learner.baseline.restore(state["baseline"])
        learner.ages = Ages.from_saved(state["ages"])
        learner.stand_ins = StandIns.from_saved(saved.dense(), learner._width)
        torch_part: Any = _TorchPart(saved.source, state["torch"])
        unpack(torch_part, learner.module, *learner.optimizers)
        learner.optimizers.wide.param_groups[0]["l1"] = setup.settings.l1
        return learner

    def learn(self, batches: Iterable[Batch], where: Pass) -> Iterator[tuple[Batch, Array]]:
        """Where the length of the pass is known, the rates fall to zero by its end.

        That leaves a model free of the last few batches' noise.
        """
        for table in self.tables.values():
            table.counting = where.is_first
        self.optimizers.embeddings.param_groups[0]["fresh"] = float(where.is_first)
        self.module.train()
        steps = RowStream(batches).cut(self._batch_sizes(where))
        rows_left = where.rows_left or 0
        pace = pace_of_pass(where, self.baseline.rows)
        with self._sharing_cores(), torch.enable_grad():
            for inputs in self._prepared(steps):
                batch = inputs.batch
                targets = self.baseline.targets(batch, first_pass=where.is_first)
                set_pace(self.optimizers, pace, rows_left / where.rows if where.rows else 1.0)
                rows_left -= len(batch)
                raw = self._step(inputs, targets)
                if self.tables:
                    self.ages.mark(self.baseline.rows, self.tables[WEIGHTS].step)
                yield batch, batch.with_bases(targets.outputs(raw))

    def _batch_size(self, rows: int, least: int = 0) -> int:
        """A step's rows, after so many: a small log gets many steps, a large one quick ones."""
        width = max(self.module.dim, self.loss.output_count)
        fitting = _MAX_BATCH_NUMBERS // (self.module.fields * width)
        wanted = max(2 * math.isqrt(rows), rows // _ROWS_PER_BATCH_ROW, least)
        size = max(min(wanted, _MAX_BATCH, fitting), _MIN_BATCH)
        return 1 << (size.bit_length() - 1)

    def rows_to_pause(self, rows: int, where: Pass) -> int:
        ends = itertools.accumulate(self._batch_sizes(where), initial=0)
        return next(end for end in ends if end >= rows)

    def outputs(self, batch: Batch) -> Array:
        self.module.eval()
        size = self._batch_size(_MAX_BATCH**2)
        pieces = (batch.slice(at, at + size) for at in range(0, len(batch), size))
        with self._sharing_cores(), torch.no_grad():
            raw = torch.cat([self._score(inputs) for inputs in self._prepared(pieces)])
        scale, offset = self.baseline.scale_and_offset()
        return batch.with_bases(raw.double().numpy(force=True) * scale + offset)

    @property
    def output_unit(self) -> Array:
        return np.asarray(self.baseline.scale_and_offset()[0])

    def measure_stand_ins(self, own: Batch) -> StandIns:
        ranks = self.setup.ranks
        return measure(sighting_of(own, self.tables, ranks), self.setup.schema, ranks)

    def shift(self, change: Array | float) -> None:
        self.baseline.shift += change

    def finish(self) -> None:
        """Forget idle IDs, at the end of a log."""
        idle_rows = self.setup.settings.forget_after
        if idle_rows and (first := self.ages.sweep(idle_rows, self.baseline.rows)) is not None:
            for table in self.tables.values():
                table.evict(idle_steps=table.step - first)

    def sizes(self) -> dict[str, int]:
        """IDs are those of the wide part. Memory includes the optimizers' state."""
        wide = self.tables.get(WEIGHTS)
        states = (x for o in self.optimizers for held in o.state.values() for x in held.values())
        dense = [*split_parameters(self.module)[1], *states]
        own = {
            "ids": 0 if wide is None else len(wide),
            "waiting_ids": 0 if wide is None else wide.waiting,
            "embeddings": sum(len(table) for table in self.tables.values() if table is not wide),
            "memory_bytes": sum(x.nbytes for x in (*self.tables.values(), *dense)),
        }
        return {name: self.setup.ranks.total(size) for name, size in own.items()}

    def host_table(self) -> Table | None:
        return self.tables[WEIGHTS].store.backend.host_core if self.tables else None

    def scorer(self) -> DeepScorer:
        tables = {group: table.store.backend.on_host() for group, table in self.tables.items()}
        return self.scorer_class(self.shape, self._dense(), tables)

    @contextlib.contextmanager
    def packed(self) -> Iterator[PackedLearner]:
        with packed(self.module, *self.optimizers) as (torch_state, groups):
            state = {
                "shape": self.shape,
                "baseline": self.baseline.to_saved(),
                "ages": self.ages.to_saved(),
                "torch": torch_state,
            }
            widths = {group: table.dim for group, table in self.tables.items()}
            renamed = {_GROUPS[name]: parts for name, parts in groups.items()}
            yield PackedLearner(state, widths, {DENSE: [self._dense()], **renamed})

    def _dense(self) -> dict[str, Array]:
        """All that scoring needs besides the tables."""
        with tables_left_out():
            dense = {name: x.numpy(force=True) for name, x in self.module.state_dict().items()}
        dense.pop("items.weight", None)  # Hashed, these are the weights of the embeddings.
        dense["scale"], dense["offset"] = map(np.array, self.baseline.scale_and_offset())
        return dense | self.stand_ins.to_saved()

    @contextlib.contextmanager
    def _sharing_cores(self) -> Iterator[None]:
        """Share cores among the kernels only, since torch's rounding depends on its threads."""
        # It is 1 where torchrun or joblib has started a process for each core.
        torch_threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with on_own_threads(min(self.setup.threads, torch_threads, _MAX_STEP_THREADS)):
                yield
        finally:
            torch.set_num_threads(torch_threads)

    def _step(self, inputs: Inputs, targets: Targets) -> Array:
        captured = self._graphs and self._graphs.step_for(inputs.ids, inputs.factors)
        raw = captured.forward(inputs.ids, inputs.factors) if captured else self._forward(inputs)
        found: Array = raw.numpy(force=True).astype(np.float64)
        unweighted, _ = self.loss.derivatives(found + targets.bases, targets.labels)
        gradient = torch.from_numpy((unweighted * targets.weights).astype(np.float32))
        if captured:
            captured.learn(gradient)
            return found
        # Handed the gradient itself, autograd would import SymPy to check its shape.
        torch.autograd.backward((raw * gradient.to(self.device)).sum())
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return found

    def _forward(self, inputs: Inputs) -> Tensor:
        return inputs.of_all_ranks(self.module(*inputs.on(self.device)), self.setup.ranks)

    def _score(self, inputs: Inputs) -> Tensor:
        """`_forward`, with stand-ins for the values never seen."""
        if not len(self.stand_ins.vectors):
            return self._forward(inputs)
        module, own = self.module, inputs.batch.own_rows()[1]
        is_known = are_known(own, self.tables[WEIGHTS], self.setup.ranks)
        added = torch.from_numpy(stand_in_bags(self.stand_ins, own, is_known, module.fields))
        weights, vectors = added.to(self.device).tensor_split([self.loss.output_count], dim=2)
        ids, factors = inputs.on(self.device)
        weights = weights + module.wide(ids, per_sample_weights=factors)
        vectors = vectors + module.embed(ids, factors)
        return inputs.of_all_ranks(module.logits(weights, vectors), self.setup.ranks)

    def _prepared(self, batches: Iterable[Batch]) -> Iterator[Inputs]:
        prepare = functools.partial(
            inputs_for,
            fields=self.module.fields,
            is_shared=self.setup.ranks.size > 1,
            for_cpu_tables=bool(self.tables) and self.device.type == "cpu",
        )
        return map_in_order(prepare, batches, min(self.setup.threads, _MAX_PREPARING_THREADS))

    def _batch_sizes(self, where: Pass) -> Iterator[int]:
        """The rows of each coming step."""
        rows_met = self.baseline.rows
        is_long = (where.rows or 0) >= _LONG_PASS
        while True:
            least = min(rows_met // _ROWS_PER_EARLY_BATCH_ROW, _LARGE_BATCH) if is_long else 0
            size = self._batch_size(rows_met, least)
            yield size
            rows_met += size if where.is_first else 0


class FMLearner(DeepLearner):
    network = FM
    scorer_class = scorers.FMScorer


class DeepFMLearner(DeepLearner):
    network = DeepFM
    scorer_class = scorers.DeepFMScorer


class DCNLearner(DeepLearner):
    network = DCN
    scorer_class = scorers.DCNScorer


class DINLearner(DeepLearner):
    network = DIN
    scorer_class = scorers.DINScorer


def find_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"--device must be cpu, cuda or cuda:N, not {name!r}")
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        found = f"only {count}" if count else "none"
        raise InputError(f"--device {name} needs a GPU, but PyTorch finds {found}")
    return device


@dataclass
class _TorchPart:
    """What `mh.save` would have written, inside a model's checkpoint."""

    whole: PartSource
    state: dict[str, Any]

    def parts(self, group: str, shard: int | None = None) -> Iterator[dict[str, Array]]:
        return self.whole.parts(_GROUPS[group], shard)

    @property
    def name(self) -> str:
        return self.whole.name

"""Train a deep model on batches from a log."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manyhot.arrays import Array
from manyhot.checkpoint.part import Part
from manyhot.checkpoint.store import Checkpoint
from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema
from manyhot.data.kernels.examples import sort_into_bags
from manyhot.data.rows import RowStream
from manyhot.distributed import shard
from manyhot.errors import InputError
from manyhot.models.ages import Ages
from manyhot.models.deep.history import attention_fields
from manyhot.models.deep.networks import DCN, DIN, FM, DeepFM, WideAndDeep
from manyhot.models.deep.optimizers import optimizers_for, set_pace
from manyhot.models.deep.scorer import TABLE_GROUPS, DeepScorer
from manyhot.models.deep.sharded import run_shared
from manyhot.models.linear.learner import best_lane
from manyhot.models.settings import Settings
from manyhot.models.targets import Scaled, Targets
from manyhot.nn import DynamicEmbedding, DynamicEmbeddingBag, EmbeddingTable
from manyhot.nn.parameter import split_parameters
from manyhot.nn.store import tables_left_out
from manyhot.ragged import Ragged
from manyhot.ranks import SINGLE_PROCESS, Ranks
from manyhot.saving import packed, unpack

MODELS: dict[str, type[WideAndDeep]] = {"fm": FM, "deepfm": DeepFM, "dcn": DCN, "din": DIN}
_MIN_BATCH, _MAX_BATCH = 32, 4096
_MAX_BATCH_NUMBERS = 1 << 23
_GROUPS = {"dense": "torch"} | {f"table {layer}.table": x for layer, x in TABLE_GROUPS.items()}


class DeepLearner:
    """`shape` has the arguments of the model's class that the data decides."""

    def __init__(
        self,
        kind: str,
        shape: Mapping[str, Any],
        settings: Settings,
        targets: Targets,
        device: str,
        ranks: Ranks,
        rates: tuple[float, float, float] = (0.0, 0.0, 1.0),
    ) -> None:
        self.shape, self.settings, self.targets, self.ages = dict(shape), settings, targets, Ages()
        self.kind, self.ranks = kind, ranks
        self.device = find_device(device)
        # The caller's own random numbers are left as they were.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed % 2**64)
            self.module = MODELS[kind](
                **shape,
                entry=settings.entry_rule(),
                max_rows=settings.max_rows,
                hashed_weights=settings.hashed_weights,
            ).to(self.device, torch.float32)
        if ranks.size > 1:
            shard(self.module)
        self.optimizers = optimizers_for(self.module, *rates)
        self.optimizers[0].param_groups[0]["l1"] = settings.l1
        self.tables: dict[str, EmbeddingTable] = {
            TABLE_GROUPS[name]: layer.table
            for name, layer in self.module.named_children()
            if isinstance(layer, DynamicEmbedding | DynamicEmbeddingBag)
        }

    @staticmethod
    def new(
        kind: str,
        schema: Schema,
        settings: Settings,
        sample: Batch,
        device: str,
        ranks: Ranks = SINGLE_PROCESS,
    ) -> "DeepLearner":
        """The first rows, in `sample`, settle the rates."""
        shape: dict[str, Any] = {"fields": len(schema.field_names), "dim": settings.dim or 8}
        if kind != "dcn":
            shape["mixed"] = [
                f for f, column in enumerate(schema.columns) if column.role == "weighted"
            ]
        if kind == "din":
            history, item = attention_fields(schema, sample, settings.history, settings.item)
            shape |= {"history": history, "item": item}
            settings = replace(settings, history=schema.names[history], item=schema.names[item])
        squared = schema.loss == "squared"
        row_size = float(np.abs(sample.values).sum(dtype=np.float64)) / len(sample)
        rates = ranks.gather("the rates", (*best_lane(sample, squared=squared), row_size))[0]
        settings = replace(settings, dim=shape["dim"])
        return DeepLearner(kind, shape, settings, Targets(squared), device, ranks, rates)

    def learn(
        self,
        batches: Iterable[Batch],
        *,
        fresh: bool = True,
        overlap: bool = False,
        span: tuple[int, int] | None = None,
    ) -> Iterator[tuple[Batch, Array]]:
        """Yields the rows of each step, with their predictions from before it.

        `span` is the rows left in this pass and its length. Where it is known, the rates fall
        to zero by the end, which leaves a model free of the last few batches' noise.
        """
        for table in self.tables.values():
            table.counting = fresh
        self.optimizers[1].param_groups[0]["fresh"] = float(fresh)
        self.module.train()
        rows, (left, length) = RowStream(batches), span or (0, 0)
        with _one_thread(), torch.enable_grad():
            while batch := rows.next(self.batch_size(self.targets.rows)):
                scaled = self.targets.scaled(batch, fresh=fresh)
                set_pace(self.optimizers, left / length if length else 1.0)
                left -= len(batch)
                raw = self._step(batch, scaled)
                if self.tables:
                    self.ages.mark(self.targets.rows, self.tables["table"].step)
                yield batch, scaled.predictions(raw)

    def batch_size(self, rows: int) -> int:
        """It grows with the `rows` met: a small log gets many steps, and a large one quick ones."""
        fitting = _MAX_BATCH_NUMBERS // (self.module.fields * self.module.dim)
        size = max(min(max(2 * math.isqrt(rows), rows // 128), _MAX_BATCH, fitting), _MIN_BATCH)
        return 1 << (size.bit_length() - 1)

    def whole_steps(self, rows: int, *, fresh: bool) -> int:
        """The rows in the next steps, once they come to at least `rows`."""
        total = 0
        while total < rows:
            total += self.batch_size(self.targets.rows + total * fresh)
        return total

    def logits(self, batch: Batch) -> Array:
        self.module.eval()
        size = self.batch_size(_MAX_BATCH**2)
        pieces = (batch.slice(at, at + size) for at in range(0, len(batch), size))
        with _one_thread(), torch.no_grad():
            raw = torch.cat([self._outputs(piece) for piece in pieces])
        scale, offset = self.targets.output()
        logits: Array = raw.double().numpy(force=True) * scale + offset
        return logits

    def finish(self) -> None:
        """Forget idle IDs, at the end of a log."""
        idle_rows = self.settings.forget_after
        if idle_rows and (first := self.ages.sweep(idle_rows, self.targets.rows)) is not None:
            for table in self.tables.values():
                table.evict(idle_steps=table.step - first)

    def sizes(self) -> dict[str, int]:
        """IDs are those of the wide part. Memory includes the optimizers' state."""
        wide = self.tables.get("table")
        states = (x for o in self.optimizers for held in o.state.values() for x in held.values())
        dense = [*split_parameters(self.module)[1], *states]
        own = {
            "ids": 0 if wide is None else len(wide),
            "waiting_ids": 0 if wide is None else wide.waiting,
            "embeddings": sum(len(table) for table in self.tables.values() if table is not wide),
            "memory_bytes": sum(x.nbytes for x in (*self.tables.values(), *dense)),
        }
        return {name: self.ranks.total(size) for name, size in own.items()}

    def nonzero_weights(self, part: Part) -> int:
        return int(np.count_nonzero(part["weight"]))

    def scorer(self) -> DeepScorer:
        if self.device.type != "cpu":
            with self.packed() as (state, groups):
                return DeepScorer.of({"model": self.kind, "learner": state}, groups.__getitem__)
        tables = {group: table.store.backend.on_host() for group, table in self.tables.items()}
        state = {"model": self.kind, "learner": {"shape": self.shape}}
        return DeepScorer(state, self._dense(), tables)

    @contextlib.contextmanager
    def packed(self) -> Iterator[tuple[dict[str, Any], Mapping[str, Iterable[Part]]]]:
        """The state and the groups of a checkpoint."""
        with packed(self.module, *self.optimizers) as (torch_state, groups):
            state = {
                "settings": vars(self.settings),
                "shape": self.shape,
                "targets": asdict(self.targets),
                "ages": asdict(self.ages),
                "tables": {name: self.ranks.total(len(x)) for name, x in self.tables.items()},
                "torch": torch_state,
            }
            yield (
                state,
                {"dense": [self._dense()]} | {_GROUPS[name]: x for name, x in groups.items()},
            )

    @staticmethod
    def load(
        checkpoint: Checkpoint, settings: Settings, device: str, ranks: Ranks = SINGLE_PROCESS
    ) -> "DeepLearner":
        kind, state = checkpoint.state["model"], checkpoint.state["learner"]
        learner = DeepLearner(
            kind, state["shape"], settings, Targets(**state["targets"]), device, ranks
        )
        learner.ages = Ages.load(state["ages"])
        torch_part: Any = _TorchPart(checkpoint, state["torch"])
        unpack(torch_part, learner.module, *learner.optimizers)
        learner.optimizers[0].param_groups[0]["l1"] = settings.l1
        return learner

    def _dense(self) -> dict[str, Array]:
        """All that scoring needs besides the tables."""
        with tables_left_out():
            dense = {name: x.numpy(force=True) for name, x in self.module.state_dict().items()}
        dense.pop("items.weight", None)  # Hashed, these are the weights of the embeddings.
        dense["scale"], dense["offset"] = map(np.array, self.targets.output())
        return dense

    def _step(self, batch: Batch, scaled: Scaled) -> Array:
        raw = self._outputs(batch)
        terms = np.stack([scaled.labels, scaled.weights, scaled.bases])
        labels, weights, bases = torch.from_numpy(terms).to(self.device)
        # The gradient of the summed loss, be it logistic or half the squared error.
        found = raw.detach() if self.targets.squared else (raw.detach() + bases).sigmoid()
        torch.autograd.backward(raw, (found - labels) * weights)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        result: Array = raw.numpy(force=True).astype(np.float64)
        return result

    def _outputs(self, batch: Batch) -> Tensor:
        def run(rows: Batch) -> Tensor:
            outputs: Tensor = self.module(*self._inputs(rows))
            return outputs

        return run(batch) if self.ranks.size == 1 else run_shared(run, batch, self.ranks)

    def _inputs(self, batch: Batch) -> tuple[Ragged, Tensor | None]:
        fields = self.module.fields
        bags = np.zeros(len(batch) * fields + 1, np.int64)
        ids, values = np.empty_like(batch.ids), np.empty_like(batch.values)
        features = batch.fields, batch.ids, batch.values
        sort_into_bags(batch.offsets, features, fields, bags, ids, values)
        ragged = Ragged(torch.from_numpy(ids), torch.from_numpy(bags), (len(batch), fields))
        factors = None if (values == 1).all() else torch.from_numpy(values).to(self.device)
        return ragged.to(self.device), factors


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

    whole: Checkpoint
    state: dict[str, Any]

    def parts(self, group: str, shard: int | None = None) -> Iterator[dict[str, Array]]:
        return self.whole.parts(_GROUPS[group], shard)

    @property
    def directory(self) -> Path:
        return self.whole.directory


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """Steps are too short to share out, and rounding would depend on the number of threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)

"""Predict with a trained deep model, in NumPy.

Each class repeats the forward pass of one in `networks`, and tests hold the two together. In
return, scoring starts without the seconds that torch takes to load, and a row costs microseconds.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from manyhot.arrays import Array
from manyhot.data.batch import Batch
from manyhot.data.features.schema import Schema
from manyhot.data.kernels.examples import sum_into_bags
from manyhot.kernels.cpu.dense import product
from manyhot.kernels.cpu.fun_hash import fun_hash
from manyhot.models.deep.history import attention_fields
from manyhot.models.losses import loss_of
from manyhot.models.saved import WEIGHTS
from manyhot.models.settings import DEFAULT_DIM, Settings
from manyhot.models.stand_ins import StandIns
from manyhot.table.serving import as_floats

# The saved model's group for the table of each layer.
TABLE_GROUPS = {"wide": WEIGHTS, "embeddings": "embeddings", "items": "items"}
EMBEDDING_GROUPS = TABLE_GROUPS["embeddings"], TABLE_GROUPS["items"]
# Under hashed weights, this gives the same ID another key in every field.
FIELD_SALT = 0x1E3779B97F4A7C15
# Embeddings are small, so their plain dot products would leave attention nearly even.
SHARPNESS = 6.0
_NUMBERS_AT_ONCE = 1 << 18

Shape = Mapping[str, Any]


def pair_scale(fields: int, given: float | None) -> float:
    """Unscaled, FM's sum over hundreds of pairs would swamp the rest and overfit."""
    return 2 / max(fields, 2) if given is None else given


def stand_in_bags(stand_ins: StandIns, batch: Batch, is_known: Array, fields: int) -> Array:
    """By row and field, what stands in for unknown IDs: weights, and then an embedding."""
    vectors = np.zeros((len(batch.ids), stand_ins.vectors.shape[-1]), np.float32)
    stand_ins.fill(batch, is_known, vectors)
    return _summed(batch, batch.values, vectors, fields)


def _summed(batch: Batch, values: Array, vectors: Array, fields: int) -> Array:
    bags = np.zeros((len(batch), fields, vectors.shape[1]), np.float32)
    sum_into_bags(batch.offsets, batch.fields, values, vectors, bags)
    return bags


class RowFinder(Protocol):
    """A table, as far as scoring goes. The first columns of `rows` are the weights."""

    @property
    def rows(self) -> Array: ...

    def find(self, fields: Array, ids: Array) -> Array: ...


class DeepScorer(ABC):
    """A weight and an embedding for each ID. Subclasses say how the embeddings `interact`.

    `shape` has the arguments of the network's class that the data decides. `dense` is its state
    dict, and `tables` go by the names of their groups.
    """

    def __init__(
        self, shape: Shape, dense: Mapping[str, Array], tables: Mapping[str, RowFinder]
    ) -> None:
        self._shape = shape
        self._fields = shape["fields"]
        self._dim = shape["dim"]
        self._salts = np.array(shape.get("salts") or range(self._fields), np.int64)
        self._scale = dense["scale"]
        self._offset = dense["offset"]
        self.stand_ins = StandIns.from_saved(dense, len(dense["bias"]) + self._dim)
        names = dense.keys() - {"scale", "offset"}
        self._dense = {name: np.asarray(dense[name], np.float32) for name in names}
        self._tables = tables
        self._head = _ReluLayers(self._dense, "head")

    @classmethod
    def shape_for(cls, schema: Schema, settings: Settings, sample: Batch) -> dict[str, Any]:
        """The shape of a new network. Entries that name a setting hold the number of a column."""
        return {
            "fields": len(schema.field_names),
            "dim": settings.dim or DEFAULT_DIM,
            "outputs": loss_of(schema).output_count,
        }

    def outputs(self, batch: Batch) -> Array:
        biases = self._dense["bias"]
        step = max(_NUMBERS_AT_ONCE // (self._fields * max(self._dim, len(biases))), 1)
        if len(batch) > step:
            starts = range(0, len(batch), step)
            return np.concatenate([self.outputs(batch.slice(at, at + step)) for at in starts])
        weights, is_known = self._vectors("wide", len(biases), batch.fields, batch.ids)
        wide = _summed(batch, batch.values * is_known, weights, self._fields).sum(1) + biases
        vectors = self._embed(batch)
        if len(self.stand_ins.vectors) and not is_known.all():
            added = stand_in_bags(self.stand_ins, batch, is_known, self._fields)
            wide += added[:, :, : len(biases)].sum(1)
            vectors += added[:, :, len(biases) :]
        raw = self._add_interactions(wide if len(biases) > 1 else wide[:, 0], vectors)
        return batch.with_bases(raw.astype(np.float64) * self._scale + self._offset)

    @abstractmethod
    def _add_interactions(self, raw: Array, vectors: Array) -> Array:
        """`raw` plus what the network makes of one vector for each row and field."""

    def _embed(self, batch: Batch) -> Array:
        return self._bags(batch, batch.values)

    def _flat(self, vectors: Array) -> Array:
        return vectors.reshape(len(vectors), self._fields * self._dim)

    def _bags(self, batch: Batch, values: Array) -> Array:
        vectors, known = self._vectors("embeddings", self._dim, batch.fields, batch.ids)
        return _summed(batch, values * known, vectors, self._fields)

    def _vectors(self, layer: str, width: int, fields: Array, ids: Array) -> tuple[Array, Array]:
        """A vector for each ID, and whether it is the ID's own or a filler."""
        vectors = np.zeros((len(ids), width), np.float32)
        if (table := self._tables.get(TABLE_GROUPS[layer])) is None:
            weights = self._dense["wide.weight" if layer == "wide" else "embeddings.weight"]
            keys = ids + self._salts[fields] * FIELD_SALT
            ones = np.ones(len(ids), np.float32)
            offsets = np.arange(len(ids) + 1)
            mixing = np.ones(1, np.float32)
            fun_hash(ones, keys, offsets, weights, mixing, 0, width, vectors, threads=1)
            return vectors, ones
        rows = table.find(fields, ids)
        if len(table.rows):
            vectors[:] = as_floats(table.rows.take(rows, 0, mode="clip"))[:, :width]
        return vectors, rows >= 0


class FMScorer(DeepScorer):
    @classmethod
    def shape_for(cls, schema: Schema, settings: Settings, sample: Batch) -> dict[str, Any]:
        mixed = [field for field, column in enumerate(schema.columns) if column.role == "weighted"]
        return super().shape_for(schema, settings, sample) | {"mixed": mixed}

    def _add_interactions(self, raw: Array, vectors: Array) -> Array:
        whole = np.einsum("bfd->bd", vectors)
        own = np.einsum("bfd,bfd,f->bd", vectors, vectors, self._dense["apart"])
        by_dimension = whole * whole - own
        if (mixing := self._dense.get("mixing")) is None:
            pairs = by_dimension.sum(1)
        else:
            pairs = np.einsum("bd,kd->bk", by_dimension, mixing)
        raw += pairs * pair_scale(self._fields, self._shape.get("pair_scale"))
        return raw


class DeepFMScorer(FMScorer):
    def _add_interactions(self, raw: Array, vectors: Array) -> Array:
        raw = super()._add_interactions(raw, vectors)
        raw += self._head(self._flat(vectors))
        return raw


class DCNScorer(DeepScorer):
    def __init__(
        self, shape: Shape, dense: Mapping[str, Array], tables: Mapping[str, RowFinder]
    ) -> None:
        super().__init__(shape, dense, tables)
        self._crosses = [
            (Layer(down), Layer(dense[f"crosses.{n}.up.weight"], dense[f"crosses.{n}.up.bias"]))
            for n, down in enumerate(_numbered(dense, "crosses.{}.down.weight"))
        ]

    def _add_interactions(self, raw: Array, vectors: Array) -> Array:
        first = x = self._flat(vectors)
        for down, up in self._crosses:
            x = x + first * up(down(x))
        raw += self._head(x)
        return raw


class DINScorer(DeepFMScorer):
    def __init__(
        self, shape: Shape, dense: Mapping[str, Array], tables: Mapping[str, RowFinder]
    ) -> None:
        super().__init__(shape, dense, tables)
        self._attention = _ReluLayers(self._dense, "attention.score")

    @classmethod
    def shape_for(cls, schema: Schema, settings: Settings, sample: Batch) -> dict[str, Any]:
        history, item = attention_fields(schema, sample, settings.history, settings.item)
        return super().shape_for(schema, settings, sample) | {"history": history, "item": item}

    def _embed(self, batch: Batch) -> Array:
        examples = batch.examples
        history = np.flatnonzero(batch.fields == self._shape["history"])
        items = np.flatnonzero(batch.fields == self._shape["item"])
        items = items[np.diff(examples[items], prepend=-1) > 0]
        shared = np.concatenate([items, history])
        values = batch.values.copy()
        values[shared] = 0
        vectors = self._bags(batch, values)

        fields = np.zeros(len(shared), np.int32)
        rows, known = self._vectors("items", self._dim, fields, batch.ids[shared])
        rows *= known[:, None]
        query = np.zeros((len(batch), self._dim), np.float32)
        query[examples[items]] = rows[: len(items)]
        vectors[:, self._shape["item"]] += query
        if not len(history):
            return vectors

        owners = examples[history]
        keys = rows[len(items) :]
        products = query[owners] * keys
        candidates = np.full(len(batch), -1)
        candidates[examples[items]] = items
        same = (candidates[owners] >= 0) & (batch.ids[candidates[owners]] == batch.ids[history])
        keys = keys + same[:, None] * self._dense["attention.mark"]
        pairs = np.concatenate([query[owners], keys, products], 1)
        scores = SHARPNESS * products.sum(1) + same + self._attention(pairs)
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        lengths = np.diff(starts, append=len(owners))
        shares = np.exp(scores - np.maximum.reduceat(scores, starts).repeat(lengths))[:, None]
        interest = np.add.reduceat(keys * shares, starts) / np.add.reduceat(shares, starts)
        vectors[owners[starts], self._shape["history"]] += interest
        return vectors


class Layer:
    """`x @ weight.T + bias`, as `nn.Linear` has them, in float32."""

    def __init__(self, weight: Array, bias: Array | None = None) -> None:
        self._weight = np.array(weight.T, np.float32, order="C")
        self._bias = np.zeros(len(weight), np.float32)
        self._bias[:] = 0 if bias is None else bias

    def __call__(self, x: Array) -> Array:
        if x.shape[1] != len(self._weight):
            raise ValueError(f"a layer of {len(self._weight)} inputs was given {x.shape[1]}")
        return product(x, self._weight, self._bias, threads=1)


class _ReluLayers:
    """The layers that a state dict has under `name`, if any, with ReLU between them."""

    def __init__(self, dense: Mapping[str, Array], name: str) -> None:
        weights = _numbered(dense, name + ".layers.{}.weight")
        biases = _numbered(dense, name + ".layers.{}.bias")
        self._layers = [Layer(*pair) for pair in zip(weights, biases, strict=True)]

    def __call__(self, x: Array) -> Array:
        *hidden, last = self._layers
        for layer in hidden:
            x = np.maximum(layer(x), 0)
        outputs = last(x)
        return outputs if outputs.shape[1] > 1 else outputs[:, 0]


def _numbered(dense: Mapping[str, Array], pattern: str) -> list[Array]:
    """The arrays whose names are `pattern` with 0, 1, 2 and so on in it."""
    names = map(pattern.format, itertools.count())
    return [dense[name] for name in itertools.takewhile(dense.__contains__, names)]

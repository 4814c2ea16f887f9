"""Predict with a trained deep model, in NumPy.

This repeats the forward pass of `models`, and tests hold the two together. In return, scoring
starts without the seconds that torch takes to load, and one row costs microseconds.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from manyhot.arrays import Array
from manyhot.checkpoint.part import Part
from manyhot.data.batch import Batch
from manyhot.data.kernels.examples import sum_into_bags
from manyhot.kernels.cpu.fun_hash import fun_hash
from manyhot.table.cpu.table import Table

# The checkpoint's group for the table of each layer.
TABLE_GROUPS = {"wide": "table", "embeddings": "embeddings", "items": "items"}
# Under hashed weights, this gives the same ID another key in every field.
FIELD_SALT = 0x1E3779B97F4A7C15
# Embeddings are small, so their plain dot products would leave attention nearly even.
SHARPNESS = 6.0
_NUMBERS_AT_ONCE = 1 << 18


class Rows(Protocol):
    """A table, as far as scoring goes. The first columns of `rows` are the weights."""

    @property
    def rows(self) -> Array: ...

    def find(self, fields: Array, ids: Array) -> Array: ...


class DeepScorer:
    """It changes nothing, so threads may share it. `tables` go by the names of their groups."""

    def __init__(
        self, state: Mapping[str, Any], dense: Mapping[str, Array], tables: Mapping[str, Rows]
    ) -> None:
        self._kind, self._shape = state["model"], state["learner"]["shape"]
        self._fields, self._dim = self._shape["fields"], self._shape["dim"]
        self._scale, self._offset = float(dense["scale"]), float(dense["offset"])
        names = dense.keys() - {"scale", "offset"}
        self._dense = {name: np.asarray(dense[name], np.float32) for name in names}
        self._tables = tables
        self._head, self._attention = self._layers("head"), self._layers("attention.score")

    @staticmethod
    def of(state: Mapping[str, Any], parts: Callable[[str], Iterable[Part]]) -> "DeepScorer":
        """From a checkpoint's state, and the parts of each of its groups."""
        (dense,) = parts("dense")
        learner, tables = state["learner"], {}
        for group, size in learner["tables"].items():
            tables[group] = Table({"weight": 1 if group == "table" else learner["shape"]["dim"]})
            tables[group].reserve(size)
            for part in parts(group):
                if "weight" in part:
                    tables[group].restore(part)
        return DeepScorer(state, dense, tables)

    def logits(self, batch: Batch) -> Array:
        """For squared loss, the predicted values."""
        step = max(_NUMBERS_AT_ONCE // (self._fields * self._dim), 1)
        if len(batch) > step:
            starts = range(0, len(batch), step)
            return np.concatenate([self.logits(batch.slice(at, at + step)) for at in starts])
        raw = self._bags("wide", 1, batch, batch.values).sum((1, 2)) + self._dense["bias"]
        if self._kind == "din":
            vectors = self._attended(batch)
        else:
            vectors = self._bags("embeddings", self._dim, batch, batch.values)
        first = x = vectors.reshape(len(batch), self._fields * self._dim)
        if self._kind == "dcn":
            for depth in itertools.count():
                if (down := self._dense.get(f"crosses.{depth}.down.weight")) is None:
                    break
                up, bias = (self._dense[f"crosses.{depth}.up.{end}"] for end in ("weight", "bias"))
                x = x + first * (x @ down.T @ up.T + bias)
        else:
            whole, own = np.einsum("bfd->bd", vectors), np.einsum("bfd,bfd->bf", vectors, vectors)
            pairs = np.einsum("bd,bd->b", whole, whole) - own @ self._dense["apart"]
            raw += pairs * (2 / max(self._fields, 2))
        if self._head:
            raw += _perceptron(self._head, x)
        logits: Array = raw.astype(np.float64) * self._scale + self._offset
        return logits

    def _attended(self, batch: Batch) -> Array:
        examples = batch.examples
        history = np.flatnonzero(batch.fields == self._shape["history"])
        items = np.flatnonzero(batch.fields == self._shape["item"])
        items = items[np.diff(examples[items], prepend=-1) > 0]
        shared = np.concatenate([items, history])
        values = batch.values.copy()
        values[shared] = 0
        vectors = self._bags("embeddings", self._dim, batch, values)

        fields = np.zeros(len(shared), np.int32)
        rows, known = self._vectors("items", self._dim, fields, batch.ids[shared])
        rows *= known[:, None]
        query = np.zeros((len(batch), self._dim), np.float32)
        query[examples[items]], keys = rows[: len(items)], rows[len(items) :]
        vectors[:, self._shape["item"]] += query
        if len(history):
            owners = examples[history]
            products = query[owners] * keys
            candidates = np.full(len(batch), -1)
            candidates[examples[items]] = items
            same = (candidates[owners] >= 0) & (batch.ids[candidates[owners]] == batch.ids[history])
            keys = keys + same[:, None] * self._dense["attention.mark"]
            pairs = np.concatenate([query[owners], keys, products], 1)
            scores = SHARPNESS * products.sum(1) + same + _perceptron(self._attention, pairs)
            starts = np.flatnonzero(np.diff(owners, prepend=-1))
            lengths = np.diff(starts, append=len(owners))
            shares = np.exp(scores - np.maximum.reduceat(scores, starts).repeat(lengths))[:, None]
            interest = np.add.reduceat(keys * shares, starts) / np.add.reduceat(shares, starts)
            vectors[owners[starts], self._shape["history"]] += interest
        return vectors

    def _bags(self, layer: str, width: int, batch: Batch, values: Array) -> Array:
        vectors, known = self._vectors(layer, width, batch.fields, batch.ids)
        bags = np.zeros((len(batch), self._fields, width), np.float32)
        sum_into_bags(batch.offsets, batch.fields, values * known, vectors, bags)
        return bags

    def _vectors(self, layer: str, width: int, fields: Array, ids: Array) -> tuple[Array, Array]:
        """A vector for each ID, and whether it is the ID's own or a filler."""
        vectors = np.zeros((len(ids), width), np.float32)
        if (table := self._tables.get(TABLE_GROUPS[layer])) is None:
            weights = self._dense["wide.weight" if layer == "wide" else "embeddings.weight"]
            keys, ones = ids + fields.astype(np.int64) * FIELD_SALT, np.ones(len(ids), np.float32)
            entries = ones, keys, np.arange(len(ids) + 1)
            fun_hash(*entries, weights, np.ones(1, np.float32), 0, width, vectors, threads=1)
            return vectors, ones
        rows = table.find(fields, ids)
        if len(table.rows):
            vectors[:] = table.rows.take(rows, 0, mode="clip")[:, :width]
        return vectors, rows >= 0

    def _layers(self, name: str) -> list[tuple[Array, Array]]:
        prefixes = (f"{name}.layers.{depth}." for depth in itertools.count())
        present = itertools.takewhile(lambda prefix: prefix + "bias" in self._dense, prefixes)
        return [(self._dense[x + "weight"].T.copy(), self._dense[x + "bias"]) for x in present]


def _perceptron(layers: list[tuple[Array, Array]], x: Array) -> Array:
    for weight, bias in layers[:-1]:
        x = np.maximum(x @ weight + bias, 0)
    out: Array = (x @ layers[-1][0] + layers[-1][1])[:, 0]
    return out

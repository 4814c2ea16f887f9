"""FM, DeepFM, DCN-v2 and DIN. Each is a wide linear part plus a network over embeddings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from manyhot.models.deep import scorer
from manyhot.models.deep.layers import (
    Attention,
    CrossLayer,
    HashedBag,
    HashedRows,
    Perceptron,
)
from manyhot.nn import DynamicEmbedding, DynamicEmbeddingBag
from manyhot.ragged import Ragged
from manyhot.table.entry import CountFilterEntry, Entry


class WideAndDeep(nn.Module):
    """A weight and an embedding for each ID. Subclasses say how the embeddings `interact`.

    Args:
        fields: how many columns of IDs there are.
        dim: the width of an embedding.
        outputs: the logits for each row. They share the embeddings.
        entry: when an ID earns its rows. By default it gets a weight at once, and an embedding
            at its second occurrence, since one for an ID seen once only memorises that label.
        max_rows: the most IDs that each table keeps.
        hashed_weights: use no tables, but FunHash layers with this many weights in all.
        init_std: the deviation of a new embedding's numbers.
        salts: under hashed weights, the number by which each field is hashed. By default, its own.
    """

    def __init__(
        self,
        fields: int,
        dim: int = 8,
        *,
        outputs: int = 1,
        entry: Entry | str | None = None,
        max_rows: int | None = None,
        hashed_weights: int | None = None,
        init_std: float = 0.01,
        salts: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.fields, self.dim = fields, dim
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.wide: nn.Module
        self.embeddings: nn.Module
        if hashed_weights is None:
            shape: dict[str, Any] = {"fields": fields, "max_rows": max_rows}
            self.wide = DynamicEmbeddingBag(outputs, entry=entry, init_std=0, **shape)
            entry = entry or CountFilterEntry(2)
            self.embeddings = DynamicEmbeddingBag(dim, entry=entry, init_std=init_std, **shape)
        else:
            self.wide = HashedBag(outputs, hashed_weights // 2, 0, salts)
            self.embeddings = HashedBag(dim, hashed_weights - hashed_weights // 2, init_std, salts)

    def forward(self, ids: Tensor | Ragged, values: Tensor | None = None) -> Tensor:
        """A logit for each row of `ids`: a tensor or a Ragged of shape `(batch, fields)`.

        `values` has a factor for each ID. Several outputs are the last axis of the result.
        """
        if isinstance(ids, Tensor):
            ids = Ragged(ids.flatten(), torch.arange(ids.numel() + 1, device=ids.device), ids.shape)
            values = None if values is None else values.flatten()
        return self.logits(self.wide(ids, per_sample_weights=values), self.embed(ids, values))

    def logits(self, weights: Tensor, vectors: Tensor) -> Tensor:
        """The outputs, from the weights and the vector of each row and field."""
        return self.bias + weights.sum(1).squeeze(1) + self.interact(vectors)

    def embed(self, ids: Ragged, values: Tensor | None) -> Tensor:
        """One vector for each row and field."""
        vectors: Tensor = self.embeddings(ids, per_sample_weights=values)
        return vectors

    def interact(self, vectors: Tensor) -> Tensor:
        raise NotImplementedError


class FM(WideAndDeep):
    """A factorization machine (Rendle, 2010): the dot product of every pair of fields.

    In the fields named by `mixed`, which hold unrelated features, those meet each other too.

    >>> model = mh.deep.FM(fields=3)
    >>> model(torch.tensor([[7, 2**60, -1], [7, 5, 9]])).shape
    torch.Size([2])
    """

    apart: Tensor
    pair_scale: float | None = None

    def __init__(
        self,
        fields: int,
        dim: int = 8,
        *,
        mixed: Sequence[int] = (),
        pair_scale: float | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(fields, dim, **settings)
        self.pair_scale = pair_scale
        self.register_buffer("apart", torch.ones(fields))
        self.apart[list(mixed)] = 0
        if (outputs := len(self.bias)) > 1:
            # Each output weighs the embeddings' dimensions in its own way.
            self.mixing = nn.Parameter(1 + torch.randn(outputs, dim))

    @staticmethod
    def pairs(vectors: Tensor, apart: Tensor) -> Tensor:
        """For each dimension, twice the sum of the products of all pairs of a row's vectors."""
        return vectors.sum(1).square() - apart @ vectors.square()

    def interact(self, vectors: Tensor) -> Tensor:
        by_dimension = self.pairs(vectors, self.apart)
        pairs = by_dimension @ self.mixing.T if len(self.bias) > 1 else by_dimension.sum(1)
        return pairs * scorer.pair_scale(self.fields, self.pair_scale)


class DeepFM(FM):
    """DeepFM (Guo and others, 2017): an FM, and a perceptron on the same embeddings."""

    def __init__(
        self, fields: int, dim: int = 8, *, hidden: Sequence[int] = (64, 32), **settings: Any
    ) -> None:
        super().__init__(fields, dim, **settings)
        self.head = Perceptron(fields * dim, *hidden, outputs=len(self.bias))

    def interact(self, vectors: Tensor) -> Tensor:
        deep: Tensor = self.head(vectors.flatten(1))
        return deep + super().interact(vectors)


class DCN(WideAndDeep):
    """DCN-v2 (Wang and others, 2021): low-rank cross layers under a perceptron."""

    def __init__(
        self,
        fields: int,
        dim: int = 8,
        *,
        depth: int = 2,
        rank: int = 32,
        hidden: Sequence[int] = (64, 32),
        **settings: Any,
    ) -> None:
        super().__init__(fields, dim, **settings)
        self.crosses = nn.ModuleList(CrossLayer(fields * dim, rank) for _ in range(depth))
        self.head = Perceptron(fields * dim, *hidden, outputs=len(self.bias))

    def interact(self, vectors: Tensor) -> Tensor:
        first = x = vectors.flatten(1)
        for cross in self.crosses:
            x = cross(first, x)
        deep: Tensor = self.head(x)
        return deep


class DIN(DeepFM):
    """A deep interest network (Zhou and others, 2018) under a DeepFM.

    The field `history` is pooled by attention against the first ID of the field `item`. The two
    share the rows of `items`.
    """

    def __init__(
        self, fields: int, dim: int = 8, *, history: int, item: int, **settings: Any
    ) -> None:
        if history == item or not (0 <= history < fields and 0 <= item < fields):
            raise ValueError(f"history and item must be two of the {fields} fields")
        super().__init__(fields, dim, **settings)
        self.history, self.item = history, item
        self.attention = Attention(dim, 2 * dim)
        self.items: nn.Module
        if isinstance(self.embeddings, HashedBag):
            self.items = HashedRows(dim, self.embeddings.num_weights, self.embeddings.init_std)
            self.items.weight = self.embeddings.weight
        else:
            assert isinstance(self.embeddings, DynamicEmbeddingBag)
            table = self.embeddings.table
            self.items = DynamicEmbedding(
                dim,
                entry=table.entry,
                max_rows=table.max_rows,
                init_std=settings.get("init_std", 0.2),
            )

    def embed(self, ids: Ragged, values: Tensor | None) -> Tensor:
        bags, lengths = ids.row_numbers(), ids.lengths()
        in_history = bags % self.fields == self.history
        has_item = lengths[:, self.item] > 0
        items = ids.offsets[self.item : -1 : self.fields][has_item]
        past = _ragged(ids.values[in_history], lengths[:, self.history])
        rows = self.items(torch.cat([ids.values[items], past.values]))
        # `len` would make constants of these sizes, which `torch.export` refuses.
        batch, found = lengths.shape[0], items.shape[0]
        query = rows.new_zeros(batch, self.dim).index_put((has_item,), rows[:found])
        candidates = ids.values.new_zeros(batch).index_put((has_item,), ids.values[items])
        owners = bags[in_history] // self.fields
        same = (has_item[owners] & (candidates[owners] == past.values)).to(rows.dtype)
        interest = self.attention(query, past.with_values(rows[found:]), same)

        rest = ~in_history
        rest[items] = False
        lengths[:, self.history] = 0
        lengths[:, self.item] -= has_item.long()
        others = _ragged(ids.values[rest], lengths)
        vectors = super().embed(others, None if values is None else values[rest])
        places = bags.new_tensor([self.item, self.history])
        return vectors.index_add(1, places, torch.stack([query, interest], 1))


def _ragged(values: Tensor, lengths: Tensor) -> Ragged:
    return Ragged(values, nn.functional.pad(lengths.flatten().cumsum(0), (1, 0)), lengths.shape)

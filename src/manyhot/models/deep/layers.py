"""The parts that the deep models share."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from manyhot.models.deep.scorer import FIELD_SALT, SHARPNESS
from manyhot.nn.fun_hash import FunHashLinear
from manyhot.ops.pooling import pool
from manyhot.ops.softmax import csr_softmax
from manyhot.ragged import Ragged


class HashedBag(FunHashLinear):
    """A summing `DynamicEmbeddingBag` with fields, in a fixed number of weights.

    `salts` has the number by which each field is hashed, if that is not its own.
    """

    salts: Sequence[int] | None = None

    def __init__(
        self, dim: int, num_weights: int, init_std: float, salts: Sequence[int] | None
    ) -> None:
        super().__init__(dim, num_weights, block=dim, bias=False, init_std=init_std)
        self.salts = salts

    def forward(self, input: Ragged, per_sample_weights: Tensor | None = None) -> Tensor:  # type: ignore[override]
        fields = input.row_numbers() % input.shape[1]
        salts = fields if self.salts is None else fields.new_tensor(self.salts)[fields]
        keys = input.with_values(input.values + salts * FIELD_SALT)
        return super().forward(keys, per_sample_weights)


class HashedRows(FunHashLinear):
    """A `DynamicEmbedding` in a fixed number of weights."""

    def __init__(self, dim: int, num_weights: int, init_std: float) -> None:
        super().__init__(dim, num_weights, block=dim, bias=False, init_std=init_std)

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(Ragged(input, torch.arange(len(input) + 1, device=input.device)))


class Perceptron(nn.Module):
    """Layers with ReLU between them, down to `outputs` numbers for each row, or a bare one."""

    def __init__(self, *widths: int, outputs: int = 1) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise([*widths, outputs]))

    def forward(self, x: Tensor) -> Tensor:
        *hidden, last = self.layers
        for layer in hidden:
            x = layer(x).relu()
        out: Tensor = last(x).squeeze(-1)
        return out


class CrossLayer(nn.Module):
    """DCN-v2's low-rank cross: x + first ⊙ (U V x + b)."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, rank, bias=False), nn.Linear(rank, width)

    def forward(self, first: Tensor, x: Tensor) -> Tensor:
        return torch.addcmul(x, first, self.up(self.down(x)))


class Attention(nn.Module):
    """Pool each row's keys by how well they match the row's query.

    A key that is the `same` item as the query is marked, which embeddings alone would take many
    rows for each item to discover.
    """

    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.score = Perceptron(3 * dim, hidden)
        self.mark = nn.Parameter(torch.full((dim,), 0.5))

    def forward(self, query: Tensor, keys: Ragged, same: Tensor) -> Tensor:
        repeated = query.index_select(0, keys.row_numbers())
        products = repeated * keys.values
        marked = torch.addcmul(keys.values, same[:, None], self.mark)
        # The plain terms let attention start before the perceptron has learned anything.
        plain = SHARPNESS * products.sum(1) + same
        scores = plain + self.score(torch.cat([repeated, marked, products], 1))
        return pool(keys.with_values(marked), "sum", weights=csr_softmax(keys.with_values(scores)))

"""The layer around `fun_hash`."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from manyhot.ops.arguments import whole_number
from manyhot.ops.fun_hash import KEY_TYPES, check_entries, check_sizes, hashed_product
from manyhot.ragged import Ragged
from manyhot.ragged.checks import FLOAT_TYPES, check_tensor
from manyhot.ragged.csr import is_torch_csr, split_torch


class FunHashLinear(nn.Module):
    """A linear layer over all 2**64 input features, which share `num_weights` weights by hashing.

    The input is a dense `(..., features)` or CSR tensor, whose column numbers are the keys, or a
    Ragged of keys with optional `values`. Each entry of the matrix mixes `num_hashes` weights by
    the learned `alpha`, and starts with the standard deviation `init_std`.

    >>> layer = FunHashLinear(num_outputs=8, num_weights=1000)
    >>> layer(Ragged.from_lists([[3, 2**62], [], [3]])).shape
    torch.Size([3, 8])
    """

    def __init__(
        self,
        num_outputs: int,
        num_weights: int,
        *,
        num_hashes: int = 1,
        block: int = 1,
        bias: bool = True,
        init_std: float = 0.02,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_weights = whole_number("num_weights", num_weights, 1)
        self.num_hashes = whole_number("num_hashes", num_hashes, 1)
        self.num_outputs, self.block = check_sizes(num_outputs, num_weights, block)
        if not 0 <= init_std < math.inf:
            raise ValueError(f"init_std must be finite and at least 0, not {init_std}")
        self.init_std = init_std

        def parameter(size: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(size, device=device, dtype=dtype))

        self.weight = parameter(num_weights)
        self.alpha = parameter(num_hashes) if num_hashes > 1 else None
        self.bias = parameter(num_outputs) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.init_std)
        if self.alpha is not None:
            nn.init.constant_(self.alpha, self.num_hashes**-0.5)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor | Ragged, values: Tensor | Ragged | None = None) -> Tensor:
        values, keys, offsets, shape = self._entries(input, values)
        if torch.is_autocast_enabled(self.weight.device.type) and values.is_floating_point():
            values = values.to(self.weight.dtype)
        matrix = self.weight, self.alpha, self.num_outputs, 0, self.block
        out = hashed_product(values, keys, offsets, *matrix).reshape(*shape, self.num_outputs)
        return out if self.bias is None else out + self.bias

    def _entries(
        self, input: Any, values: Any
    ) -> tuple[Tensor, Tensor | None, Tensor | None, tuple[int, ...]]:
        """Values, keys and offsets as `hashed_product` takes them, and the shape of the rows."""
        if isinstance(input, Ragged):
            check_tensor("the Ragged's keys", input.values, KEY_TYPES, 1)
            if isinstance(values, Ragged):
                input.check_same_rows(values)
                values = values.values
            elif values is None:
                values = self.weight.new_ones(input.values.shape)
            check_entries(values, input.values)
            return values, input.values, input.offsets, input.shape
        if values is not None:
            raise ValueError("values go with a Ragged of keys; a matrix holds its own")
        if is_torch_csr(input):
            parts = split_torch(input)
            check_entries(parts.values, parts.columns)
            return parts.values, parts.columns, parts.offsets, parts.shape
        check_tensor("input that is neither Ragged nor CSR", input, FLOAT_TYPES)
        if input.dim() == 0:
            raise ValueError("a dense input needs an axis of features")
        *shape, features = input.shape
        return input.reshape(math.prod(shape), features), None, None, tuple(shape)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.block)

    def set_extra_state(self, state: Tensor) -> None:
        """Raise at another block, under which the same weights make another matrix."""
        if int(state) != self.block:
            raise ValueError(f"the weights were trained with block={int(state)}, not {self.block}")

    def extra_repr(self) -> str:
        sizes = f"num_outputs={self.num_outputs}, num_weights={self.num_weights}"
        options = f"num_hashes={self.num_hashes}, block={self.block}, bias={self.bias is not None}"
        return f"{sizes}, {options}"

"""The frozen twins of the layers that have tables, and the copy that puts them in a model."""

import copy
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from manyhot.bags import check_offsets
from manyhot.frozen.lookup import look_up
from manyhot.frozen.table import FrozenTable
from manyhot.nn.collection import EmbeddingCollection
from manyhot.nn.embedding import DynamicEmbedding, DynamicEmbeddingBag, TableLayer
from manyhot.nn.features import Features, Mode, read_features
from manyhot.nn.inputs import bagged_ids, sample_weights, single_ids
from manyhot.nn.parameter import named_tables
from manyhot.nn.table import field_of
from manyhot.ragged import Ragged
from manyhot.ranks import SINGLE_PROCESS
from manyhot.torch_internals import uncompiled

Model = TypeVar("Model", bound=nn.Module)

_STORED_TYPES = (torch.int8, torch.bfloat16, torch.float16, torch.float32)


class FrozenLayer(nn.Module):
    table: FrozenTable
    fields: int | None

    @property
    def embedding_dim(self) -> int:
        return self.table.dim


class FrozenEmbedding(FrozenLayer):
    def forward(self, input: Tensor | Ragged, *, count: bool = True) -> Any:
        rows = look_up(self.table, single_ids(input, self.fields, self.table), None, None)
        return input.with_values(rows) if isinstance(input, Ragged) else rows


class FrozenEmbeddingBag(FrozenLayer):
    mode: str
    include_last_offset: bool

    def forward(
        self,
        input: Tensor | Ragged,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | Ragged | None = None,
        *,
        count: bool = True,
    ) -> Tensor:
        table = self.table
        bagged = bagged_ids(input, offsets, self.fields, self.include_last_offset, table)
        if bagged.offsets is not None and not torch.compiler.is_compiling():
            check_offsets("offsets", bagged.offsets, bagged.ids.shape[0])
        weights = sample_weights(per_sample_weights, input, self.mode)
        return look_up(table, bagged, self.mode, weights)


class FrozenCollection(nn.Module):
    """A frozen `EmbeddingCollection`.

    Each feature has a lookup of its own, since joining would tie their lengths in a graph.
    """

    mode: Mode
    owners: dict[str, str]
    tables: dict[str, FrozenTable]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Tell each table its feature's field, which one of format version 2 did not keep."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for owner in self.owners.values():
            table = self.tables[owner]
            table.fields = table.fields.new_tensor([field_of(owner)])

    def forward(
        self,
        features: Any,
        per_sample_weights: Features | None = None,
        *,
        count: bool = True,
        partial: bool = False,
    ) -> dict[str, Any]:
        given = read_features(features, per_sample_weights, self.tables, self.mode, partial=partial)
        rows: dict[str, Any] = {}
        for name, feature in given.items():
            found = look_up(self.tables[name], feature.bagged, feature.mode, feature.weights)
            rows[name] = feature.arranged(found) if feature.mode is None else found
        return rows


_TWINS: dict[type[nn.Module], type[nn.Module]] = {
    DynamicEmbedding: FrozenEmbedding,
    DynamicEmbeddingBag: FrozenEmbeddingBag,
    EmbeddingCollection: FrozenCollection,
}


def freeze(model: Model, dtype: torch.dtype | None = None) -> Model:
    """A copy of a model for scoring, whose tables are buffers read by plain torch operations.

    It gives what the model gives in `eval()`, and passes `torch.export`, ONNX export and
    `torch.compile(fullgraph=True)`. `dtype` is the type in which rows are kept: bfloat16, float16,
    float32, or int8 with a scale for each row. Results keep their type.

    >>> layer = mh.nn.DynamicEmbedding.from_pretrained(torch.ones(1, 2), [2**60])
    >>> mh.freeze(layer)(torch.tensor([2**60, 5]))
    tensor([[1., 1.],
            [0., 0.]])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be an nn.Module, not {type(model).__name__}")
    if dtype is not None and dtype not in _STORED_TYPES:
        raise TypeError(f"rows are frozen as int8, bfloat16, float16 or float32, not {dtype}")
    source = uncompiled(model)
    for name, table in named_tables(source).items():
        table.check_usable()
        if table.store.ranks is not SINGLE_PROCESS:
            raise RuntimeError(
                f"{name} is sharded; call mh.save, and mh.load into an unsharded model"
            )
    twins = {layer: twin for layer in source.modules() if (twin := _twin_of(layer))}

    # `deepcopy` takes what this holds for the copies of those objects, and so copies no table.
    copies: dict[int, Any] = {}
    with torch.inference_mode(False):
        for layer in twins:
            _freeze_tables(layer, dtype, copies)
        frozen = copy.deepcopy(source, copies)
    # A layer's copy changes its class, so that its hooks and every reference to it stay.
    for layer, twin in twins.items():
        own = copies[id(layer)]
        own.__class__ = twin
        if isinstance(layer, TableLayer):
            del own.weight
            own.table = copies[id(layer.table)]
            own.fields = layer.table.fields
        else:
            del own.widths
            own.rows = nn.ModuleList(dict.fromkeys(own.tables.values()))
    return frozen.eval().requires_grad_(False)  # type: ignore[return-value]


def _twin_of(layer: nn.Module) -> type[nn.Module] | None:
    for kind, twin in _TWINS.items():
        if isinstance(layer, kind):
            if type(layer).forward is not kind.forward:
                raise TypeError(
                    f"{type(layer).__name__} has a forward of its own, which a frozen layer would "
                    f"lose; let it hold a {kind.__name__} instead of being one"
                )
            return twin
    return None


def _freeze_tables(layer: Any, dtype: torch.dtype | None, copies: dict[int, Any]) -> None:
    if isinstance(layer, EmbeddingCollection):
        copies[id(layer.widths)] = None
        for name in dict.fromkeys(layer.owners.values()):
            view = layer.tables[name]
            copies[id(view)] = FrozenTable(view.store, np.array([field_of(name)]), dtype)
    elif id(layer.table) not in copies:
        copies[id(layer.weight)] = None
        copies[id(layer.table)] = FrozenTable(layer.table.store, layer.table.store.fields, dtype)

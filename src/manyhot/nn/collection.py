"""A layer of many named features, with one table and one lookup for each width."""

from collections.abc import Mapping
from typing import Any, cast

from torch import Tensor, nn

from manyhot.bags import check_mode
from manyhot.nn.embedding import TableLayer, storage_folder
from manyhot.nn.features import Features, join_features, read_features
from manyhot.nn.inputs import whole_number
from manyhot.nn.lookup import look_up
from manyhot.nn.store import TableStore
from manyhot.nn.table import EmbeddingTable, field_of
from manyhot.nn.view import TableView
from manyhot.torch_internals import outside_graphs


class FeatureTable(TableView):
    """The rows of one feature: a field of the table that the features of its width share.

    `max_rows`, `nbytes` and `counting` are that whole table's.
    """

    _only: int

    def __init__(self, whole: EmbeddingTable, feature: str) -> None:
        self._whole = whole
        self._only = field_of(feature)

    @property
    def store(self) -> TableStore:  # type: ignore[override]
        return self._whole.store

    def check_usable(self) -> None:
        self._whole.check_usable()

    def _checked(self, field: int) -> int:
        if field != 0:
            raise IndexError(f"field {field} is out of range: a feature has one")
        return self._only


class _FeaturesOfWidth(TableLayer):
    def __init__(self, dim: int, features: tuple[str, ...], settings: Mapping[str, Any]) -> None:
        self._names = features
        super().__init__(dim, fields=len(features), **settings)

    def _features(self) -> tuple[str, ...]:
        return self._names


class EmbeddingCollection(nn.Module):
    """Named features of raw IDs, each pooled to a row.

    It takes the keywords of bags, but for `fields` and `include_last_offset`.

    Args:
        features: each name's width, or the name of another feature whose rows it shares.
        mode: how a bag is pooled, as in `DynamicEmbeddingBag`.

    Attributes:
        tables: the rows of each feature, with the methods of a layer's `table`.

    >>> layer = mh.nn.EmbeddingCollection({"user": 4, "item": 8, "history": "item"}, "mean")
    >>> ids = {"user": torch.tensor([1, 2]), "item": torch.tensor([6, 7])}
    >>> rows = layer(ids | {"history": mh.Ragged.from_lists([[5, 6], []])})
    >>> rows["history"].shape, layer.tables["item"].ids().tolist()
    (torch.Size([2, 8]), [5, 6, 7])
    """

    def __init__(
        self, features: Mapping[str, int | str], mode: str = "sum", **settings: Any
    ) -> None:
        super().__init__()
        check_mode(mode)
        self.mode = mode
        # The feature whose rows each one uses.
        self.owners = _owners_of(features)
        widths = {
            name: whole_number(f"the width of {name!r}", features[name], 1)
            for name in self.owners.values()
        }
        if len(set(map(field_of, widths))) != len(widths):
            raise ValueError("the names of two features have the same hash; rename one")
        settings["storage"] = storage_folder(settings.get("storage"))
        self.widths = nn.ModuleDict()
        views: dict[str, FeatureTable] = {}
        for width in sorted(set(widths.values())):
            names = tuple(name for name in widths if widths[name] == width)
            layer = self.widths[str(width)] = _FeaturesOfWidth(width, names, settings)
            views |= {name: FeatureTable(layer.table, name) for name in names}
        self.tables = {name: views[owner] for name, owner in self.owners.items()}
        # For each width, its features in the order of their fields, and those fields.
        self._lookups: dict[str, dict[str, int]] = {key: {} for key in self.widths}
        for name, owner in sorted(self.owners.items(), key=lambda x: (field_of(x[1]), x[0])):
            self._lookups[str(widths[owner])][name] = field_of(owner)

    @outside_graphs
    def forward(
        self,
        features: Any,
        per_sample_weights: Features | None = None,
        *,
        count: bool = True,
        partial: bool = False,
    ) -> dict[str, Tensor]:
        """A row for each sample of each feature, in the order in which they were declared.

        Args:
            features: a KeyedJaggedTensor, or by name IDs of shape `(batch,)` or `(batch, length)`,
                or a Ragged.
            per_sample_weights: those of any of the features, by name.
            count: whether these are occurrences of the IDs.
            partial: whether features may be left out.
        """
        known = list(self.tables)
        device = self.tables[known[0]].device
        given = read_features(
            features, per_sample_weights, known, self.mode, device, partial=partial
        )
        # All features are joined, which checks their offsets, before any table changes.
        lookups = []
        for key, fields in self._lookups.items():
            if names := [name for name in fields if name in given]:
                numbers = tuple(fields[name] for name in names)
                lookups.append((key, names, join_features([given[x] for x in names], numbers)))
        rows: dict[str, Tensor] = {}
        for key, names, (bagged, factors) in lookups:
            layer = cast(TableLayer, self.widths[key])
            pooled = look_up(
                layer.weight, bagged, self.mode, factors, training=layer.training, count=count
            )
            rows.update(zip(names, pooled.unbind(), strict=True))
        return {name: rows[name] for name in given}

    def extra_repr(self) -> str:
        shown = {name: self.tables[name].dim if x == name else x for name, x in self.owners.items()}
        return f"{shown}, mode={self.mode!r}"


def _owners_of(features: Mapping[str, int | str]) -> dict[str, str]:
    if not isinstance(features, Mapping) or not all(isinstance(name, str) for name in features):
        raise TypeError("features must be a dict from names to widths")
    if not features:
        raise ValueError("a collection needs at least one feature")
    owners = {name: x if isinstance(x, str) else name for name, x in features.items()}
    for name, owner in owners.items():
        if isinstance(features.get(owner, ""), str):
            raise ValueError(
                f"{name!r} shares the rows of {owner!r}, which is no feature with a width"
            )
    return owners

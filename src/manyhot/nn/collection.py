"""A layer of many named features, with one table and one lookup for each width."""

import math
from collections.abc import Container, Mapping
from typing import Any, Self, cast

from torch import Tensor, nn

from manyhot.bags import check_mode
from manyhot.nn.embedding import TableLayer, storage_folder
from manyhot.nn.features import Features, Mode, join_features, mode_of, read_features
from manyhot.nn.lookup import look_up
from manyhot.nn.store import TableStore
from manyhot.nn.table import EmbeddingTable, field_of
from manyhot.nn.view import TableView
from manyhot.ops.arguments import whole_number
from manyhot.torch_internals import outside_graphs


class FeatureTable(TableView):
    """The rows of one feature: a field of the table that the features of its width share.

    `max_rows`, `nbytes` and `counting` are that whole table's.
    """

    _only: int
    _is_frozen = False

    def __init__(self, whole: EmbeddingTable, feature: str) -> None:
        self._whole = whole
        self._only = field_of(feature)

    @property
    def store(self) -> TableStore:  # type: ignore[override]
        return self._whole.store

    @property
    def requires_grad(self) -> bool:
        return not self._is_frozen and not self._is_all_frozen()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """With False, this feature's lookups train, count and admit nothing."""
        if requires_grad and self._is_all_frozen():
            raise ValueError(
                "the whole collection is frozen; call requires_grad_(True) on it, and then "
                "requires_grad_(False) on each feature that is to stay as it is"
            )
        if not requires_grad and self.max_rows is not None:
            raise ValueError(
                "under max_rows, other features would push a frozen one's rows out; give it a "
                "collection of its own, and call requires_grad_(False) on that"
            )
        self._is_frozen = not requires_grad
        return self

    @property
    def lr_scale(self) -> float:
        """The factor on the optimizer's learning rate for this feature's rows."""
        return self._whole.lr_scales.get(self._only, 1.0)

    @lr_scale.setter
    def lr_scale(self, scale: float) -> None:
        if not 0 < scale < math.inf:
            raise ValueError(
                f"lr_scale must be a finite number above 0, not {scale}; "
                "to freeze a feature, call requires_grad_(False)"
            )
        self._whole.lr_scales[self._only] = float(scale)
        if scale == 1:
            del self._whole.lr_scales[self._only]

    def check_usable(self) -> None:
        self._whole.check_usable()

    def _checked(self, field: int) -> int:
        if field != 0:
            raise IndexError(f"field {field} is out of range: a feature has one")
        return self._only

    def _is_all_frozen(self) -> bool:
        parameter = self._whole.parameter()
        return parameter is not None and not parameter.requires_grad


class _FeaturesOfWidth(TableLayer):
    def __init__(self, dim: int, features: tuple[str, ...], settings: Mapping[str, Any]) -> None:
        self._names = features
        super().__init__(dim, fields=len(features), **settings)

    def _features(self) -> tuple[str, ...]:
        return self._names


class EmbeddingCollection(nn.Module):
    """Named features of raw IDs, each pooled to a row or left as a sequence of rows.

    It takes the keywords of bags, but for `fields` and `include_last_offset`.

    Args:
        features: each name's width, or the name of another feature whose rows it shares.
        mode: how a bag is pooled, as in `DynamicEmbeddingBag`, or None for a row for each ID.
            A dict has the modes of some features, and the others are summed.

    Attributes:
        tables: the rows of each feature, with the methods of a layer's `table`.

    >>> layer = mh.nn.EmbeddingCollection({"user": 4, "item": 8, "history": "item"}, "mean")
    >>> ids = {"user": torch.tensor([1, 2]), "item": torch.tensor([6, 7])}
    >>> rows = layer(ids | {"history": mh.Ragged.from_lists([[5, 6], []])})
    >>> rows["history"].shape, layer.tables["item"].ids().tolist()
    (torch.Size([2, 8]), [5, 6, 7])
    """

    def __init__(
        self, features: Mapping[str, int | str], mode: Mode = "sum", **settings: Any
    ) -> None:
        super().__init__()
        # The feature whose rows each one uses.
        self.owners = _owners_of(features)
        self.mode = _checked_mode(mode, self.owners)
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
    ) -> dict[str, Any]:
        """A row for each sample of each feature, in the order in which they were declared.

        An unpooled feature has a row for each ID: a tensor with one more axis, or a Ragged.

        Args:
            features: a KeyedJaggedTensor, or by name IDs of shape `(batch,)` or `(batch, length)`,
                or a Ragged.
            per_sample_weights: those of any of the features, by name.
            count: whether these are occurrences of the IDs.
            partial: whether features may be left out.
        """
        given = read_features(features, per_sample_weights, self.tables, self.mode, partial=partial)
        # All features are joined, which checks their offsets, before any table changes.
        lookups = []
        for (key, mode, frozen), fields in self._grouped(given).items():
            joined = join_features([given[name] for name in fields], tuple(fields.values()))
            lookups.append((cast(TableLayer, self.widths[key]), mode, frozen, fields, joined))
        rows: dict[str, Any] = {}
        for layer, mode, frozen, names, (bagged, factors) in lookups:
            found = look_up(
                layer.weight,
                bagged,
                mode,
                factors,
                training=layer.training,
                count=count,
                frozen=frozen,
            )
            if mode is None:
                sizes = [len(given[name].bagged.ids) for name in names]
                for name, piece in zip(names, _split(found, sizes), strict=True):
                    rows[name] = given[name].arranged(piece)
            else:
                rows.update(zip(names, found.unbind(), strict=True))
        return {name: rows[name] for name in given}

    def _grouped(self, names: Container[str]) -> dict[tuple[str, str | None, bool], dict[str, int]]:
        """The features and fields of each lookup, by width, mode and whether it is frozen."""
        groups: dict[tuple[str, str | None, bool], dict[str, int]] = {}
        for key, fields in self._lookups.items():
            for name, field in fields.items():
                if name in names:
                    kind = key, mode_of(self.mode, name), self.tables[name]._is_frozen
                    groups.setdefault(kind, {})[name] = field
        return groups

    def extra_repr(self) -> str:
        shown = {name: self.tables[name].dim if x == name else x for name, x in self.owners.items()}
        return f"{shown}, mode={self.mode!r}"


def _split(rows: Tensor, sizes: list[int]) -> list[Tensor]:
    """The rows in pieces. A single piece is no view, which spares backward a copy."""
    return [rows] if len(sizes) == 1 else list(rows.split_with_sizes(sizes))


def _checked_mode(mode: Mode, features: Mapping[str, str]) -> Mode:
    if isinstance(mode, Mapping):
        mode = dict(mode)
        if unknown := [name for name in mode if name not in features]:
            raise ValueError(f"mode names {unknown}, but the features are {list(features)}")
    for own in mode.values() if isinstance(mode, dict) else [mode]:
        if own is not None:
            check_mode(own)
    return mode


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

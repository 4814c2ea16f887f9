"""Give what a checkpoint holds the names that it has in the model."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from manyhot.nn.table import EmbeddingTable
from manyhot.saving.matching import collection_of
from manyhot.torch_internals import WRAPPER_NAMES


class Renaming:
    """The caller's `rename`, from the start of a saved name to a new start, and then wrappers.

    DDP, `torch.compile` and their like put a part into each name. Whatever the model lacks under
    its saved name, it may have with other such parts.
    """

    def __init__(self, rename: Mapping[str, str] | None) -> None:
        self._rename = dict(rename or {})
        self._used: set[str] = set()

    def fitted(self, saved: Iterable[str], present: Collection[str]) -> dict[str, str]:
        """The model's name for each of the saved ones."""
        moved = {name: self._moved(name) for name in saved}
        taken = set(moved.values())
        free = [name for name in present if name not in taken]
        claims = Counter(map(_bare, free))
        by_bare_name = {_bare(name): name for name in free if claims[_bare(name)] == 1}
        names = {
            old: new if new in present else by_bare_name.get(_bare(new), new)
            for old, new in moved.items()
        }
        for name, times in Counter(names.values()).items():
            if times > 1:
                raise ValueError(f"{times} of its names would become {name}")
        return names

    def entries(self, saved: Mapping[str, Any], present: Collection[str]) -> dict[str, Any]:
        return {new: saved[old] for old, new in self.fitted(saved, present).items()}

    def modules(self, saved: Mapping[str, Any], present: Iterable[str]) -> dict[str, Any]:
        """As `entries`, for the names of modules, among which are the wrappers' own."""
        by_bare_name = {_bare(self._moved(name)): x for name, x in saved.items()}
        found = {name: by_bare_name.get(_bare(name)) for name in present}
        return {name: x for name, x in found.items() if x is not None}

    def tables(
        self, saved: Mapping[str, Any], present: Mapping[str, EmbeddingTable]
    ) -> dict[str, Any]:
        """As `entries`. Each table also gets its `saved_name` and its `saved_features`."""
        tables = {}
        for old, new in self.fitted(saved, present).items():
            table = saved[old]
            features = table.get("features", [])
            start = f"{collection_of(old, table['dim'])}tables."
            entries = self.fitted([start + feature for feature in features], ())
            new_features = [_feature_in(self._moved(start), entry) for entry in entries.values()]
            tables[new] = table | {
                "features": new_features,
                "saved_name": old,
                "saved_features": features,
            }
        return tables

    def check_all_used(self) -> None:
        if unused := sorted(self._rename.keys() - self._used):
            raise ValueError(f"none of its names starts with {unused[0]!r}, which is in rename")

    def _moved(self, name: str) -> str:
        for old in sorted(self._rename, key=len, reverse=True):
            rest = _after(old, name)
            if rest is None:
                rest = _after(old, _bare(name))
            if rest is not None:
                self._used.add(old)
                return ".".join(filter(None, [self._rename[old].removesuffix("."), rest]))
        return name


def _after(start: str, name: str) -> str | None:
    """The rest of a name with this start, in whole parts, so that `item` is none of `item_tags`."""
    start = start.removesuffix(".")
    if not start or name == start or name.startswith(f"{start}."):
        return name[len(start) :].removeprefix(".")
    return None


def _feature_in(start: str, entry: str) -> str:
    feature = _after(start, entry) or _after(_bare(start), entry)
    if feature is None:
        raise ValueError(f"a feature cannot be renamed out of its collection, to {entry}")
    return feature


def _bare(name: str) -> str:
    return ".".join(part for part in name.split(".") if part and part not in WRAPPER_NAMES)

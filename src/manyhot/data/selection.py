"""Match the column names that a user or a model asks for to a file's header."""

import copy
import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from manyhot.data.cells import excerpt
from manyhot.data.features.rules import ALL_RULES, Rule, shared_rules
from manyhot.data.kernels.characters import PLAIN_PUNCTUATION
from manyhot.errors import InputError
from manyhot.options import as_names

MAX_COLUMNS = 100_000
# A DataFrame's index is saved under these names. It numbers the rows and predicts nothing.
_UNNAMED = re.compile(r"|Unnamed: \d+|__index_level_\d+__")


@dataclass(frozen=True)
class Layout:
    """The first file of a model's training. Files that do not name their columns follow it.

    Attributes:
        separator: that of delimited text. It is the first to be tried on later files.
        decimal: the decimal mark, if the user has named it.
        optional: the keys that some of its JSON lines lack, and so may any later row.
    """

    format: str
    names: tuple[str, ...]
    header: bool = True
    separator: str | None = None
    decimal: str | None = None
    optional: tuple[str, ...] = ()

    def needed(self, names: Sequence[str], keys: Sequence[str]) -> Sequence[str]:
        """The names, without the optional ones that are none of a row's keys."""
        if not self.optional:
            return names
        lacking = {*map(folded, self.optional)} - {*map(folded, keys)}
        return [name for name in names if folded(name) not in lacking]


class Selection:
    """The columns to read from every file.

    Without a `layout`, the first header adds all its other columns, except those in `ignored`.
    `names` is then in the order of that header, so the order of options never changes a model.
    Where rows are `labelled`, one of nothing but separators is no row. Otherwise it is.

    Attributes:
        offset: the model's, which is read only if it is among the `names`.
        chosen: the only columns that the first header may add, if there are any.
        constants: the wanted columns that the latest file has from its folders, with their text.
        latest_header: the columns of the latest file.
        whole: structs that are read as one column, as those in `names` and `ignored` are.
        rules: the reading rules that hold for a whole file.
    """

    def __init__(
        self,
        labels: Sequence[str] | str | None,
        weight: str | None,
        others: Sequence[str] = (),
        *,
        trials: str | None = None,
        labelled: bool = True,
        ignored: Sequence[str] = (),
        layout: Layout | None = None,
    ) -> None:
        self.labels = as_names(labels)
        self.weight = weight
        self.trials = trials
        self.labelled = labelled
        self.names = list(dict.fromkeys([*(self.targets if labelled else ()), *others]))
        self.ignored = list(ignored)
        self.layout = layout
        self.offset: str | None = None
        self.chosen: Sequence[str] = ()
        self.latest_header: tuple[str, ...] = ()
        self.whole: Sequence[str] = ()
        self.rules = ALL_RULES
        self._rules_by_name: Mapping[str, Rule] = {}
        self.constants: Mapping[str, str] = {}
        self._folder_columns: Mapping[str, str] = {}
        self._offered: Sequence[str] = ()
        self.unread: dict[str, None] = {}

    @property
    def targets(self) -> list[str]:
        """The columns that only labelled rows need."""
        return [*self.labels, *as_names(self.weight), *as_names(self.trials)]

    def enter_folders(self, columns: Mapping[str, str], offered: Sequence[str]) -> None:
        """Name the columns that the next file has from its folders, unless it has them itself."""
        self._folder_columns, self._offered = columns, offered

    def is_in_folders(self, name: str) -> bool:
        return folded(name) in map(folded, self._folder_columns)

    def narrowed(self, names: Sequence[str]) -> "Selection":
        """Some of its columns, from the same rows. It must have met a header."""
        other = copy.copy(self)
        other.names = list(names)
        other.unread = {}
        return other

    def is_whole(self, name: str) -> bool:
        known = self.layout.names if self.layout else ()
        return folded(name) in map(folded, [*self.names, *self.ignored, *self.whole, *known])

    def follow_rules(self, by_name: Mapping[str, Rule]) -> None:
        """Name the columns that follow only some of the reading rules."""
        self._rules_by_name = {folded(name): rules for name, rules in by_name.items()}
        self.rules = shared_rules(by_name.values())

    def rules_of(self, name: str) -> Rule:
        return self._rules_by_name.get(folded(name), ALL_RULES)

    def keys_below(self, name: str) -> list[str]:
        """The fields that are wanted of a struct: `age` of `user`, for the column `user.age`."""
        return [own[len(name) + 1 :] for own in self.names if own.startswith(f"{name}.")]

    def assume(self, label: str, weight: str | None = None) -> None:
        """Take a format's own label and weight, where the user named none."""
        self.labels = self.labels or [label]
        self.weight = self.weight or weight
        self.names = list(dict.fromkeys([*self.targets, *self.names]))

    def matches(self, header: Sequence[str]) -> int:
        return len({*map(folded, self.names)} & {*map(folded, header)})

    def locate(
        self, found: Layout, source: str, not_features: Collection[str] = ()
    ) -> dict[str, int]:
        """The places of the columns to read. Those that the folders give go to `constants`."""
        if (width := len(found.names)) > MAX_COLUMNS:
            raise InputError(f"{source} has {width:,} columns; the limit is {MAX_COLUMNS:,}")
        if not self.labels:
            raise InputError("name the column to predict with --label")
        own = [name.strip() for name in found.names]
        self.latest_header = tuple(own)
        known = {*map(folded, own)} if self._folder_columns else set()
        header = own + [name for name in self._folder_columns if folded(name) not in known]
        shown = [(at, x) for at, x in enumerate(header) if at < width or x in self._offered]
        places = find_columns(self.names, header, source)
        if self.layout is None:
            self.layout = replace(found, names=tuple(own))
            taken = {*places.values(), *find_columns(self.ignored, header, source).values()}
            others = [name for place, name in shown if place not in taken]
            others = [n for n in others if n not in not_features and not is_unnamed(n)]
            if self.chosen:
                chosen = find_columns(self.chosen, header, source).values()
                others = [header[place] for place in chosen if place not in taken]
            places |= find_columns(others, header, source)
            self.names = sorted(places, key=places.__getitem__)
        read = set(places.values())
        self.unread |= {name: None for place, name in shown if place not in read}
        outside = {name: header[place] for name, place in places.items() if place >= width}
        self.constants = {name: self._folder_columns[key] for name, key in outside.items()}
        # A reader needs some column to count its rows by.
        return {name: at for name, at in places.items() if at < width} or {own[0]: 0}

    def names_by_position(self, width: int, source: str) -> tuple[str, ...]:
        """For a file with no header. It may lack the label and the weight."""
        if self.layout is None:
            return tuple(str(place + 1) for place in range(width))
        for absent in ([], self.labels, self.targets):
            lacking = {*map(folded, absent)}
            names = tuple(name for name in self.layout.names if folded(name) not in lacking)
            if len(names) == width:
                return names
        raise InputError(
            f"{source} has {width} columns and no header, but the model was trained on "
            f"{len(self.layout.names)}; only the label and the weight may be left out"
        )


def find_columns(names: Sequence[str], header: Sequence[str], source: str) -> dict[str, int]:
    """An exact match wins over one in another letter case."""
    alike = defaultdict(list)
    for place, name in enumerate(header):
        alike[folded(name)].append(place)
    places = {}
    for name in names:
        found = alike.get(folded(name), [])
        found = [place for place in found if header[place] == name] or found
        if len(found) > 1:
            raise InputError(
                f"{source} has {len(found)} columns named {excerpt(name)}; rename them"
            )
        if not found:
            raise InputError(f"{source} has no column {excerpt(name)}; {_hint(name, header)}")
        places[name] = found[0]
    return places


def is_unnamed(name: str) -> bool:
    return _UNNAMED.fullmatch(name) is not None


def folded(name: str) -> str:
    """The form in which the names of columns are compared."""
    if name.isascii():
        return name.strip().lower()
    return unicodedata.normalize("NFKC", name).translate(PLAIN_PUNCTUATION).strip().casefold()


def _hint(name: str, header: Sequence[str]) -> str:
    spelled = {folded(other): other for other in header}
    if nearest := difflib.get_close_matches(folded(name), spelled, 1):
        return f"did you mean {excerpt(spelled[nearest[0]])}?"
    return f"it has {excerpt(', '.join(header))}"

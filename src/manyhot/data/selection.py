"""Match the column names that a user or a model asks for to a file's header."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from manyhot.data.cells import excerpt
from manyhot.errors import InputError

MAX_COLUMNS = 100_000
# A DataFrame's index is saved under these names. It numbers the rows and predicts nothing.
_UNNAMED = re.compile(r"|Unnamed: \d+|__index_level_\d+__")


class Selection:
    """The columns to read from every file.

    With `extend`, the first header adds all its other columns, except those in `ignored`.
    `names` is in the order of that header, so the order of options never changes a model.
    """

    def __init__(
        self, names: Sequence[str], *, ignored: Sequence[str] = (), extend: bool = False
    ) -> None:
        self.names = list(dict.fromkeys(names))
        self.ignored = list(ignored)
        self.unread: dict[str, None] = {}
        self._extend = extend

    def matches(self, header: Sequence[str]) -> int:
        return len({*map(folded, self.names)} & {*map(folded, header)})

    def locate(self, header: Sequence[str], source: str) -> dict[str, int]:
        if len(header) > MAX_COLUMNS:
            raise InputError(f"{source} has {len(header):,} columns; the limit is {MAX_COLUMNS:,}")
        header = [name.strip() for name in header]
        places = find_columns(self.names, header, source)
        if self._extend:
            self._extend = False
            taken = {*places.values(), *find_columns(self.ignored, header, source).values()}
            others = [name for place, name in enumerate(header) if place not in taken]
            others = [name for name in others if not _UNNAMED.fullmatch(name)]
            places |= find_columns(others, header, source)
            self.names = sorted(places, key=places.__getitem__)
        read = set(places.values())
        self.unread |= {name: None for place, name in enumerate(header) if place not in read}
        return places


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


def folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def _hint(name: str, header: Sequence[str]) -> str:
    spelled = {folded(other): other for other in header}
    if nearest := difflib.get_close_matches(folded(name), spelled, 1):
        return f"did you mean {excerpt(spelled[nearest[0]])}?"
    return f"its header has {excerpt(', '.join(header))}"

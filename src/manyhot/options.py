"""How an option is declared: once, as a field of a dataclass.

The command derives its flags from these fields, and the estimators inherit them as keywords.
Nothing heavy is imported here or where options are declared, so that `--help` is quick.
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from manyhot.errors import InputError

# Users' own text stands in quotes, and is passed over.
_QUOTED_OR_FLAG = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*")|(--[a-z][a-z0-9-]*)( [\w.]+)?""")


@dataclass(frozen=True)
class Option:
    """What there is to say of an option besides its name, type and default.

    Attributes:
        flag: the command's spelling, where that is not the field's name with dashes.
        shown_default: what help says that a default of None comes to.
        choices: the values that it takes, or the special ones if `takes_others`.
        least: the lowest value that it takes.
        parse: makes the field's value from the words of a flag that may be repeated.
    """

    help: str
    metavar: str | None = None
    panel: str | None = None
    flag: str | None = None
    shown_default: str | None = None
    choices: Collection[str] = ()
    takes_others: bool = False
    least: float | None = None
    parse: Callable[[list[str]], Any] | None = None


def option(help: str, metavar: str | None = None, *, default: Any = None, **more: Any) -> Any:
    """A dataclass field that is an option. The keywords are those of `Option`."""
    return field(default=default, metadata={"option": Option(help, metavar, **more)})


def declared_options(holder: Any) -> Iterator[tuple[str, str, Option]]:
    """The name, the flag and the declaration of each option of a dataclass."""
    for declared in fields(holder):
        spec = declared.metadata["option"]
        yield declared.name, spec.flag or flag_of(declared.name), spec


def as_names(given: Sequence[str] | str | None) -> list[str]:
    """The values of an option that may be left out, given once, or repeated."""
    return [given] if isinstance(given, str) else list(given or ())


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_ranges(holder: Any) -> None:
    """Hold each option that was given to its `choices` and its `least`."""
    for name, flag, spec in declared_options(holder):
        value = getattr(holder, name)
        if value is None:
            continue
        if spec.choices and not spec.takes_others and value not in spec.choices:
            raise InputError(f"{flag} must be one of {', '.join(spec.choices)}, not {value!r}")
        if spec.least is not None and not value >= spec.least:
            raise InputError(f"{flag} must be at least {spec.least}, not {value}")


def in_keywords(message: str, holder: Any) -> str:
    """A message that names flags, respelled for a caller who passed the options as keywords."""
    by_flag = {flag: (name, spec) for name, flag, spec in declared_options(holder)}

    def respelled(found: re.Match[str]) -> str:
        flag = found[1] or ""
        next_word = found[2] or ""
        if (negated := flag.replace("--no-", "--")) != flag and negated in by_flag:
            return f"{by_flag[negated][0]}=False{next_word}"
        if flag not in by_flag:
            return found[0]
        name, spec = by_flag[flag]
        if next_word.strip() in spec.choices:
            return f"{name}={next_word.strip()!r}"
        return name + next_word

    return _QUOTED_OR_FLAG.sub(respelled, message)

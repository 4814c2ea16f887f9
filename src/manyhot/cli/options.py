"""The arguments that several commands share, and flags derived from declared options."""

import functools
import inspect
import typing
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from manyhot.options import Option, declared_options

Files = Annotated[
    list[str],
    typer.Argument(
        metavar="FILE...", help="Logs or folders of them, by path or by URL; - is standard input."
    ),
]
Model = Annotated[Path, typer.Argument(metavar="DIR", help="A folder written by manyhot train.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]

_PLAIN_TYPES = (bool, int, float, Path, str)


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each field of its parameters that are dataclasses of options."""
    parameters = inspect.signature(command).parameters
    holders = {name: p.annotation for name, p in parameters.items() if is_dataclass(p.annotation)}

    @functools.wraps(command)
    def gather_and_run(**arguments: Any) -> None:
        gathered = {name: _gather(holder, arguments) for name, holder in holders.items()}
        command(**arguments, **gathered)

    flat: list[inspect.Parameter] = []
    for name, parameter in parameters.items():
        flat += _flags_of(holders[name]) if name in holders else [parameter]
    flat = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in flat]
    gather_and_run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    gather_and_run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return gather_and_run


def _gather(holder: Any, arguments: dict[str, Any]) -> Any:
    """Take the holder's options out of `arguments`."""
    given = {}
    for name, _, spec in declared_options(holder):
        if (value := arguments.pop(name)) is not None:
            given[name] = spec.parse(value) if spec.parse else value
    return holder(**given)


def _flags_of(holder: Any) -> list[inspect.Parameter]:
    declared = {field.name: field for field in fields(holder)}
    flags = []
    for name, flag, spec in declared_options(holder):
        default = None if spec.parse else declared[name].default
        kind = _flag_type(declared[name].type, spec)
        if kind is bool and default is not False:
            flag = f"{flag}/--no-{flag[2:]}"
        described = typer.Option(
            flag,
            metavar=spec.metavar,
            help=spec.help,
            show_default=spec.shown_default or True,
            rich_help_panel=spec.panel,
        )
        annotation: Any = Annotated[kind | None, described]
        keyword = inspect.Parameter.KEYWORD_ONLY
        flags.append(inspect.Parameter(name, keyword, default=default, annotation=annotation))
    return flags


def _flag_type(annotation: Any, spec: Option) -> Any:
    """A keyword may take several types, of which a command line can spell one."""
    if spec.parse:
        return list[str]
    accepted = typing.get_args(annotation) or [annotation]
    return next(kind for kind in _PLAIN_TYPES if kind in accepted)

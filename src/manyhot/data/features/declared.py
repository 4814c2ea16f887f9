"""Match what a user says of the columns to a log's, or to a trained model's."""

from collections.abc import Sequence

from manyhot.data.features.labels import same_class
from manyhot.data.features.schema import Column, Schema
from manyhot.data.options import ColumnOptions
from manyhot.data.selection import find_columns, folded
from manyhot.errors import InputError


def declared_columns(
    options: ColumnOptions, names: Sequence[str], source: str
) -> dict[str, Column]:
    """The columns whose role was given, by their spelling among the features `names`."""
    columns = [
        Column(_spelled(name, options, names, source), role)
        for name, role in (options.roles or {}).items()
    ]
    columns += [
        Column(_spelled(name, options, names, source), "multi", separator)
        for name, separator in (options.multi or {}).items()
    ]
    by_name = {column.name: column for column in columns}
    if len(by_name) < len(columns):
        raise InputError("a column can have only one of --role and --multi")
    return by_name


def declared_crosses(
    options: ColumnOptions, names: Sequence[str], source: str
) -> set[tuple[str, ...]]:
    """The crosses that were named, spelled and ordered as the features `names` are."""
    crosses = set()
    for members in options.named_crosses:
        spelled = [_spelled(name, options, names, source) for name in members]
        crosses.add(tuple(sorted(spelled, key=names.index)))
    return crosses


def check_agrees(options: ColumnOptions, schema: Schema, model: str) -> None:
    """A daily job may repeat its options, but a trained model cannot change how it reads."""
    declared = declared_columns(options, schema.names, model).values()
    read_as = {(column.name, column.role, column.separator) for column in schema.columns}
    used = {folded(name) for name in (schema.label, schema.weight or "", *schema.names)}
    positive = schema.classes[1] if schema.classes else None
    agreement = {
        "--label": _same_column(options.label, schema.label),
        "--weight": _same_column(options.weight, schema.weight),
        "--positive": options.positive is None or same_class(options.positive, positive),
        "--ignore": not any(folded(name) in used for name in options.ignored),
        "--role or --multi": all((c.name, c.role, c.separator) in read_as for c in declared),
        "--cross": declared_crosses(options, schema.names, model) <= set(schema.crosses),
    }
    for flag, agrees in agreement.items():
        if not agrees:
            raise InputError(
                f"{flag} differs from how {model} reads its columns; drop it, or train anew"
            )


def _same_column(given: str | None, trained: str | None) -> bool:
    return given is None or folded(given) == folded(trained or "")


def _spelled(name: str, options: ColumnOptions, names: Sequence[str], source: str) -> str:
    if name in (options.label, options.weight, *options.ignored):
        raise InputError(
            f"column {name!r} is the label, the weight or ignored, so it is no feature"
        )
    return names[find_columns([name], names, source)[name]]

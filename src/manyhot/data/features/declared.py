"""Match what a user says of the columns to a log's, or to a trained model's."""

import copy
from collections.abc import Sequence

from manyhot.data.features.classes import meaning_under
from manyhot.data.features.schema import Column, Schema
from manyhot.data.options import ColumnOptions
from manyhot.data.selection import find_columns, folded
from manyhot.errors import InputError

_CURES = {
    "--ignore": "leave it out, or retire the column with --drop",
    "--cross": "leave it out, or start to learn the cross with --add",
}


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


def with_roles_of(names: Sequence[str], options: ColumnOptions) -> ColumnOptions:
    """The options, less what --role and --multi say of other columns."""
    wanted = {*map(folded, names)}
    narrowed = copy.copy(options)
    narrowed.roles = {n: x for n, x in (options.roles or {}).items() if folded(n) in wanted}
    narrowed.multi = {n: x for n, x in (options.multi or {}).items() if folded(n) in wanted}
    return narrowed


def check_agrees(options: ColumnOptions, schema: Schema, model: str) -> None:
    """A daily job may repeat its options, but a trained model cannot change how it reads."""
    retired = {*map(folded, schema.dropped)}
    named = [
        x for x in (*(options.roles or ()), *(options.multi or ())) if folded(x) not in retired
    ]
    declared = declared_columns(with_roles_of(named, options), schema.names, model)
    zones = {column.zone for column in schema.columns if column.holds_times}
    used = {folded(name) for name in (*schema.special_names, *schema.names)}
    labels = [*map(folded, options.labels)]
    agreement = {
        "--label": labels in ([], [*map(folded, schema.labels)]),
        "--weight": _same_column(options.weight, schema.weight),
        "--trials": _same_column(options.trials, schema.trials),
        "--offset": _same_column(options.offset, schema.offset),
        "--positive": _same_positives(options.positives, schema),
        "--ignore": not any(folded(name) in used for name in options.ignored),
        "--role or --multi": all(_reads_as(x, declared.get(x.name, x)) for x in schema.columns),
        "--zone": options.zone is None or not zones or options.zone in zones,
        "--cross": declared_crosses(options, schema.names, model) <= set(schema.crosses),
    }
    for flag, agrees in agreement.items():
        if not agrees:
            cure = _CURES.get(flag, "drop it, or train anew")
            raise InputError(f"{flag} differs from how {model} reads its columns; {cure}")


def _reads_as(column: Column, declared: Column) -> bool:
    return column.role == declared.role and declared.separator in (None, column.separator)


def _same_column(given: str | None, trained: str | None) -> bool:
    return given is None or folded(given) == folded(trained or "")


def _same_positives(given: Sequence[str], schema: Schema) -> bool:
    trained = schema.positives or (schema.classes or ())[1:]
    meaning = meaning_under(schema.rules)
    return not given or {*map(meaning, given)} == {*map(meaning, trained)}


def _spelled(name: str, options: ColumnOptions, names: Sequence[str], source: str) -> str:
    if name in (*options.special_names, *options.ignored):
        raise InputError(
            f"column {name!r} is the label, the weight, the trials, the offset or ignored, "
            "so it is no feature"
        )
    return names[find_columns([name], names, source)[name]]

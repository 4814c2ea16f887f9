"""Change the columns of a trained model, as --add, --drop and --zone ask.

Each asks for a state and not for a step, so a daily job may repeat its options.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from manyhot.data.cells import excerpt
from manyhot.data.features.declared import declared_columns, with_roles_of
from manyhot.data.features.schema import Column, Schema
from manyhot.data.features.zones import zone_table
from manyhot.data.formats.sparse_text import OTHERS
from manyhot.data.inference.columns import infer_columns
from manyhot.data.inference.look_ahead import LookAhead
from manyhot.data.log import Log
from manyhot.data.options import ColumnOptions
from manyhot.data.selection import Layout, find_columns, folded
from manyhot.errors import InputError

# The columns of a field: one, or those of a cross.
_Members = tuple[str, ...]


def changed_schema(schema: Schema, log: Log, options: ColumnOptions, model: str) -> Schema:
    """`model` is what messages call it. What is added comes after the columns or the crosses."""
    plain = [entry for entry in options.added if isinstance(entry, str) and ":" not in entry]
    known = {*map(folded, [*_known_names(schema), *plain])}
    added = [_members(entry, known) for entry in options.added]
    dropped = [_members(entry, known) for entry in options.dropped]
    if both := {*map(_key, added)} & {*map(_key, dropped)}:
        raise InputError(f"{excerpt(':'.join(min(both)))} is in both --add and --drop")
    changed = _without(schema, dropped, model)
    names = [members[0] for members in added if len(members) == 1]
    changed = _with_columns(changed, names, log, options)
    changed = _with_crosses(changed, [members for members in added if len(members) > 1], model)
    if not changed.columns:
        raise InputError(f"--drop would leave {model} no column to learn from")
    return _in_zone(changed, options.zone)


def _known_names(schema: Schema) -> list[str]:
    """The columns that a model reads, has read, or has passed over."""
    read = {*map(folded, [*schema.names, *schema.dropped])}
    others = [name for name in schema.layout.names if name and folded(name) not in read]
    return [*schema.names, *schema.dropped, *dict.fromkeys(others)]


def _members(entry: Sequence[str] | str, known: Collection[str]) -> _Members:
    """A text with a colon is a cross, unless it is a column's name."""
    if not isinstance(entry, str):
        return tuple(entry)
    parts = entry.split(":")
    is_cross = folded(entry) not in known and any(folded(part) in known for part in parts)
    return tuple(parts) if is_cross else (entry,)


def _key(members: _Members) -> _Members:
    return tuple(sorted(map(folded, members)))


def _without(schema: Schema, dropped: Sequence[_Members], model: str) -> Schema:
    """A column takes its crosses with it."""
    names = _known_names(schema)
    gone = set()
    for members in dropped:
        places = find_columns(members, names, model)
        gone.add(tuple(sorted(names[places[name]] for name in members)))
        _refuse_targets(members, schema, "--drop")
    columns = tuple(column for column in schema.columns if (column.name,) not in gone)
    crosses = tuple(
        cross
        for cross in schema.crosses
        if tuple(sorted(cross)) not in gone and gone.isdisjoint((name,) for name in cross)
    )
    retired = (*schema.dropped, *(name for name in schema.names if (name,) in gone))
    return replace(schema, columns=columns, crosses=crosses, dropped=retired)


def _with_columns(schema: Schema, names: Sequence[str], log: Log, options: ColumnOptions) -> Schema:
    _refuse_targets(names, schema, "--add")
    present = {*map(folded, schema.names)}
    new = list({folded(name): name for name in names if folded(name) not in present}.values())
    if not new:
        return schema
    layout = _widened(schema.layout, new)
    selection = replace(schema, layout=layout).selection(labelled=True, others=new)
    look = LookAhead(log, selection)
    forced = declared_columns(with_roles_of(new, options), new, log.name)
    columns = infer_columns(look, new, forced, options.zone)
    if layout.format != "table":
        _refuse_absent(look, new, log)

    header = selection.latest_header
    if layout.header and layout.format == "table":
        # Later files and arrays with no names follow this one.
        layout = replace(layout, names=header)
    spelled = {folded(name): name for name in header}
    named = (replace(x, name=spelled.get(folded(x.name), x.name)) for x in columns)
    dropped = tuple(name for name in schema.dropped if folded(name) not in map(folded, new))
    return replace(schema, columns=(*schema.columns, *named), layout=layout, dropped=dropped)


def _refuse_absent(look: LookAhead, names: Sequence[str], log: Log) -> None:
    """A sparse format has no header that would show a misspelled name."""
    for name in names:
        if not look.has_values(name):
            raise InputError(f"{log.name} has no column {excerpt(name)} in its first rows")


def _widened(layout: Layout, names: Sequence[str]) -> Layout:
    """In a file with no header, new columns are the last. A sparse format's last is OTHERS."""
    known = {*map(folded, layout.names)}
    new = [name for name in names if folded(name) not in known]
    end = len(layout.names) - (layout.format != "table" and layout.names[-1] == OTHERS)
    return replace(layout, names=(*layout.names[:end], *new, *layout.names[end:]))


def _with_crosses(schema: Schema, added: Sequence[_Members], model: str) -> Schema:
    names = schema.names
    crosses = list(schema.crosses)
    for members in added:
        places = find_columns(members, names, model)
        cross = tuple(names[place] for place in sorted(places[name] for name in members))
        if cross not in crosses:
            crosses.append(cross)
    return replace(schema, crosses=tuple(crosses))


def _in_zone(schema: Schema, zone: str | None) -> Schema:
    """Times that named no zone can be given one, since their clock stays as it is."""
    if zone is None:
        return schema
    zone_table(zone)

    def placed(column: Column) -> Column:
        return replace(column, zone=zone) if column.holds_times and not column.zone else column

    return replace(schema, columns=tuple(map(placed, schema.columns)))


def _refuse_targets(names: Sequence[str], schema: Schema, flag: str) -> None:
    targets = {*map(folded, schema.special_names)}
    for name in names:
        if folded(name) in targets:
            raise InputError(f"{flag} takes features, but {excerpt(name)} is the label or weight")

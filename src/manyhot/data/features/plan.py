"""A schema as the kernels take it."""

import numpy as np

from manyhot.arrays import Array
from manyhot.data.features.rules import Rule
from manyhot.data.features.schema import Column, Schema
from manyhot.data.features.times import order_code
from manyhot.data.features.zones import zone_table
from manyhot.data.kernels import features
from manyhot.data.kernels.free_text import letter_table

_ROLE_CODES = {
    "id": features.AS_ID,
    "integer": features.AS_INTEGER,
    "amount": features.AS_AMOUNT,
    "time": features.AS_TIME,
    "open": features.AS_OPEN,
    "multi": features.AS_MULTI,
    "sizes": features.AS_SIZES,
    "vector": features.AS_VECTOR,
    "text": features.AS_TEXT,
    "weighted": features.AS_WEIGHTED,
}


def feature_plan(schema: Schema) -> tuple[Array, Array, Array, Array | None]:
    """The columns, crosses, tables and letters of `write_features`."""
    columns = schema.columns
    plan = np.zeros(len(columns), features.PLAN)
    plan["column"] = np.arange(len(plan))
    plan["role"] = [features.AS_FLAG if x.is_flag else _ROLE_CODES[x.role] for x in columns]
    for name in features.RULES:
        rule = Rule[name.upper()]
        plan[name] = [rule in column.rules for column in columns]
    plan["separator"] = [column.mark for column in columns]
    plan["bits"] = [column.bits for column in columns]
    plan["with_sizes"] = [column.with_sizes for column in columns]
    plan["with_ids"] = [column.with_ids for column in columns]
    plan["time"] = np.cumsum([column.holds_times for column in columns]) - 1
    plan["order"] = [order_code(column) if column.holds_times else 0 for column in columns]
    plan["has_zone"] = [column.zone is not None for column in columns]
    tables = [_table(column) for column in columns]
    plan["table_end"] = np.cumsum([len(table) for table in tables])
    plan["table_start"][1:] = plan["table_end"][:-1]
    letters = None
    if any(column.role == "text" for column in columns):
        letters = letter_table()
    elif any(column.may_hold_many for column in columns):
        letters = np.empty(0, np.int32)
    return plan, _crosses(schema), np.concatenate(tables), letters


def _table(column: Column) -> Array:
    if column.holds_times:
        return zone_table(column.zone)
    return np.array([*zip(column.centres, column.scales, strict=True)]).reshape(-1, 2)


def _crosses(schema: Schema) -> Array:
    places = {name: place for place, name in enumerate(schema.names)}
    widest = max(map(len, schema.crosses), default=0)
    crosses = np.full((len(schema.crosses), widest), -1, np.int64)
    for row, members in zip(crosses, schema.crosses, strict=True):
        row[: len(members)] = [places[name] for name in members]
    return crosses

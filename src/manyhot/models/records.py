"""Dataclasses that are saved as JSON, under the names of their fields."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar, get_origin

Record = TypeVar("Record")


def from_json(record: type[Record], saved: Mapping[str, Any], **restored: Any) -> Record:
    """The inverse of `dataclasses.asdict`. A field that an older version lacks has its default.

    Lists become tuples where the field is one. Any other field that JSON changes is `restored`.
    """
    values = {}
    for declared in fields(record):  # type: ignore[arg-type]
        if declared.name in saved:
            value = saved[declared.name]
            values[declared.name] = tuple(value) if get_origin(declared.type) is tuple else value
    return record(**values | restored)

"""Match what a checkpoint holds to a model and its optimizers, by name."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import nn

from manyhot.nn.table import EmbeddingTable


class Unmatched(NamedTuple):
    """What only the model has, and what only the checkpoint has. Another shape counts as both."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Loaded(Unmatched):
    """What did not match, and the `values` that were given to `save` as keywords."""

    values: dict[str, Any]


def collection_of(table_name: str, dim: int) -> str:
    """What stands before the names of the collection that has this table."""
    return table_name.removesuffix(f"widths.{dim}.table")


def table_entries(name: str, dim: int, fields: int, features: Collection[str]) -> dict[str, str]:
    """The names under which a table's rows are matched, each with its shape in words."""
    if not features:
        return {name: f"{fields} fields of width {dim}"}
    return {f"{collection_of(name, dim)}tables.{feature}": f"width {dim}" for feature in features}


def match_model(
    saved_tables: Mapping[str, Any],
    weights: Mapping[str, Any],
    model: nn.Module,
    tables: Mapping[str, EmbeddingTable],
    *,
    strict: bool,
) -> Loaded:
    """Compare names and shapes. If `strict`, any difference raises ValueError."""
    saved = dict.fromkeys(weights, "")
    state = model.state_dict(keep_vars=True)
    present = dict.fromkeys(state, "")
    # A module's extra state may change its shape, and a lazy parameter has none yet.
    fixed = {id(x) for x in (*model.parameters(), *model.buffers()) if not nn.parameter.is_lazy(x)}
    # A frozen table takes the size of what it loads.
    fixed -= {id(x) for m in model.modules() if hasattr(m, "fits_any_size") for x in m.buffers()}
    for name in saved.keys() & present.keys():
        if id(state[name]) in fixed:
            saved[name] = str(weights[name].shape)
            present[name] = str(state[name].shape)
    for name, table in saved_tables.items():
        saved |= table_entries(name, table["dim"], table["num_fields"], table.get("features", ()))
    for name, table in tables.items():
        present |= table_entries(name, table.dim, table.fields or 1, table.features)

    missing = sorted(name for name, _ in present.items() - saved.items())
    unexpected = sorted(name for name, _ in saved.items() - present.items())
    if present and len(missing) == len(present) and not saved.keys() & present.keys():
        raise ValueError(
            f"none of its names is in the model: it has {', '.join(unexpected[:3])}, and the model "
            f"{', '.join(missing[:3])}; to change their starts, pass rename={{'old.': 'new.'}}"
        )
    if strict and (differing := saved.keys() ^ present.keys()):
        raise ValueError(
            f"only one of it and the model has {', '.join(sorted(differing))}; "
            "to load all else, pass strict=False"
        )
    if strict and missing:
        raise ValueError(f"{missing[0]} has {saved[missing[0]]}, not {present[missing[0]]}")
    if present and len(missing) == len(present):
        raise ValueError("nothing in it has both a name and a shape that the model has")
    return Loaded(missing, unexpected)


def match_optimizer(
    saved: Mapping[str, Any],
    saved_names: list[list[str]],
    present: Mapping[str, Any],
    names: list[list[str]],
    missing: Collection[str],
) -> dict[str, Any]:
    """An optimizer's `present` state dict, with what was saved under the same names.

    A group takes the settings of the saved group that held the first of its parameters, and keeps
    its own if all are new. Parameters that are `missing` from the checkpoint keep their state.
    """
    places = {}
    for group, group_names in zip(saved["param_groups"], saved_names, strict=True):
        for key, name in zip(group["params"], group_names, strict=True):
            places[name] = group, key
    state = dict(present["state"])
    groups = []
    for group, group_names in zip(present["param_groups"], names, strict=True):
        settings = next((places[name][0] for name in group_names if name in places), group)
        members = {key: group[key] for key in ("params", "param_names") if key in group}
        groups.append({key: x for key, x in settings.items() if key != "param_names"} | members)
        for key, name in zip(group["params"], group_names, strict=True):
            if name in places and name not in missing:
                state.pop(key, None)
                if places[name][1] in saved["state"]:
                    state[key] = saved["state"][places[name][1]]
    return {**saved, "state": state, "param_groups": groups}

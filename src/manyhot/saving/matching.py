"""Match what a checkpoint holds to a model and its optimizers, by name."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from manyhot.nn.table import EmbeddingTable


class Unmatched(NamedTuple):
    """What only the model has, and what only the checkpoint has. Another shape counts as both."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def table_entries(name: str, dim: int, fields: int, features: Collection[str]) -> dict[str, str]:
    """The names under which a table's rows are matched, each with its shape in words."""
    if not features:
        return {name: f"{fields} fields of width {dim}"}
    collection = name.removesuffix(f"widths.{dim}.table")
    return {f"{collection}tables.{feature}": f"width {dim}" for feature in features}


def match_model(
    saved_tables: Mapping[str, Any],
    weights: Mapping[str, Any],
    model: nn.Module,
    tables: Mapping[str, EmbeddingTable],
    *,
    strict: bool,
) -> Unmatched:
    """Compare names and shapes. If `strict`, any difference raises ValueError."""
    saved = dict.fromkeys(weights, "")
    present = dict.fromkeys(model.state_dict(), "")
    # A module's extra state may change its shape, and a lazy parameter has none yet.
    tensors: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    tensors.update(model.named_buffers(remove_duplicate=False))
    for name in tensors.keys() & saved.keys() & present.keys():
        if not nn.parameter.is_lazy(tensors[name]):
            saved[name] = str(weights[name].shape)
            present[name] = str(tensors[name].shape)
    for name, table in saved_tables.items():
        saved |= table_entries(name, table["dim"], table["num_fields"], table.get("features", ()))
    for name, table in tables.items():
        present |= table_entries(name, table.dim, table.fields or 1, table.features)

    missing = sorted(name for name, _ in present.items() - saved.items())
    unexpected = sorted(name for name, _ in saved.items() - present.items())
    if strict and (differing := saved.keys() ^ present.keys()):
        raise ValueError(
            f"only one of it and the model has {', '.join(sorted(differing))}; "
            "to load all else, pass strict=False"
        )
    if strict and missing:
        raise ValueError(f"{missing[0]} has {saved[missing[0]]}, not {present[missing[0]]}")
    return Unmatched(missing, unexpected)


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

"""A learning rate of its own for some fields of a table."""

from collections.abc import Iterator, Mapping

import torch

from manyhot.table.backend import RowGradient


def by_rate(
    gradient: RowGradient, settings: Mapping[str, float], lr_scales: Mapping[int, float]
) -> Iterator[tuple[RowGradient, Mapping[str, float]]]:
    """The gradient in parts, each with its settings. `lr_scales` has a factor for some fields."""
    if not lr_scales:
        yield gradient, settings
        return
    if "lr" not in settings:
        raise ValueError("a feature has an lr_scale, but its optimizer has no setting lr")
    is_plain = torch.ones_like(gradient.fields, dtype=torch.bool)
    for field, scale in lr_scales.items():
        is_own = gradient.fields == field
        is_plain &= ~is_own
        yield gradient.only(is_own), {**settings, "lr": settings["lr"] * scale}
    yield gradient.only(is_plain), settings

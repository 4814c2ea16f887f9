"""Judging a trained model: metrics on a log, its description, and the report."""

from collections.abc import Mapping
from typing import Any


def by_label(figures: Mapping[str, Any]) -> dict[str, Any]:
    """Each label's own figures. A model's only label has them all, under an empty name."""
    return dict(figures.get("labels", {"": figures}))

"""Recommend from a log of positives.

Items' neighbours propose candidates, and a small network orders them. A user is only a history, so
new users and fresh histories need no training.
"""

from pathlib import Path

from manyhot.checkpoint.manifest import read_manifest
from manyhot.errors import CheckpointError

KIND = "recommender"


def holds_recommender(directory: Path) -> bool:
    """False for a missing or damaged model too. Whoever opens it then says what is wrong."""
    try:
        return bool(read_manifest(directory)["state"].get("model") == KIND)
    except (CheckpointError, OSError):
        return False

"""Tell a recommender's folder from others. Every command asks, so this imports little."""

from pathlib import Path

from manyhot.checkpoint.manifest import read_manifest
from manyhot.errors import CheckpointError

KIND = "recommender"


def holds_recommender(directory: Path) -> bool:
    """A missing or damaged model holds none. Whoever opens it then says what is wrong."""
    try:
        return bool(read_manifest(directory)["state"].get("model") == KIND)
    except (CheckpointError, OSError):
        return False

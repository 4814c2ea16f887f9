"""The JSON file that names a checkpoint's parts. Replacing it is what makes a save visible."""

import json
import re
from pathlib import Path
from typing import Any

import xxhash

from manyhot.errors import CheckpointError

MANIFEST = "manifest.json"
FORMAT_VERSION = 3
# Files with any other name are the user's, and are never read, replaced or deleted.
OUR_FILE = re.compile(r"manyhot-[0-9a-f]{16}-(\d+-\d+\.safetensors|manifest)")


def is_part_of_model(name: str) -> bool:
    return name == MANIFEST or bool(OUR_FILE.fullmatch(name))


def digest_of(manifest: dict[str, Any]) -> str:
    """A short name for a checkpoint's content. Saving the same again gives the same."""
    parts = {name: [x["checksum"] for x in group] for name, group in manifest["groups"].items()}
    return _checksum({"state": manifest["state"], "parts": parts})


def encode_manifest(content: dict[str, Any]) -> bytes:
    manifest = {"format": "manyhot", "format_version": FORMAT_VERSION, **content}
    return json.dumps({**manifest, "checksum": _checksum(manifest)}, indent=1).encode()


def read_manifest(directory: Path) -> dict[str, Any]:
    path = directory / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise CheckpointError(f"{directory} holds no saved model: {path} is missing") from None
    except ValueError:
        raise CheckpointError(f"{path} is damaged: it is not JSON") from None
    if not isinstance(manifest, dict) or manifest.get("format") != "manyhot":
        raise CheckpointError(f"{path} is damaged, or was not written by manyhot")
    version = manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, newer than the version {FORMAT_VERSION} "
            "that this manyhot reads; upgrade manyhot"
        )
    if manifest.pop("checksum", None) != _checksum(manifest):
        raise CheckpointError(f"{path} is damaged: its checksum does not match")
    return manifest


def _checksum(manifest: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(manifest, sort_keys=True).encode())

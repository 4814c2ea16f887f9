"""What makes two trainings the same one, for `--resume`."""

import hashlib
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from manyhot.checkpoint.manifest import read_manifest
from manyhot.data.formats.source import Source
from manyhot.models.migrations.version_1 import command_in_version_1
from manyhot.options import declared_options
from manyhot.training.job import Job

# These may differ between starts. The model in `--from` is compared by its content.
_FREE_OPTIONS = ("threads", "device", "start_from")
_BLOCK_BYTES = 1 << 20


def describe_command(job: Job, *, with_content: bool) -> dict[str, Any]:
    """The job's options and input, as JSON. Only options that were given are listed."""
    files = [x for log in job.logs if not log.is_stream for x in log.sources]
    stamps = [(file.size, file.modified) for file in files]
    options = _given(job.options) | _given(job.log.options)
    options["goes_on"] = job.options.start_from is not None
    options["files"] = len(job.log.sources)
    command = {
        "options": json.loads(json.dumps(options)),
        "stamps": _digest(str(stamps)),
        "content": None,
        "ranks": job.ranks.size,
    }
    if with_content and job.ranks.rank == 0:
        command["content"] = _digest(str([*map(_size_and_checksum, files)]))
    agreed: dict[str, Any] = job.ranks.gather("the command", command)[0]
    return agreed


def what_changed(saved: Mapping[str, Any], present: Mapping[str, Any], job: Job) -> str | None:
    """The difference between two commands, in words that go before "changed"."""
    measure = "content" if saved["content"] else "stamps"
    if saved[measure] != present[measure]:
        return "the input has"
    in_version_1 = _digest(command_in_version_1(job.options, job.log.options, len(job.log.sources)))
    if saved["options"] not in (present["options"], in_version_1):
        return "the options have"
    if saved["ranks"] != present["ranks"]:
        return f"the number of ranks, which was {saved['ranks']}, has"
    return None


def model_digest(directory: Path) -> str:
    """A digest that changes with every save, since the parts get new names."""
    groups = read_manifest(directory)["groups"]
    return _digest(json.dumps(groups).replace('"', "'"))


def _given(holder: Any) -> dict[str, Any]:
    names = [name for name, _, _ in declared_options(holder) if name not in _FREE_OPTIONS]
    values = {name: getattr(holder, name) for name in names}
    return {name: value for name, value in values.items() if value != getattr(type(holder), name)}


def _size_and_checksum(source: Source) -> tuple[int, int]:
    checksum = 0
    with source.open_bytes() as file:
        while block := file.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
        return file.tell(), checksum


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]

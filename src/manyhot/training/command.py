"""What makes two trainings the same one, for `--resume`."""

import hashlib
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from manyhot.checkpoint.manifest import read_manifest
from manyhot.data.formats.source import Source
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
        "stamps": _digest_of_pairs(stamps),
        "content": None,
        "ranks": job.ranks.size,
    }
    if with_content and job.ranks.rank == 0:
        command["content"] = _digest_of_pairs([*map(_size_and_checksum, files)])
    agreed: dict[str, Any] = job.ranks.gather("the command", command)[0]
    return agreed


def what_changed(saved: Mapping[str, Any], present: Mapping[str, Any], job: Job) -> str | None:
    """The difference between two commands, in words that go before "changed"."""
    measure = "content" if saved["content"] else "stamps"
    if saved[measure] != present[measure]:
        return "the input has"
    if saved["options"] not in (present["options"], _version_1_options(job)):
        return "the options have"
    if saved["ranks"] != present["ranks"]:
        return f"the number of ranks, which was {saved['ranks']}, has"
    return None


def model_digest(directory: Path) -> str:
    """It changes with every save, since the parts get new names."""
    groups = read_manifest(directory)["groups"]
    return _digest(json.dumps(groups).replace('"', "'"))


def _given(holder: Any) -> dict[str, Any]:
    names = [name for name, _, _ in declared_options(holder) if name not in _FREE_OPTIONS]
    values = {name: getattr(holder, name) for name in names}
    return {name: value for name, value in values.items() if value != getattr(type(holder), name)}


def _version_1_options(job: Job) -> str:
    """Format version 1 kept just a digest of the options, which it spelled like this."""
    options, reading = job.options, job.log.options
    settings = "l1 entry max_rows seed dim hashed_weights history item forget_after".split()  # noqa: SIM905
    given = {name: getattr(options, name) for name in settings}
    given = {name: value for name, value in given.items() if value is not None}
    label = "".join(options.labels) or None
    positive = "".join(options.positives) or None
    return _digest(
        f"[Training(declared=Declared(label={label!r}, weight={options.weight!r}, "
        f"ignore={options.ignored or ()!r}, roles={options.roles or {}!r}, "
        f"multi={options.multi or {}!r}, crosses={options.named_crosses!r}, "
        f"loss={options.loss!r}, positive={positive!r}, classes=None), "
        f"settings={given!r}, start_from=None, shuffle={options.shuffle}, "
        f"model={options.model!r}, epochs={options.epochs}, valid=None, "
        f"hold_out={options.hold_out!r}, refit={options.refit}, "
        f"auto_cross={options.searches_crosses}, negative_rate={options.negative_rate}, "
        f"sampled_at={options.sampled_at or 1.0}, device='cpu', partial=False), "
        f"TextOptions(encoding={reading.encoding!r}, decimal={reading.decimal!r}, "
        f"format={reading.format!r}, header={reading.header}, dates={reading.dates!r}), "
        f"{options.start_from is None}, {len(job.log.sources)}]"
    )


def _size_and_checksum(source: Source) -> tuple[int, int]:
    checksum = 0
    with source.open_bytes() as file:
        while block := file.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
        return file.tell(), checksum


def _digest_of_pairs(pairs: list[tuple[int, int]]) -> str:
    return _digest("[" + ", ".join(f"({first}, {second})" for first, second in pairs) + "]")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]

"""Know a file again by its content, at the cost of reading 2 MiB of it."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import PurePath

import xxhash

from manyhot.data.formats.source import Source

_HEAD_BYTES = 1 << 20
_SAMPLES = 16
_SAMPLE_BYTES = 1 << 16
# Fewer lines may be just a header, with which every file of a log begins.
_LEAST_LINES = 3
_UNKNOWN = "-"


@dataclass(frozen=True)
class Fingerprint:
    """Hashes of one input. Saved models hold them, so their definitions never change.

    Attributes:
        name: a hash of the file's name, without its folders.
        stored: a hash of its size and of pieces spread over its bytes, unless it is a stream.
        head: a hash of its first `head_bytes`, unpacked, if those are lines of text.
        size: the bytes that it unpacks to, where that is known without reading them all.
        address: a hash of where it lies, unless it is a stream or an older model has saved it.
    """

    name: str
    stored: str | None
    head: str | None
    head_bytes: int
    size: int | None
    address: str | None

    def to_saved(self) -> str:
        fields = self.name, self.stored, self.head, self.head_bytes, self.size, self.address
        return " ".join(_UNKNOWN if field is None else str(field) for field in fields)

    @staticmethod
    def from_saved(saved: str) -> "Fingerprint":
        name, stored, head, head_bytes, size, address, *_ = *saved.split(), _UNKNOWN
        return Fingerprint(
            name,
            None if stored == _UNKNOWN else stored,
            None if head == _UNKNOWN else head,
            int(head_bytes),
            None if size == _UNKNOWN else int(size),
            None if address == _UNKNOWN else address,
        )


class Likeness(Enum):
    NEW = auto()
    SAME = auto()
    SAME_START = auto()
    REWRITTEN = auto()


class KnownFiles:
    """Earlier inputs, to hold others against. Threads may share it."""

    def __init__(self, fingerprints: Iterable[Fingerprint]) -> None:
        self._stored: set[str] = set()
        self._by_head: dict[str, list[Fingerprint]] = {}
        self._head_lengths: dict[str, set[int]] = {}
        self._addresses: set[str] = set()
        for known in fingerprints:
            if known.address is not None:
                self._addresses.add(known.address)
            if known.stored is not None:
                self._stored.add(known.stored)
            if known.head is not None:
                self._by_head.setdefault(known.head, []).append(known)
                self._head_lengths.setdefault(known.name, set()).add(known.head_bytes)

    def examine(self, source: Source) -> tuple[Fingerprint, Likeness]:
        """A stream is left whole for its next reader."""
        with source.repeatable().open() as content:
            head = content.stream.read(_HEAD_BYTES)
            size = source.size if content.is_plain else None
        if len(head) < _HEAD_BYTES:
            size = len(head)
        is_text = b"\0" not in head and head.count(b"\n") >= _LEAST_LINES
        found = Fingerprint(
            name=_hash(source, PurePath(source.name).name.encode(errors="replace")),
            stored=None if source.is_stream else _hash(source, _samples(source)),
            head=_hash(source, head) if is_text else None,
            head_bytes=len(head),
            size=size,
            address=None if source.is_stream else _hash(source, os.fsencode(source.address)),
        )
        return found, self._likeness(source, found, head)

    def _likeness(self, source: Source, found: Fingerprint, head: bytes) -> Likeness:
        if found.stored in self._stored:
            return Likeness.SAME
        if found.head in self._by_head:
            sizes = {known.size for known in self._by_head[found.head]} - {None}
            is_same = bool(sizes) and (found.size or _unpacked_size(source)) in sizes
            return Likeness.SAME if is_same else Likeness.SAME_START
        # A short file that has grown has another head, but keeps its name.
        for length in self._head_lengths.get(found.name, ()):
            if length < len(head) and _hash(source, memoryview(head)[:length]) in self._by_head:
                return Likeness.SAME_START
        return Likeness.REWRITTEN if found.address in self._addresses else Likeness.NEW


def _hash(source: Source, content: bytes | memoryview) -> str:
    """The same bytes are other rows where the names of their folders give them other values."""
    columns = sorted((name, value) for name, value in source.folder_columns.items() if value)
    seed = xxhash.xxh3_64_intdigest(json.dumps(columns).encode())
    return xxhash.xxh3_64_hexdigest(content, seed)


def _samples(source: Source) -> bytes:
    """The size and the pieces. They cover a small file whole."""
    pieces = [b"%d " % source.size]
    last = source.size - _SAMPLE_BYTES
    starts = [*range(0, source.size, _SAMPLE_BYTES)[: _SAMPLES + 1]]
    if len(starts) > _SAMPLES:
        starts = [last * number // (_SAMPLES - 1) for number in range(_SAMPLES)]
    with source.open_unbuffered() as file:
        for start in starts:
            file.seek(start)
            pieces.append(file.read(_SAMPLE_BYTES) or b"")
    return b"".join(pieces)


def _unpacked_size(source: Source) -> int:
    with source.repeatable().open() as content:
        return sum(map(len, iter(lambda: content.stream.read(_HEAD_BYTES), b"")))

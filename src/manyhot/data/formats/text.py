"""What all text formats share: decoding, cutting into whole records, and errors that quote one."""

import codecs
import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np

from manyhot.arrays import Array
from manyhot.data.buffers import recycled
from manyhot.data.cells import BadRow, excerpt
from manyhot.data.formats.byte_ranges import next_record
from manyhot.data.formats.chunks import Reading
from manyhot.data.formats.source import Content
from manyhot.data.formats.streams import Joined, Limited, read_fully
from manyhot.data.kernels.records import NO_QUOTING, scan_records
from manyhot.data.kernels.words import PADDING
from manyhot.errors import InputError

BLOCK_BYTES = 1 << 20
# Python's work for each block holds the GIL, so many threads get larger blocks, up to this many
# times. A look at the first rows has one thread, and stays quick.
_MOST_BLOCK_FACTOR = 4
MAX_RECORD_BYTES = 16 << 20
# With fewer, one rank could get far more of a file than another.
_LEAST_BLOCKS_PER_RANK = 2
_QUOTED_BYTES = 1000
_TAR_MAGIC_AT = 257
_LF = ord("\n")


@dataclass(frozen=True)
class Records:
    """Whole records, each with its line end, in `text[:size]`. The rest of `text` is spare room.

    Attributes:
        first: the number of the first one.
        count: how many there are, with the blank ones.
    """

    text: Array
    size: int
    first: int
    count: int
    has_quotes: bool
    is_ascii: bool
    source: str

    def check_encoding(self) -> None:
        if not self.is_ascii:
            with _decoding(self.source, "utf-8"):
                str(self.text[: self.size].data, "utf-8")

    def bad_row(self, record: int, problem: str, start: int, lines: int = 1) -> BadRow:
        """The fault of the record at `start`."""
        shown = self.text[start : min(start + _QUOTED_BYTES, self.size)].tobytes()
        return BadRow(_quoting(self.source, record, problem, shown), record, lines)


@dataclass(frozen=True)
class Text:
    """An open text file, as UTF-8. Its `head` holds a whole line, or all there is.

    Attributes:
        blocks: if it is dealt to ranks, the places of this rank's blocks in the file.
        mark: the length of a byte-order mark, which the head lacks.
    """

    head: bytes
    rest: IO[bytes]
    source: str
    blocks: range | None = None
    mark: int = 0
    threads: int = 1

    @property
    def is_dealt(self) -> bool:
        return self.blocks is not None

    def with_head(self, size: int) -> "Text":
        """The same file with a longer head, which may end within a character. This one is spent."""
        return replace(self, head=self.head + self.rest.read(max(size - len(self.head), 0)))

    def records(
        self, *, start: int = 0, first: int = 1, quoted_after: int = NO_QUOTING, room: int = 2
    ) -> Iterator[Records]:
        """The records from byte `start` on, in buffers of `room` times their size.

        A quote at a line's start, or after the byte `quoted_after`, may enclose line ends.
        Where it is dealt, records are numbered as if the other ranks' were not there.
        """
        if self.blocks is None:
            content = Joined([self.head[start:]], self.rest)
            block = BLOCK_BYTES * min(max(self.threads // 2, 1), _MOST_BLOCK_FACTOR)
            yield from self._cut(content, block, first, quoted_after, room)
            return
        for offset in self.blocks:
            begin = self._next_record(offset, start, quoted_after)
            end = self._next_record(offset + BLOCK_BYTES, start, quoted_after)
            self.rest.seek(begin)
            length = max(end - begin, 0)
            for records in self._cut(
                Limited(self.rest, length), length + 1, first, quoted_after, room
            ):
                first += records.count
                yield records

    def _next_record(self, offset: int, start: int, quoted_after: int) -> int:
        if offset <= self.mark + start:
            return self.mark + start
        return next_record(self.rest, offset, quoted_after, MAX_RECORD_BYTES)

    def _cut(
        self, content: io.RawIOBase, block: int, first: int, quoted_after: int, room: int
    ) -> Iterator[Records]:
        pending = b""
        while True:
            # The scan starts over with each block, so a long record doubles it.
            wanted = min(max(block, 2 * len(pending)), MAX_RECORD_BYTES + block)
            text = recycled((room * (wanted + PADDING),), np.uint8)
            text[: len(pending)] = np.frombuffer(pending, np.uint8)
            size = len(pending) + read_fully(content, text[len(pending) : wanted].data)
            is_last = size < wanted
            if is_last and size and text[size - 1] != _LF:
                text[size] = _LF
                size += 1
            # This also makes a last CR wait for the next block, which may start with its LF.
            text[size : size + PADDING] = _LF
            used, count, has_quotes, is_ascii = scan_records(text, size, quoted_after)
            pending = text[used:size].tobytes()
            text[used : used + PADDING] = _LF
            if count:
                yield Records(text, used, first, count, has_quotes, is_ascii, self.source)
            first += count
            if len(pending) > MAX_RECORD_BYTES:
                raise _too_long(self.source, first, pending)
            if is_last and pending:
                raise InputError(_quoting(self.source, first, "an unclosed quote", pending))
            if is_last:
                return


def open_text(content: Content, reading: Reading) -> Text:
    source, encoding = content.source.name, reading.options.encoding
    is_utf8 = codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")
    rest: Any = content.stream
    if not is_utf8:
        rest = io.BufferedReader(Joined(_recoded(rest, source, encoding)))
    head = rest.read(BLOCK_BYTES)
    if head.startswith(b"ustar", _TAR_MAGIC_AT) and b"\0" in head[:_TAR_MAGIC_AT]:
        raise InputError(f"{source} is a tar archive; unpack it, and name its folder")
    mark = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    head = head[mark:]
    while b"\n" not in head and b"\r" not in head and (more := rest.read(BLOCK_BYTES)):
        head += more
        if len(head) > MAX_RECORD_BYTES:
            raise _too_long(source, 1, head)
    with _decoding(source, encoding):
        decoder = codecs.getincrementaldecoder("utf-8")()
        decoder.decode(head)
        while decoder.getstate()[0]:
            # The head ends within a character.
            head += (more := rest.read(1))
            decoder.decode(more, final=not more)
    size, stride = content.source.size, reading.ranks * BLOCK_BYTES
    is_large = size >= _LEAST_BLOCKS_PER_RANK * stride
    if reading.ranks > 1 and is_large and is_utf8 and content.is_plain:
        return Text(head, rest, source, range(reading.rank * BLOCK_BYTES, size, stride), mark)
    return Text(head, rest, source, threads=reading.threads)


def _recoded(content: IO[bytes], source: str, encoding: str) -> Iterator[bytes]:
    with _decoding(source, encoding):
        for text in codecs.iterdecode(iter(lambda: content.read(BLOCK_BYTES), b""), encoding):
            yield text.encode()


@contextlib.contextmanager
def _decoding(source: str, encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise InputError(
            f"{source} is not {encoding} text ({getattr(error, 'reason', error)}); "
            "name its encoding, as in --encoding cp1252 or --encoding utf-16"
        ) from None


def _too_long(source: str, record: int, text: bytes) -> InputError:
    problem = f"an unclosed quote, or a record over the limit of {MAX_RECORD_BYTES >> 20} MiB"
    return InputError(_quoting(source, record, problem, text))


def _quoting(source: str, record: int, problem: str, text: bytes) -> str:
    line = text[:_QUOTED_BYTES].splitlines()[0].decode(errors="replace")
    return f"{source}, record {record}: {problem}: {excerpt(line)}"

import os

import pytest

from manyhot.data.formats.source import LocalFile
from manyhot.errors import InputError

CONTENT = bytes(range(32, 132)) * 300


def whole(source):
    with source.open() as content:
        return content.stream.read()


@pytest.mark.parametrize("most_bytes", [None, 0, len(CONTENT) - 1, len(CONTENT)])
def test_a_pipe_is_read_again_only_if_all_of_it_was_kept(most_bytes):
    reading, writing = os.pipe()
    os.write(writing, CONTENT)
    source = LocalFile(f"/dev/fd/{reading}")
    first = source.repeatable(most_bytes)
    os.close(reading)
    os.close(writing)
    assert whole(first) == CONTENT
    assert source.can_repeat == (most_bytes in (None, len(CONTENT)))
    if source.can_repeat:
        assert whole(source) == CONTENT
    else:
        with pytest.raises(InputError, match="has been read already"):
            whole(source)

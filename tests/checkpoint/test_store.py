"""The checkpoint folder: its format, and what it does about damage and failure."""

import errno
import fcntl
import json
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file

from manyhot.checkpoint import manifest
from manyhot.checkpoint.locks import claimed
from manyhot.checkpoint.part import checksum_of
from manyhot.checkpoint.store import read_checkpoint, write_checkpoint
from manyhot.errors import CheckpointError
from manyhot.ranks import Ranks
from manyhot.table.cpu.table import Table
from manyhot.table.entry import ProbabilityEntry

PART = {
    "flags": np.array([True, False, True]),
    "ids": np.array([-1, 2**63 - 1]),
    "counts": np.arange(3, dtype=np.uint32),
    "strided": np.arange(12, dtype=np.float32).reshape(3, 4).T,
    "scalar": np.array(1.5, np.float16),
    "empty": np.zeros((0, 4)),
}


def write(folder, version=1, parts=(PART,), replace=True):
    write_checkpoint(folder, {"version": version}, {"arrays": parts}, replace=replace)


def read(folder):
    with read_checkpoint(folder) as checkpoint:
        return checkpoint.state["version"], list(checkpoint.parts("arrays"))


def test_arrays_return_as_they_were_and_any_safetensors_reader_opens_them(tmp_path):
    write(tmp_path / "a" / "b")
    (path,) = (tmp_path / "a" / "b").glob("*.safetensors")
    for part in (*read(tmp_path / "a" / "b")[1], load_file(path)):
        assert part.keys() == PART.keys()
        for name, array in PART.items():
            np.testing.assert_array_equal(part[name], array, strict=True)


def test_many_parts_keep_their_order(tmp_path):
    write(tmp_path, parts=({"n": np.full(1000 * (n % 3) + 1, n)} for n in range(20)))
    assert [part["n"][0] for part in read(tmp_path)[1]] == list(range(20))


def test_a_save_clears_what_killed_saves_left_and_spares_the_users_files(tmp_path):
    users = [tmp_path / "notes.txt", tmp_path / "model.safetensors"]
    leftover = tmp_path / "manyhot-0123456789abcdef-1-7.safetensors"
    for path in (*users, leftover):
        path.write_text("mine")
    write(tmp_path, parts=(PART for _ in range(2) if not leftover.exists()))
    assert len(read(tmp_path)[1]) == 2
    write(tmp_path, 2)
    assert len(list(tmp_path.iterdir())) == 4 and all(x.read_text() == "mine" for x in users)


def test_places_that_must_not_be_written_are_refused(tmp_path):
    write(tmp_path / "model")
    with pytest.raises(CheckpointError, match="already holds"):
        write(tmp_path / "model", 2, replace=False)
    assert read(tmp_path / "model")[0] == 1
    (tmp_path / "manifest.json").write_text('{"name": "an app"}')
    with pytest.raises(CheckpointError, match="will not save over"):
        write(tmp_path)
    with pytest.raises(CheckpointError, match="cannot save"):
        write(tmp_path / "manifest.json")
    assert "an app" in (tmp_path / "manifest.json").read_text()


@pytest.mark.parametrize("failing_call", range(4))
def test_a_disk_error_before_the_commit_leaves_the_old_checkpoint(
    failing_call, tmp_path, monkeypatch
):
    write(tmp_path)
    files, calls = set(tmp_path.iterdir()), iter(range(9))

    def sync(_):
        if next(calls) == failing_call:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(CheckpointError, match=f"cannot save to {tmp_path}.*No space"):
        write(tmp_path, 2, [PART, PART])
    assert read(tmp_path)[0] == 1 and set(tmp_path.iterdir()) == files


def test_an_interrupt_leaves_the_old_checkpoint(tmp_path):
    def interrupted():
        yield PART
        raise KeyboardInterrupt

    write(tmp_path)
    files = set(tmp_path.iterdir())
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path, 2, interrupted())
    assert read(tmp_path)[0] == 1 and set(tmp_path.iterdir()) == files


@pytest.mark.parametrize("pattern", ["*.safetensors", "manifest.json"])
def test_a_change_to_any_byte_is_reported_by_name(pattern, tmp_path):
    write(tmp_path, parts=[{"ids": np.arange(3)}])
    (path,) = tmp_path.glob(pattern)
    whole = path.read_bytes()
    flipped = (whole[:i] + bytes([x ^ 1]) + whole[i + 1 :] for i, x in enumerate(whole))
    for damaged in (*flipped, b"", whole[:-1], whole + b"0"):
        path.write_bytes(damaged)
        with pytest.raises(CheckpointError, match=path.name):
            read(tmp_path)
    path.unlink()
    with pytest.raises(CheckpointError, match=f"{path.name} is missing"):
        read(tmp_path)


def test_a_manifest_can_name_no_file_outside_and_no_later_format(tmp_path):
    write(tmp_path)
    path = tmp_path / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(CheckpointError, match="upgrade manyhot"):
        read(tmp_path)
    groups = {"arrays": [{"file": "../other.safetensors", "shard": 0, "checksum": ""}]}
    path.write_bytes(manifest.encode_manifest({"state": {"version": 1}, "groups": groups}))
    with pytest.raises(CheckpointError, match="stray file"):
        read(tmp_path)


def test_a_save_waits_for_a_reader(tmp_path):
    write(tmp_path)
    writer = threading.Thread(target=write, args=(tmp_path, 2))
    with read_checkpoint(tmp_path) as checkpoint:
        writer.start()
        writer.join(0.2)
        assert writer.is_alive() and len(list(checkpoint.parts("arrays"))) == 1
    writer.join()
    assert read(tmp_path)[0] == 2


def test_the_hashes_that_checkpoints_depend_on_never_change():
    fields, ids = np.arange(8, dtype=np.int32) % 2, np.arange(8) - 4 << 30
    ranks = Ranks()
    ranks.size = 64
    table = Table({"weight": 2}, entry=ProbabilityEntry(0.5), seed=7, init_std=1.0)
    rows = table.admit(fields, ids)
    assert ranks.owners(fields, ids).tolist() == [49, 43, 3, 52, 41, 10, 8, 48]
    assert rows.tolist() == [0, 1, 2, 3, 4, -1, -1, -1]
    assert table.rows[0].tolist() == pytest.approx([0.7411215, 1.1944861])
    assert checksum_of(PART) == "a41bb6c1a62f3aef"


def test_a_reader_does_not_wait_for_a_save(tmp_path):
    def parts():
        found.append(pool.submit(read, tmp_path).result(60)[0])
        yield PART

    write(tmp_path)
    found = []
    with ThreadPoolExecutor(1) as pool:
        write(tmp_path, 2, parts())
    assert found == [1]


def test_writers_take_turns_and_readers_always_find_a_whole_checkpoint(tmp_path):
    def count_up():
        for _ in range(15):
            with claimed(tmp_path):
                write(tmp_path, read(tmp_path)[0] + 1)

    write(tmp_path, 0)
    with ThreadPoolExecutor(3) as pool:
        writers = [pool.submit(count_up) for _ in range(3)]
        while not all(writer.done() for writer in writers):
            assert len(read(tmp_path)[1]) == 1
    assert read(tmp_path)[0] == 45


def test_a_claim_leaves_nothing_behind(tmp_path):
    with claimed(tmp_path / "a" / "b"):
        assert (tmp_path / "a" / "b").is_dir()
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o440])
def test_a_save_keeps_the_permissions(tmp_path, mode):
    write(tmp_path)
    for path in tmp_path.iterdir():
        path.chmod(mode)
    write(tmp_path, 2)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {mode}


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP])
def test_a_mount_with_no_locks_and_no_sync_of_folders_saves_and_loads(tmp_path, monkeypatch, code):
    def unsupported(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(os, "fsync", lambda x: stat.S_ISDIR(os.fstat(x).st_mode) and unsupported())
    for version in (1, 2):
        write(tmp_path, version)
        assert read(tmp_path)[0] == version
    assert len(list(tmp_path.iterdir())) == 2

"""`mh.save` and `mh.load` by several ranks, and what goes wrong in them."""

import itertools
import json
import random
import resource
import time

import pytest
import torch
import torch.distributed as dist
from distributed.launch import TIME_LIMIT, Job, on_ranks
from distributed.models import assert_alike, build, contents, joined, train

import manyhot as mh
from manyhot.checkpoint import store

SETTINGS = {"entry": mh.CountFilterEntry(2), "max_rows": 90}


def save_and_go_on(folder):
    model, optimizer = train(*build("Adam", **SETTINGS), range(3))
    mh.save(folder, model, optimizer)
    return contents(model), contents(train(model, optimizer, range(3, 5))[0])


def load_and_go_on(folder):
    model, optimizer = train(*build("Adam", seed=9, **SETTINGS), [9])
    mh.load(folder, model, optimizer)
    return contents(model), contents(train(model, optimizer, range(3, 5))[0])


def run(function, size, *arguments):
    """What all ranks hold at each stage. With a size of 0 there is no process group."""
    results = on_ranks(function, size, *arguments) if size else [function(*arguments)]
    return [joined(stage) for stage in zip(*results, strict=True)]


@pytest.mark.parametrize(("savers", "loaders"), [(0, 2), (2, 0), (2, 2), (2, 3), (3, 2), (4, 1)])
def test_a_checkpoint_loads_at_any_number_of_ranks(savers, loaders, tmp_path):
    saved, unbroken = run(save_and_go_on, savers, tmp_path)
    loaded, resumed = run(load_and_go_on, loaders, tmp_path)
    assert_alike(loaded, saved, 0)
    assert_alike(resumed, unbroken, 0 if savers == loaders else 1e-5)


def shards_read(folder):
    read, read_part = [], store.read_part
    store.read_part = lambda path, *x, **y: read.append(path.name) or read_part(path, *x, **y)
    mh.load(folder, build(**SETTINGS)[0])
    return {entry["shard"] for entry in table_files(folder) if entry["file"] in read}


def table_files(folder):
    return json.loads((folder / "manifest.json").read_text())["groups"]["table items.table"]


def test_a_rank_reads_only_the_shards_that_hold_its_ids(tmp_path):
    on_ranks(save_and_go_on, 3, tmp_path)
    assert on_ranks(shards_read, 3, tmp_path) == [{0}, {1}, {2}]
    assert on_ranks(shards_read, 2, tmp_path) == [{0, 1}, {1, 2}]


def failed_load(folder):
    model, optimizer = train(*build("Adam", **SETTINGS), [9])
    optimizer.param_groups[0]["lr"] = 0.5
    before = contents(model)
    with pytest.raises(ValueError) as caught:
        mh.load(folder, model, optimizer)
    assert_alike(contents(model), before, 0)
    assert optimizer.param_groups[0]["lr"] == 0.5
    return str(caught.value)


@pytest.mark.parametrize("fault", ["damaged", "missing"])
def test_every_rank_names_a_bad_shard_and_stays_as_it_was(fault, tmp_path):
    on_ranks(save_and_go_on, 2, tmp_path)
    path = tmp_path / next(x["file"] for x in table_files(tmp_path) if x["shard"] == 1)
    if fault == "missing":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    assert all(f"{path} is {fault}" in error for error in on_ranks(failed_load, 2, tmp_path))


def failed_save(folder, full_rank):
    model, optimizer = train(*build("Adam", **SETTINGS), [9])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == full_rank:
        # The system then cuts a write short and fails the next, as on a full disk.
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    with pytest.raises(ValueError) as caught:
        mh.save(folder, model, optimizer)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return str(caught.value)


@pytest.mark.parametrize("full_rank", [0, 1])
def test_every_rank_names_the_file_that_found_no_room_and_the_old_one_stays(full_rank, tmp_path):
    saved, _ = run(save_and_go_on, 2, tmp_path)
    files = set(tmp_path.iterdir())
    for error in on_ranks(failed_save, 2, tmp_path, full_rank):
        assert f"cannot save to {tmp_path}" in error and "File too large" in error
        assert f"-{full_rank}-" in error and ".safetensors" in error
    assert set(tmp_path.iterdir()) == files
    assert_alike(run(load_and_go_on, 0, tmp_path)[0], saved, 0)


def separate_folders(root):
    model, _ = build(**SETTINGS)
    own = root / str(dist.get_rank())
    with pytest.raises(ValueError, match="missing here; all ranks need one shared folder"):
        mh.save(own, model)
    own.mkdir(exist_ok=True)
    with pytest.raises(ValueError, match=r"rank 0 cannot see .*-1-0\.safetensors"):
        mh.save(own, model)
    mh.save(own, mh.nn.DynamicEmbedding(4))
    with pytest.raises(ValueError, match="different checkpoints"):
        mh.load(own, model)


def test_ranks_that_share_no_folder_are_told_so(tmp_path):
    on_ranks(separate_folders, 2, tmp_path)


def versioned():
    layer = mh.nn.DynamicEmbedding(4)
    layer.register_buffer("version", torch.zeros(()))
    return layer


def save_forever(folder, first):
    layer, ids = mh.distributed.shard(versioned()), torch.arange(2000)
    for version in itertools.count(first):
        layer.version.fill_(version)
        layer.table.set(ids, layer.version.expand(2000, 4))
        started = time.perf_counter()
        mh.save(folder, layer)
        if dist.get_rank() == 0:
            with (folder.parent / "saved").open("a") as log:
                print(version, time.perf_counter() - started, file=log)


def saves_in(log):
    return [line.split() for line in log.read_text().splitlines()] if log.exists() else []


def test_fifty_kills_while_saving_each_leave_a_whole_checkpoint(tmp_path):
    chance, folder, log, interrupted = random.Random(0), tmp_path / "model", tmp_path / "saved", 0
    for attempt in range(50):
        with Job(save_forever, 2, folder, 10_000 * attempt) as job:
            deadline = time.monotonic() + TIME_LIMIT
            while not (saves := saves_in(log)):
                assert time.monotonic() < deadline and job.processes[0].is_alive()
                time.sleep(0.002)
            time.sleep(chance.uniform(0, 2) * float(saves[0][1]))
            for process in chance.choice([job.processes[:1], job.processes[1:], job.processes]):
                process.kill()
            job.wait()
        layer, confirmed = versioned(), int(saves_in(log)[-1][0])
        mh.load(folder, layer)
        assert layer.version in (confirmed, confirmed + 1)
        assert len(layer.table) == 2000
        assert (layer.table.get(torch.arange(2000)) == layer.version).all()
        interrupted += len(list(folder.iterdir())) > 4
        log.unlink()
    assert interrupted >= 5
    mh.save(folder, layer)
    assert len(list(folder.iterdir())) == 3

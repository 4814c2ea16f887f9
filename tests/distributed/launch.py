"""Run a function as several real processes that meet on loopback."""

import functools
import importlib
import inspect
import multiprocessing
import multiprocessing.forkserver
import os
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

# Far beyond what any job needs, even one that compiles kernels on a busy machine.
TIME_LIMIT = 180


class Job:
    """`function(*arguments)` on `size` ranks. Leaving the `with` block ends those still running."""

    def __init__(self, function, size, *arguments):
        self._folder = tempfile.TemporaryDirectory()
        file = Path(inspect.getfile(function))
        call = f"{file.parent.name}.{file.stem}", function.__name__, arguments
        self.processes = [
            _context().Process(target=_run, args=(call, rank, size, Path(self._folder.name)))
            for rank in range(size)
        ]

    def __enter__(self):
        for process in self.processes:
            process.start()
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()
        self._folder.cleanup()

    def wait(self):
        """Each rank's result, or its traceback, or None if it was killed."""
        deadline = time.monotonic() + TIME_LIMIT
        for process in self.processes:
            process.join(deadline - time.monotonic())
            assert process.exitcode is not None, "the job hangs"
        paths = [Path(self._folder.name, str(rank)) for rank in range(len(self.processes))]
        return [torch.load(path, weights_only=False) if path.exists() else None for path in paths]


def on_ranks(function, size, *arguments):
    with Job(function, size, *arguments) as job:
        results = job.wait()
        assert not any(process.exitcode for process in job.processes), "\n".join(map(str, results))
    return results


@functools.cache
def _context():
    """Ranks fork from one server that has imported torch, which saves each of them seconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["distributed.warm"])
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    with mock.patch.dict(os.environ, settings, PYTHONPATH=os.pathsep.join(sys.path)):
        multiprocessing.forkserver.ensure_running()
    return context


def _run(call, rank, size, folder):
    module, name, arguments = call
    # Longer than the limit, so that a hang cannot pass for an error.
    timeout = timedelta(seconds=2 * TIME_LIMIT)
    try:
        address = f"file://{folder}/store"
        dist.init_process_group("gloo", address, timeout, world_size=size, rank=rank)
        result = getattr(importlib.import_module(module), name)(*arguments)
        dist.barrier()
    except BaseException:
        torch.save(traceback.format_exc(), folder / str(rank))
        sys.exit(1)
    torch.save(result, folder / str(rank))
    dist.destroy_process_group()

"""Run a kernel on several threads.

After each of its own operations torch's OpenMP workers spin for a while, and any other pool
would fight them for the cores. So kernels run on those very workers, started from compiled code
without the GIL. Python threads do the work where no OpenMP runtime is loaded, in a forked child,
where the parent's workers are gone, and within `on_own_threads`.

On two cores, Python threads took 1.2 to 1.5 times as long over a table's step at batches of 2,048
and more, and 1.2 to 1.3 times as long over a softmax.
"""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba._dispatcher import compute_fingerprint
from numba.core import cgutils

from manyhot.kernels.compiler.jit import kernel
from manyhot.kernels.compiler.simd import instruction

# Below this many numbers, waking a worker costs more than it saves.
MIN_WORK = 32_768
# Threads take pieces as they come free, which evens out rows of uneven length.
_PIECES_PER_THREAD = 8
# A Python thread needs the GIL for each piece, and is slower to wake.
_PIECES_PER_OWN_THREAD = 2
_MIN_WORK_ON_OWN_THREADS = 8 * MIN_WORK

_addresses: dict[tuple[Any, bytes], int] = {}


class _Caller(threading.local):
    own_threads = 0


_caller = _Caller()


@contextlib.contextmanager
def on_own_threads(threads: int) -> Iterator[None]:
    """For a caller that keeps torch to one thread: its kernels use this many Python threads.

    Those sleep when idle and are not waited for when late. OpenMP's spin for each other, which
    takes ten times as long once other programs want the cores too.
    """
    before = _caller.own_threads
    _caller.own_threads = threads
    try:
        yield
    finally:
        _caller.own_threads = before


def own_threads() -> int:
    """The number that `on_own_threads` was given, or 0 outside it."""
    return _caller.own_threads


def threads_for(work: int, threads: int) -> int:
    """All the threads or one, for a job that touches `work` numbers.

    Nothing between, because OpenMP ends the workers that a smaller team leaves out.
    """
    least = _MIN_WORK_ON_OWN_THREADS if _caller.own_threads else MIN_WORK
    return threads if work >= least else 1


def run(body: Callable[..., None], count: int, threads: int, *arguments: Any) -> None:
    """Call the kernel `body(start, stop, *arguments)` on pieces that cover `range(count)`.

    Pieces run in any order, so they must write apart, and no result may depend on where they are
    cut. The body returns nothing and never raises. For scratch space of its own, let it count
    parts rather than rows.
    """
    if threads <= 1 or count <= 1:
        body(0, count, *arguments)
        return
    start_team = 0 if _caller.own_threads else _team_starter(os.getpid())
    if start_team:
        step = -(-count // (threads * _PIECES_PER_THREAD))
        _launch(start_team, threads, _address(body, arguments), count, step, arguments)
    else:
        _run_on_pool(body, count, threads, arguments)


def _run_on_pool(
    body: Callable[..., None], count: int, threads: int, arguments: tuple[Any, ...]
) -> None:
    step = -(-count // (threads * _PIECES_PER_OWN_THREAD))
    starts = iter(range(0, count, step))

    def take_pieces() -> None:
        for start in starts:
            body(start, min(start + step, count), *arguments)

    pool = _pool(os.getpid(), threads - 1)
    helpers = [pool.submit(take_pieces) for _ in range(min(threads, count) - 1)]
    try:
        take_pieces()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()


@functools.cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix="manyhot")


@functools.cache
def _team_starter(process: int) -> int:
    """The address of `GOMP_parallel` in the runtime that torch loaded, or 0 if none is usable."""
    forked_without_exec = 0x40
    try:
        # Asking Linux also catches a fork from before this module was imported.
        flags = int(Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[6])
        address = ctypes.cast(ctypes.CDLL(None).GOMP_parallel, ctypes.c_void_p).value
    except (OSError, AttributeError):
        return 0
    return 0 if flags & forked_without_exec else address or 0


def _address(body: Any, arguments: tuple[Any, ...]) -> int:
    """Where the machine code of `body` for these arguments begins."""
    key = body, compute_fingerprint(arguments)
    if key not in _addresses:
        signature = (types.intp, types.intp, *numba.typeof(arguments))
        body.compile(signature)
        compiled = body.overloads[signature]
        if compiled.signature.return_type != types.none:
            raise TypeError(f"{body.__name__} must return nothing to run on several threads")
        _addresses[key] = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    return _addresses[key]


@instruction
def _fork_and_join(_: Any, start_team: Any, threads: Any, job: Any) -> Any:
    """`job` is (address of the body, count, step, arguments)."""
    body_types = (types.intp, types.intp, *job[3])

    def define_worker(context: Any, module: Any, shared_type: Any) -> Any:
        prototype = ir.FunctionType(ir.VoidType(), [shared_type])
        worker = ir.Function(module, prototype, module.get_unique_name("worker"))
        worker.linkage = "internal"
        builder = ir.IRBuilder(worker.append_basic_block())
        take, work, done = (worker.append_basic_block() for _ in range(3))
        cursor, described = (cgutils.gep_inbounds(builder, worker.args[0], 0, i) for i in (0, 1))
        address, count, step, arguments = cgutils.unpack_tuple(builder, builder.load(described), 4)
        builder.branch(take)

        builder.position_at_end(take)
        start = builder.atomic_rmw("add", cursor, step, "monotonic")
        builder.cbranch(builder.icmp_signed("<", start, count), work, done)

        builder.position_at_end(work)
        stop = builder.add(start, step)
        stop = builder.select(builder.icmp_signed("<", stop, count), stop, count)
        body_type = context.call_conv.get_function_type(types.none, body_types)
        body = builder.inttoptr(address, body_type.as_pointer())
        values = [start, stop, *cgutils.unpack_tuple(builder, arguments, len(job[3]))]
        flat = context.get_arg_packer(body_types).as_arguments(builder, values)
        # Numba's convention puts the places of the result and of an exception first.
        places = [cgutils.alloca_once(builder, kind.pointee) for kind in body_type.args[:2]]
        builder.call(body, [*places, *flat])
        builder.branch(take)

        builder.position_at_end(done)
        builder.ret_void()
        return worker

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        state = cgutils.make_anonymous_struct(builder, [cgutils.intp_t(0), values[2]])
        shared = cgutils.alloca_once_value(builder, state)
        worker = define_worker(context, builder.module, shared.type)
        int32 = cgutils.int32_t
        prototype = ir.FunctionType(ir.VoidType(), [worker.type, shared.type, int32, int32])
        starter = builder.inttoptr(values[0], prototype.as_pointer())
        builder.call(starter, [worker, shared, builder.trunc(values[1], int32), int32(0)])

    return types.void(start_team, threads, job), emit


@kernel
def _launch(start_team: int, threads: int, body: int, count: int, step: int, rest: Any) -> None:
    _fork_and_join(start_team, threads, (body, count, step, rest))

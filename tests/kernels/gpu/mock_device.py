"""A torch device that lives in host memory but is as strict as a GPU.

Its tensors refuse `numpy()` and refuse to meet CPU tensors, autograd runs their backward on a
thread of its own, and `waits` lists the operations at which a GPU would make its caller wait.
`launches` lists those that would give it work, and a `Graph` records them to run them again.
Triton's interpreter runs the kernels. Once made, the device stays for the life of the process.
"""

import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from manyhot.kernels import devices
from manyhot.nn import parameter

aten = torch.ops.aten
waits = []
launches = []
# The addresses of the memory that was marked as in use by a stream.
recorded = []

_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "set_"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "repeat_interleave"}
_WAITING |= {"_unique2", "unique_consecutive", "bincount", "isin"}
_ALLOCATING = {"empty", "empty_strided"}
_library = torch.library.Library("_", "IMPL")
_aten_library = torch.library.Library("aten", "IMPL")


@functools.cache
def make():
    from triton.runtime.interpreter import InterpretedFunction

    _setup_privateuseone_for_python_backend("mock")
    torch.mock.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    torch.mock.current_stream = lambda _=None: torch.Stream("cpu")
    torch.mock.Event = _Event
    torch.mock.is_current_stream_capturing = lambda: Graph.capturing is not None
    _library.fallback(_run, "PrivateUse1")
    for operator in (aten.index_put_.default, aten.index_add_.default):
        _aten_library.impl(operator, functools.partial(_run, operator), "PrivateUse1")
    # torch assigns `data` between the CPU and CUDA, but not to a device of this kind.
    parameter.replace_data = _swap_data
    devices._GPU_TYPE = "mock"
    interpret = InterpretedFunction.run

    def run(kernel, *arguments, **options):
        if any(isinstance(x, torch.Tensor) and x.is_cpu for x in tree_leaves(arguments)):
            raise ValueError("a kernel was given a CPU tensor")
        on_host = tree_map(_on_host, arguments)
        _launch(kernel.fn.__name__, lambda: interpret(kernel, *on_host, **options))

    InterpretedFunction.run = run
    return torch.device("mock:0")


class Graph:
    """As a CUDA graph, but the work also runs while it is captured."""

    capturing = None

    def __init__(self):
        self._work = []

    def __enter__(self):
        Graph.capturing = self
        waits.clear()
        return self

    def __exit__(self, kind, *_):
        Graph.capturing = None
        assert kind or not waits, f"a capture cannot wait: {waits}"

    def replay(self):
        with torch.no_grad():
            for work in self._work:
                work()


class _Event:
    """The device is always behind: it has passed an event once the host has recorded another."""

    latest = None

    def record(self, stream):
        _Event.latest = self

    def query(self):
        assert Graph.capturing is None
        return _Event.latest is not self

    def synchronize(self):
        waits.append("event")
        _Event.latest = None


def _launch(name, work, *, again=None):
    launches.append(name)
    result = work()
    if Graph.capturing:
        Graph.capturing._work.append(functools.partial(again, result) if again else work)
    return result


def _swap_data(old, new):
    with torch._C.DisableTorchFunctionSubclass():
        torch._C._swap_tensor_impl(old, new.detach().requires_grad_(old.requires_grad))


def _is_mock(x):
    return isinstance(x, torch.Tensor) and x.device.type == "mock"


def _alias(x, blank):
    """Point the empty tensor `blank` at the memory of `x`."""
    theirs = x.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        theirs.data_ptr(), blank.device, theirs.nbytes()
    )
    storage.owner = theirs
    layout = x.storage_offset(), x.shape, x.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEYS, blank, storage, *layout)
    return blank


def _on_host(x):
    if isinstance(x, torch.device):
        return torch.device("cpu")
    if not _is_mock(x):
        return x
    blank = torch.empty(x.shape if x.numel() == 0 else 0, dtype=x.dtype, device="cpu")
    return _alias(x, blank) if x.numel() else blank


def _on_device(x):
    if not isinstance(x, torch.Tensor):
        return x
    return _alias(x, torch._C._acc.create_empty_tensor((0,), x.dtype))


def _run(operator, *args, **kwargs):
    name = operator.overloadpacket.__name__
    if name in _VIEWS:
        return operator.redispatch(_CPU_KEYS, *args, **kwargs)
    if name == "_copy_from":
        source, target, *non_blocking = args
        if source.device != target.device and source.numel() and not any(non_blocking):
            waits.append(f"copy to {target.device.type}")
        _launch("copy", functools.partial(_on_host(target).copy_, _on_host(source)))
        return target
    if name == "_assert_async":
        return _launch(name, functools.partial(operator, _on_host(args[0]), *args[1:]))
    if name == "record_stream":
        recorded.append(args[0].data_ptr())
        return None
    if name == "resize_":
        return args[0] if list(args[0].shape) == args[1] else _resize(*args[:2])

    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if name in _INDEXING:
        indices = [x for x in args[1] if x is not None]
        waits.extend(name for x in indices if x.is_cpu or x.dtype == torch.bool)
        tensors = [x for x in tensors if not any(x is index for index in indices)]
    if any(x.is_cpu and x.dim() for x in tensors):
        raise RuntimeError(f"{operator} expected all tensors to be on the same device")
    if name in _WAITING:
        waits.append(name)

    hosts = {id(x): _on_host(x) for x in tensors if _is_mock(x)}
    host_args, host_kwargs = tree_map(lambda x: hosts.get(id(x), _on_host(x)), (args, kwargs))
    # Numbers that torch had wrapped as tensors arrive bare, and fit another overload.
    pairs = zip(operator._schema.arguments, args, strict=False)
    if any(str(x.type) == "Tensor" and not isinstance(given, torch.Tensor) for x, given in pairs):
        operator = operator.overloadpacket
    work = functools.partial(operator, *host_args, **host_kwargs)

    def again(first):
        for old, new in zip(tree_leaves(first), tree_leaves(work()), strict=True):
            if isinstance(old, torch.Tensor) and old is not new:
                old.copy_(new)

    result = work() if name in _ALLOCATING else _launch(name, work, again=again)
    originals = {id(hosts[id(x)]): x for x in tensors if _is_mock(x)}
    for x in originals.values():
        if x.shape != hosts[id(x)].shape:
            _alias(hosts[id(x)], x)
    return tree_map(lambda x: originals[id(x)] if id(x) in originals else _on_device(x), result)


def _resize(x, shape):
    assert x.numel() == 0, "only an empty tensor can be resized"
    return _alias(torch.empty(shape, dtype=x.dtype, device="cpu"), x)

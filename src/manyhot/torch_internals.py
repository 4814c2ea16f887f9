"""Every private name of PyTorch that manyhot uses, each with its reason.

No other module names one. Each has a test of what it does, so a change in PyTorch fails there.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, ParamSpec, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _pytree
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.data._utils.collate import default_collate_fn_map

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_frames: Any = torch._C._dynamo.eval_frame
_Subclass = TypeVar("_Subclass", bound=Tensor)

# Tensors

# The functions under which clipping and GradScaler reach a subclass's `__torch_function__`.
FOREACH_NORM = "_foreach_norm"
FOREACH_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"


def as_plain_tensors() -> AbstractContextManager[Any]:
    """A context in which subclasses act as tensors. The public way converts each result back."""
    context: AbstractContextManager[Any] = torch._C.DisableTorchFunctionSubclass()
    return context


def make_leaf(kind: type[_Subclass], values: Tensor, requires_grad: bool) -> _Subclass:
    """A leaf of this subclass. `Parameter.__new__` would call methods that a table's refuses."""
    return Tensor._make_subclass(kind, values, requires_grad)


def replace_data(tensor: Tensor, values: Tensor) -> None:
    """`tensor.data = values`, for a subclass that refuses that to its users."""
    with as_plain_tensors():
        torch._C.TensorBase.data.__set__(tensor, values)  # type: ignore[attr-defined]


def requires_grad(tensor: Tensor) -> bool:
    """`tensor.requires_grad`, without the slow way round a subclass's `__torch_function__`."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.requires_grad


def times_written(tensor: Tensor) -> int:
    """A count that rises at each change in place. Nothing else tells of one."""
    return int(tensor._version)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or itself. Unlike an address, a graph can trace it."""
    return tensor if tensor._base is None else tensor._base


def has_own_memory(tensor: Tensor) -> bool:
    """Whether its numbers lie at its address, unlike those of lazy zeros, negations and batches."""
    return torch._C._has_storage(tensor) and tensor.data_ptr() != 0 and not tensor.is_neg()


def operators_are_watched() -> bool:
    """Whether a mode, a transform, a tracer or the profiler expects to see each operator."""
    return (
        is_in_torch_dispatch_mode()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        # A compiled function may run parts as they stand, and still trace what those call.
        or _frames.get_eval_frame_callback() is not None
        or torch._C._autograd._profiler_enabled()
    )


def map_leaves(function: Callable[[Any], Any], nest: Any, whole: type) -> Any:
    """Apply a function within lists, dicts and registered classes, but not within a `whole`.

    The public way needs optree.
    """
    return _pytree.tree_map(function, nest, is_leaf=lambda x: isinstance(x, whole))


def register_container(
    kind: type,
    attributes: tuple[str, ...],
    context_of: Callable[[Any], list[Any]],
    rebuild: Callable[[list[Any], list[Any]], Any],
) -> None:
    """Let an exported graph take and give a class, as the tensors in its `attributes`.

    `rebuild` makes an object of those and its context, which is JSON. The public way takes only
    dataclasses.
    """

    def flatten(value: Any) -> tuple[list[Any], Any]:
        return [getattr(value, name) for name in attributes], context_of(value)

    def flatten_with_keys(value: Any) -> tuple[list[Any], Any]:
        return [(_pytree.GetAttrKey(x), getattr(value, x)) for x in attributes], context_of(value)

    _pytree.register_pytree_node(
        kind,
        flatten,
        lambda tensors, context: rebuild(list(tensors), context),
        serialized_type_name=f"manyhot.{kind.__name__}",
        flatten_with_keys_fn=flatten_with_keys,
    )


def register_collation(kind: type, collate: Callable[[list[Any]], Any]) -> None:
    """Tell a DataLoader how to make a batch of a class. Torch's docs name this private dict."""
    default_collate_fn_map[kind] = lambda samples, collate_fn_map=None: collate(samples)


class MarkedTensor(Tensor):
    """A tensor whose class is only a mark. Operations on it give plain tensors, at no cost."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


# Autograd


def has_tangent(tensor: Tensor) -> bool:
    """Whether forward-mode autograd follows it. Asking for the level first can be traced."""
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def next_node_number() -> int:
    """The number that autograd will give this thread's next node, which puts lookups in order."""
    return int(torch._C._autograd._get_sequence_nr())


def running_node_number() -> int | None:
    """The number of the node whose backward is running, which tells what is being recomputed."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def is_in_backward() -> bool:
    """Whether backward is running. A forward pass in it is one that checkpointing repeats."""
    return bool(torch._C._current_graph_task_id() != -1)


def is_in_custom_forward() -> bool:
    """Whether an autograd.Function's forward is running. Unlike no_grad, it stops tangents too."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def will_be_recomputed() -> bool:
    """Whether code that runs without gradients will run again with them, in backward.

    That is the way of reentrant checkpointing, unless it was itself called under `no_grad`. Only
    the node that it has made can tell, and only the frame of its `forward` leads there.
    """
    if not is_in_custom_forward():
        return False
    nodes = []
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "forward" and frame.f_code.co_argcount:
            first = frame.f_locals.get(frame.f_code.co_varnames[0])
            if isinstance(first, torch._C._FunctionBase):
                nodes.append(first)
        frame = frame.f_back
    # A Function with `setup_context` is not handed its node.
    return not nodes or any(node.next_functions for node in nodes)


def saved_tensors_are_hooked() -> bool:
    """Whether hooks take what backward needs, as checkpointing's do to drop and recompute it."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def backward_reaches(node: Any) -> bool:
    """Whether this backward pass will run the node. `needs_input_grad` ignores `inputs=`."""
    return bool(torch._C._will_engine_execute_node(node))


def backward_retains_graph() -> bool:
    """Whether a node must keep what it holds besides saved tensors, which torch frees itself."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


# The compiler


def outside_graphs(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """As `torch.compiler.disable`, but it neither imports nor calls a compiler that is not at work.

    That import takes seconds, and each call several microseconds.
    """
    disabled = _disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if _frames.get_eval_frame_callback() is None:
            return function(*args, **kwargs)
        return disabled(*args, **kwargs)

    # The compiler must neither trace into `call`, nor compile it as a function of its own.
    call._torchdynamo_disable = True  # type: ignore[attr-defined]
    skip_this_frame = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT
    strategy = _frames._FrameExecStrategy(*skip_this_frame)
    _frames.set_code_exec_strategy(call.__code__, strategy)  # type: ignore[attr-defined]
    return call


def graph_break_error(message: str) -> Exception:
    """The one error on which the compiler runs the code as it stands, instead of failing."""
    return torch._dynamo.exc.Unsupported(message)


def assume(condition: Any) -> None:
    """Tell the compiler a fact about a size that it cannot know. It is checked at run time."""
    torch._check(condition)  # type: ignore[no-untyped-call]


def assert_in_graph(condition: Tensor, message: str) -> None:
    """Check a tensor of one flag without reading it, which would break the graph."""
    torch._assert_async(condition, message)


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside the wrapper of `torch.compile`, which changes every parameter's name."""
    return getattr(module, "_orig_mod", module)


# Optimizers


def with_step_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    """Torch's own wrapper of `step`, less its label while no profiler runs.

    That label adds a tenth to a lookup, backward and step of up to a few thousand IDs.
    """
    labelled = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def call(*args: Any, **kwargs: Any) -> Any:
        if operators_are_watched():
            return labelled(*args, **kwargs)
        optimizer = args[0]
        for hooks in (_global_optimizer_pre_hooks, optimizer._optimizer_step_pre_hooks):
            for hook in hooks.values():
                args, kwargs = hook(optimizer, args, kwargs) or (args, kwargs)
        result = step(*args, **kwargs)
        for hooks in (optimizer._optimizer_step_post_hooks, _global_optimizer_post_hooks):
            for hook in hooks.values():
                hook(optimizer, args, kwargs)
        return result

    # This keeps torch from wrapping it again.
    call.hooked = True  # type: ignore[attr-defined]
    return call


def _without_compiler(method: Any) -> Any:
    return outside_graphs(method.__wrapped__)


class LightOptimizer(torch.optim.Optimizer):
    """Torch's base class, whose methods would import the compiler just to turn it off."""

    add_param_group = _without_compiler(torch.optim.Optimizer.add_param_group)
    state_dict = _without_compiler(torch.optim.Optimizer.state_dict)
    load_state_dict = _without_compiler(torch.optim.Optimizer.load_state_dict)
    zero_grad = _without_compiler(torch.optim.Optimizer.zero_grad)


# Modules

# What DDP, `torch.compile`, activation checkpointing and FSDP call the module that they wrap.
WRAPPER_NAMES = frozenset(
    {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
)


def module_versions(state_dict: Mapping[str, Any]) -> Any:
    """What modules such as BatchNorm read to tell their saved layouts apart."""
    return getattr(state_dict, "_metadata", {})


def set_module_versions(state_dict: Any, versions: Any) -> None:
    state_dict._metadata = versions


class OpaqueWeightModule(nn.Module):
    """A module that converts, saves and loads its parameter `weight` by itself.

    The public hooks run beside torch's handling of a parameter, and not in its place.
    """

    def _convert_weight(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Follow `to`, `double` and their like, which do `convert` to each tensor."""
        raise NotImplementedError

    def _save_weight(self, prefix: str) -> dict[str, Any]:
        """The entries of `state_dict` that stand for the weight."""
        raise NotImplementedError

    def _load_weight(self, state: dict[str, Any], prefix: str) -> list[str]:
        """Take those entries out of `state`. Returns the missing keys, or raises ValueError."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._convert_weight(fn)
        weight = self._parameters["weight"]
        self._parameters["weight"] = None
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._parameters["weight"] = weight
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        others: dict[str, Any] = {}
        super()._save_to_state_dict(others, prefix, keep_vars=True)
        del others[prefix + "weight"]
        for key, value in others.items():
            detach = isinstance(value, Tensor) and not keep_vars
            destination[key] = value.detach() if detach else value
        destination.update(self._save_weight(prefix))

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        others = dict(state_dict)
        try:
            missing_keys.extend(self._load_weight(others, prefix))
        except ValueError as error:
            error_msgs.append(str(error))
        if others.pop(prefix + "weight", None) is not None:
            unexpected_keys.append(prefix + "weight")
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if prefix + "weight" in missing_keys:
            missing_keys.remove(prefix + "weight")


# Training on several ranks


class GradScalerWithVote(torch.amp.GradScaler):
    """A GradScaler whose subclass decides what counts as an overflow. Torch has no hook there."""

    def _agree_on_overflow(self, found_here: bool) -> bool:
        raise NotImplementedError

    def _unscale_grads_(self, *args: Any, **kwargs: Any) -> dict[torch.device, Tensor]:
        with as_plain_tensors():
            flags: dict[torch.device, Tensor] = super()._unscale_grads_(*args, **kwargs)
        if self._agree_on_overflow(any(flag.item() for flag in flags.values())):
            for flag in flags.values():
                flag.fill_(1)
        return flags


def timeout_of(group: "dist.ProcessGroup") -> timedelta:
    """A group's timeout. A new group gets torch's default, and not the one that the user chose."""
    timeout: timedelta = group._get_backend(group._device_types[0]).options._timeout
    return timeout


def hide_from_ddp(module: nn.Module, names: list[str]) -> None:
    """Keep DistributedDataParallel from broadcasting and averaging these parameters."""
    module._ddp_params_and_buffers_to_ignore = names  # type: ignore[assignment]

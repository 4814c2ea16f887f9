"""Each private name of torch still does what manyhot uses it for, and no other module has one."""

import ast
import collections
import inspect
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from table.support import run_python
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.checkpoint import checkpoint

from manyhot import torch_internals as internals

SOURCE = Path(internals.__file__).parent
CALLS = collections.Counter()


class Spy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        CALLS[func.__name__] += 1
        with internals.as_plain_tensors():
            return func(*args, **(kwargs or {}))


def leaf():
    return torch.ones((), requires_grad=True)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(path):
    """Those that the file imports from torch or reaches from it, and its other private names."""
    from_torch, others = set(), set()
    for node in ast.walk(ast.parse(path.read_text())):
        dotted = []
        if isinstance(node, ast.ImportFrom):
            dotted = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            dotted = [alias.name for alias in node.names]
        elif isinstance(node, ast.Attribute):
            # Names among the arguments of a call are met on their own.
            dotted = [ast.unparse(node).partition("(")[0]]
            if is_private(node.attr) and ast.unparse(node.value) != "self":
                others.add(node.attr)
        for root, *rest in (name.split(".") for name in dotted):
            if root in ("torch", "nn", "dist", "Tensor"):
                from_torch.update(filter(is_private, rest))
    return from_torch, others


def test_no_other_module_names_a_private_part_of_torch():
    members = {*dir(torch.Tensor), *dir(nn.Module()), *dir(dist.ProcessGroup)}
    known = members | private_names(Path(internals.__file__))[1]
    found = {}
    for path in SOURCE.rglob("*.py"):
        if "import torch" in path.read_text():
            from_torch, others = private_names(path)
            if names := from_torch | others & known:
                found[path.name] = names
    assert list(found) == ["torch_internals.py"], found


def test_a_leaf_is_made_and_refilled_without_calling_its_class():
    CALLS.clear()
    spy = internals.make_leaf(Spy, torch.zeros(2), True)
    internals.replace_data(spy, torch.ones(3, dtype=torch.float64))
    assert internals.requires_grad(spy)
    assert type(spy) is Spy and not CALLS
    assert spy.is_leaf and spy.requires_grad and spy.tolist() == [1, 1, 1]


def test_clipping_and_scaling_reach_a_subclass_under_these_names():
    weight, scaler = nn.Parameter(torch.ones(2)), torch.amp.GradScaler("cpu")
    weight.grad = torch.ones(2).as_subclass(Spy)
    nn.utils.get_total_norm([weight.grad], foreach=True)
    scaler.scale(torch.ones(()))
    scaler.unscale_(torch.optim.SGD([weight]))
    assert {internals.FOREACH_NORM, internals.FOREACH_UNSCALE} <= set(CALLS)


def test_views_and_writes():
    tensor = torch.zeros(4)
    before = internals.times_written(tensor)
    tensor[1:].add_(1)
    assert internals.times_written(tensor) > before
    assert internals.base_of(tensor[1:][1:]) is internals.base_of(tensor) is tensor


def test_lazy_and_batched_tensors_have_no_memory_of_their_own():
    seen = []
    torch.vmap(lambda x: seen.append(internals.has_own_memory(x)) or x)(torch.ones(2))
    others = torch.ones(1, device="meta"), torch.tensor([1j]).conj().imag, torch.ones(3)[1:]
    assert [*seen, *map(internals.has_own_memory, others)] == [False, False, False, True]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_whatever_watches_operators_is_noticed():
    seen = []

    def look(x):
        seen.append(internals.operators_are_watched())
        return x + 1

    x = torch.ones(2)
    torch.vmap(look)(x)
    torch.jit.trace(look, x, check_trace=False)
    make_fx(look)(x)
    with torch.profiler.profile():
        look(x)
    skipped = torch.compiler.disable(look, recursive=False)
    torch.compile(lambda x: skipped(x), backend="eager")(x)
    look(x)
    assert seen == [True] * 5 + [False]


def test_leaves_are_mapped_within_their_containers():
    pair = collections.namedtuple("Pair", "first second")
    mapped = internals.map_leaves(str, {"a": [1, pair(2, 3)]}, whole=set)
    assert mapped == {"a": ["1", ("2", "3")]} and type(mapped["a"][1]) is pair


def test_tangents_are_seen():
    plain = torch.ones(1)
    assert not internals.has_tangent(plain)
    with forward_ad.dual_level():
        assert internals.has_tangent(forward_ad.make_dual(plain, plain))


@pytest.mark.parametrize("retain", [True, False])
def test_a_node_can_ask_about_its_backward_pass(retain):
    seen = {}

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, first, second):
            return first * second

        @staticmethod
        def backward(ctx, grad):
            seen["running"] = internals.is_in_backward(), internals.running_node_number()
            seen["reached"] = [internals.backward_reaches(node) for node, _ in ctx.next_functions]
            seen["retained"] = internals.backward_retains_graph()
            return grad, grad

    first, second = leaf(), leaf()
    number = internals.next_node_number()
    Product.apply(first, second).backward(inputs=[second], retain_graph=retain)
    assert seen == {"running": (True, number), "reached": [False, True], "retained": retain}
    assert not internals.is_in_backward() and internals.running_node_number() is None


@pytest.mark.parametrize("reentrant", [True, False])
def test_each_kind_of_checkpointing_has_its_mark(reentrant):
    def marks():
        return internals.is_in_custom_forward(), internals.saved_tensors_are_hooked()

    seen = []
    checkpoint(lambda x: seen.append(marks()) or x, leaf(), use_reentrant=reentrant)
    assert seen == [(reentrant, not reentrant)]
    for context in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with context():
            assert marks() == (False, False)


def test_the_compiler_passes_over_what_is_outside_graphs():
    is_compiling = internals.outside_graphs(lambda: torch.compiler.is_compiling())
    compiled = torch.compile(lambda x: x + is_compiling(), backend="eager")
    assert compiled(torch.zeros(())) == 0
    # Nor does it trace what is called from there.
    inner = internals.outside_graphs(lambda x: (lambda y: y + torch.compiler.is_compiling())(x))
    assert torch.compile(lambda x: inner(x * 2) * 2, backend="eager")(torch.zeros(())) == 0
    assert isinstance(internals.graph_break_error("why"), torch._dynamo.exc.TorchDynamoException)


def test_a_step_runs_its_hooks_as_torch_does():
    calls = []

    class Plain(torch.optim.Optimizer):
        def step(self, number):
            calls.append(number)

    class Ours(Plain):
        step = internals.with_step_hooks(Plain.step)

    def double(optimizer, args, kwargs):
        return (args[0], 2 * args[1]), kwargs

    with (
        register_optimizer_step_pre_hook(lambda _, args, __: calls.append(f"before {args[1]}")),
        register_optimizer_step_post_hook(lambda *_: calls.append("last")),
    ):
        for kind in (Plain, Ours):
            optimizer = kind([leaf()], {})
            optimizer.register_step_pre_hook(double)
            optimizer.register_step_post_hook(lambda *_: calls.append("after"))
            optimizer.step(1)
    assert calls == ["before 1", 2, "after", "last"] * 2
    with torch.profiler.profile() as profile:
        optimizer.step(1)
    assert [event.name for event in profile.events()] == ["Optimizer.step#Ours.step"]


def test_facts_for_the_compiler_are_checked():
    with pytest.raises(RuntimeError):
        internals.assume(False)
    with pytest.raises(RuntimeError, match="unequal"):
        internals.assert_in_graph(torch.tensor(False), "unequal")


def test_a_modules_wrapper_and_versions():
    module = nn.BatchNorm1d(1)
    assert internals.uncompiled(torch.compile(module, backend="eager")) is module
    assert internals.module_versions(module.state_dict())[""]["version"] >= 2
    # BatchNorm expects this key only of its second version.
    state = collections.OrderedDict(module.state_dict())
    del state["num_batches_tracked"]
    internals.set_module_versions(state, {"": {"version": 2}})
    assert module.load_state_dict(state, strict=False).missing_keys == ["num_batches_tracked"]


def test_a_module_handles_its_opaque_weight_and_torch_the_rest():
    class Layer(internals.OpaqueWeightModule, nn.Linear):
        def _convert_weight(self, convert):
            self.kind = convert(torch.ones(1)).dtype

        def _save_weight(self, prefix):
            return {f"{prefix}kind": self.kind}

        def _load_weight(self, state, prefix):
            self.kind = state.pop(f"{prefix}kind")
            return []

    source, target = (nn.Sequential(Layer(2, 2)) for _ in range(2))
    state = source.double().state_dict()
    assert (source[0].weight.dtype, source[0].bias.dtype) == (torch.float32, torch.float64)
    assert list(state) == ["0.bias", "0.kind"]
    target.load_state_dict(state)
    assert target[0].kind == torch.float64 and target[0].bias.tolist() == source[0].bias.tolist()


def test_a_scalers_vote_skips_the_step():
    class Outvoted(internals.GradScalerWithVote):
        def _agree_on_overflow(self, found_here):
            return not found_here

    weight, scaler = nn.Parameter(torch.ones(())), Outvoted("cpu")
    scaler.scale(weight * 2).backward()
    scaler.step(torch.optim.SGD([weight], lr=1))
    assert weight == 1


def test_a_groups_timeout_and_what_ddp_leaves_alone(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    timeout, module = timedelta(seconds=77), nn.Linear(2, 2)
    dist.init_process_group("gloo", timeout=timeout, store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert internals.timeout_of(dist.group.WORLD) == timeout
        internals.hide_from_ddp(module, ["bias"])
        assert nn.parallel.DistributedDataParallel(module).parameters_to_ignore == {"bias"}
    finally:
        dist.destroy_process_group()


def test_a_custom_forward_tells_whether_its_backward_can_come():
    answers = []

    def note(x):
        answers.append(internals.will_be_recomputed())
        return x * 2

    for enabled in (True, False):
        with torch.set_grad_enabled(enabled):
            torch.utils.checkpoint.checkpoint(note, leaf(), use_reentrant=True)
            note(leaf())
    assert answers == [True, False, False, False]


def test_a_registered_container_passes_through_an_exported_graph():
    class Box:
        def __init__(self, content):
            self.content = content

    class Double(nn.Module):
        def forward(self, box):
            return Box(2 * box.content)

    internals.register_container(Box, ("content",), lambda _: [], lambda parts, _: Box(*parts))
    exported = torch.export.export(Double(), (Box(torch.zeros(())),)).module()
    assert exported(Box(torch.ones(()))).content == 2
    assert internals.map_leaves(type, [Box(1)], whole=Box) == [Box]


def test_a_marked_tensor_is_collated_its_own_way_and_passes_no_mark_on():
    class Marked(internals.MarkedTensor):
        pass

    internals.register_collation(Marked, torch.cat)
    sample = torch.ones(2).as_subclass(Marked)
    (joined,) = torch.utils.data.default_collate([[sample], [sample]])
    assert joined.shape == (4,) and type(joined) is torch.Tensor


def test_wrappers_call_their_modules_by_these_names():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE

    inner = nn.Linear(1, 1)
    wrappers = nn.DataParallel(inner), torch.compile(inner), checkpoint_wrapper(inner)
    names = {name for wrapper in wrappers for name, _ in wrapper.named_children()}
    assert names | {FSDP_WRAPPED_MODULE} == internals.WRAPPER_NAMES


def test_each_name_has_a_test():
    own = Path(__file__).read_text()
    names = [
        name
        for name, value in vars(internals).items()
        if name.isupper() or inspect.getmodule(value) is internals
    ]
    assert [x for x in names if x[0] != "_" and f"internals.{x}" not in own] == []


def test_an_optimizer_does_not_import_the_compiler():
    source = """
        import torch, manyhot as mh
        optimizer = mh.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=1)
        assert isinstance(optimizer, mh.torch_internals.LightOptimizer)
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.zero_grad(set_to_none=False)
        print("torch._dynamo" in sys.modules)
        """
    assert run_python(source) == "False\n"

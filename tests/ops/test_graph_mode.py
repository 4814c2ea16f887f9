"""What holds for every operator: graphs, threads, repeatability and offsets changed late."""

import pytest
import torch
from ops.support import offsets_of, too_large_to_interpret
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import manyhot as mh
from manyhot.nn.fun_hash import FunHashLinear

LAYER = FunHashLinear(9, 50, num_hashes=2)


@mh.fuse
def blend(out, a, b, t):
    out[:] = a * t + b * (1 - t)


def softmax(x, columns, offsets, dense):
    return mh.csr_softmax(mh.Ragged(x, offsets) * 2).values


def component_softmax(x, columns, offsets, dense):
    shape = offsets.shape[0] - 1, dense.shape[0]
    return mh.sparse_matrix_softmax(shape, 0, offsets, columns, x[:, 0])[4]


def attention(x, columns, offsets, dense):
    heads = dense.reshape(-1, 4, 8)
    return mh.csr_attention(heads, heads * 2, heads + 1, mh.Ragged(columns, offsets))


def pool(x, columns, offsets, dense):
    return mh.pool(mh.Ragged(x, offsets), "sqrtn", weights=x[:, 0])


def fun_hash(x, columns, offsets, dense):
    return mh.fun_hash(x[:, 0], columns * 977, columns, dense[0], dense[1, :2], num_outputs=9)


def layer(x, columns, offsets, dense):
    return LAYER(mh.Ragged(columns, offsets), x[:, 0]) + LAYER(dense)


def ftrl(x, columns, offsets, dense):
    var, accum, linear = (dense.detach()[:, :3].abs() for _ in range(3))
    return mh.sparse_apply_ftrl(var, accum, linear, x.detach(), columns, lr=0.1, l1=0.01)[0]


def fused(x, columns, offsets, dense):
    out = x.detach().clone()
    blend(out[:, 1:], mh.rows(dense.detach()[:, :2], columns), out[:, 1:], 0.25)
    return out


EVERY_OPERATOR = pytest.mark.parametrize(
    "function", [softmax, component_softmax, attention, pool, fun_hash, layer, ftrl, fused]
)


def make_inputs(rows, device):
    LAYER.to(device)
    offsets = offsets_of((torch.arange(rows) * 7 % 12).tolist(), device)
    entries = int(offsets[-1])
    x, dense = (
        torch.randn(n, device=device, requires_grad=True) for n in [(entries, 3), (rows, 32)]
    )
    return x, torch.randint(rows, (entries,), device=device), offsets, dense


def result_and_gradients(function, inputs):
    out = function(*inputs)
    if not out.requires_grad:
        return [out]
    grad = torch.linspace(-1, 1, out.numel(), device=out.device).reshape(out.shape)
    return [out, *torch.autograd.grad(out, [inputs[0], inputs[3]], grad, materialize_grads=True)]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@EVERY_OPERATOR
def test_one_graph_serves_all_shapes(function, device):
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, stance in ((5, "default"), (11, "fail_on_recompile"), (40, "fail_on_recompile")):
        inputs = make_inputs(rows, device)
        with torch.compiler.set_stance(stance):
            actual = result_and_gradients(compiled, inputs)
        torch.testing.assert_close(actual, result_and_gradients(function, inputs))


def test_inductor(device):
    def everything(*inputs):
        parts = [f(*inputs).flatten() for f in (softmax, attention, pool, fun_hash, ftrl, fused)]
        return torch.cat(parts)

    compiled = torch.compile(everything, fullgraph=True, dynamic=True)
    with torch.no_grad():
        for rows in (5, 11):
            inputs = make_inputs(rows, device)
            torch.testing.assert_close(compiled(*inputs), everything(*inputs))


def test_numbers_change_without_a_new_graph(device):
    def step(state, indices, rate):
        mh.sparse_apply_ftrl(state[0], state[1], state[2], state[3, :2], indices, lr=rate)
        blend(state[3], state[0], state[3], rate)

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    ours, eager = torch.ones(4, 9, device=device), torch.ones(4, 9, device=device)
    indices = torch.tensor([7, 2], device=device)
    for rate, stance in ((0.1, "default"), (0.2, "fail_on_recompile"), (0.3, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            compiled(ours, indices, rate)
        step(eager, indices, rate)
    assert torch.equal(ours, eager)
    with pytest.raises(ValueError, match="lr"):
        compiled(ours, indices, -0.1)


def test_a_graph_sees_overlaps_as_eager_mode_does(device):
    @mh.fuse
    def double_then_copy(x, out, source):
        x *= 2
        out[:] = source

    def run(x, out, shift):
        double_then_copy(x[:9], out, x[shift : 9 + shift])

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    x, out = torch.ones(10, device=device), torch.ones(9, device=device)
    compiled(x, out, 0)
    assert out.tolist() == [2] * 9
    with pytest.raises(ValueError, match="partly overlaps"):
        compiled(x, out, 1)


@EVERY_OPERATOR
def test_opcheck(function, device):
    calls = {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "manyhot":
                calls[operator] = tree_map_only(torch.Tensor, lambda x: x.detach().clone(), args)
            return operator(*args, **(kwargs or {}))

    with Recorder():
        result_and_gradients(function, make_inputs(5, device))
    assert calls
    for operator, arguments in calls.items():
        assert torch.Tag.cudagraph_unsafe in operator.tags
        if not operator._schema.is_mutable and "backward" not in operator.name():
            tree_map_only(
                torch.Tensor, lambda x: x.requires_grad_(x.is_floating_point()), arguments
            )
        torch.library.opcheck(operator, arguments)


@too_large_to_interpret
@EVERY_OPERATOR
def test_results_repeat_bit_for_bit_on_any_number_of_threads(function, device, request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    inputs, runs = make_inputs(7000, device), []
    for count in (1, 3):
        torch.set_num_threads(count)
        runs.append(result_and_gradients(function, inputs))
        assert torch.get_num_threads() == count
    # torch's own sums and matrix products do depend on the threads.
    tolerance = {"fun_hash": 1e-3, "layer": 1e-4}.get(function.__name__, 0)
    torch.testing.assert_close(*runs, rtol=0, atol=tolerance)
    torch.testing.assert_close(result_and_gradients(function, inputs), runs[1], rtol=0, atol=0)


@pytest.mark.parametrize("function", [softmax, attention, pool, layer])
def test_offsets_spoilt_later_raise_in_graphs_and_backward(function, device):
    inputs = make_inputs(5, device)
    out = function(*inputs)
    # Through `data` the change escapes autograd's notice.
    inputs[2].data[2] = 2**40
    if device.type == "cpu":
        with pytest.raises(ValueError, match="never fall"):
            out.sum().backward()
    else:
        # A GPU checks again only after a change that torch has counted, but stays in bounds.
        out.sum().backward()
        inputs[2].add_(0)
    with pytest.raises(ValueError, match="never fall"):
        torch.compile(function, fullgraph=True, backend="eager")(*inputs)


@EVERY_OPERATOR
def test_inputs_stay_resizable(function, device):
    inputs = make_inputs(5, device)
    result_and_gradients(function, inputs)
    assert all(x.untyped_storage().resizable() for x in inputs)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, rows: mh.csr_attention(x[:, None], y[:, None], y[:, None], rows),
        lambda x, y, rows: mh.pool(rows.with_values(x), "mean", weights=y[:, 0]),
        lambda x, y, rows: mh.fun_hash(x[:, 0], rows.values, rows.values, y[0], num_outputs=3),
    ],
    ids=["attention", "pool", "fun_hash"],
)
def test_under_autocast_mixed_types_become_float32(function, device):
    x, y = (torch.rand(3, 4, device=device, requires_grad=True) for _ in range(2))
    rows = mh.Ragged.from_lists([[0, 2], [], [1]]).to(device)
    half = x.bfloat16()
    with torch.autocast(device.type, torch.bfloat16):
        actual = function(half, y, rows)
    expected = function(half.float(), y, rows)
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(z.sum(), (half, y)) for z in (actual, expected))
    torch.testing.assert_close(*gradients)
    with pytest.raises(TypeError, match="bfloat16"):
        function(half, y, rows)


def test_lazy_tensors_reach_the_kernels_as_plain_ones():
    offsets, x = torch.tensor([0, 1]), torch.ones(1, requires_grad=True)
    negated = torch.tensor([2j]).conj().imag
    assert mh.pool(mh.Ragged(negated, offsets), "sum").tolist() == [-2]
    # The gradient of `sgn` is a tensor of zeros without memory.
    mh.pool(mh.Ragged(x, offsets), "sum").sgn().sum().backward()
    assert x.grad.tolist() == [0]


def test_the_profiler_sees_operators():
    with torch.profiler.profile() as profile:
        mh.pool(mh.Ragged.from_lists([[1.0]]), "sum")
    assert "manyhot::pool" in {event.name for event in profile.events()}


def test_unsupported_derivatives_raise(device):
    x, *rest = make_inputs(5, device)
    (grad,) = torch.autograd.grad(softmax(x, *rest).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        grad.sum().backward()
    with forward_ad.dual_level(), pytest.raises(ValueError, match="forward-mode"):
        softmax(forward_ad.make_dual(x, x), *rest)

"""Rows in bfloat16 and float16."""

import copy

import pytest
import torch
from table.support import OPTIMIZERS, assert_identical, small_model, threads, train

import manyhot as mh
from manyhot.table.backend import HALVES
from manyhot.table.halves import NOISE_LEVELS, noise_for

each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@each_half
def test_rounding_picks_a_neighbour_and_is_right_on_average(dtype):
    values = torch.tensor([0, 1, -1, 1.001, 1.9999, -0.3, 777.7, 3e-5, 1e-7, -6e4])
    noise = noise_for(1)[:NOISE_LEVELS]
    rounded = torch.from_numpy(HALVES[dtype].round_by_chance(values.numpy(), noise))
    assert_identical(rounded.to(dtype).float(), rounded)
    low, high = rounded.amin(0).to(dtype), rounded.amax(0).to(dtype)
    assert ((low == high) | (low.nextafter(high) == high)).all()
    error = (rounded.double().mean(0) - values).abs()
    assert (error <= (high.double() - low.double()) / NOISE_LEVELS + values.abs() * 2e-6).all()


@each_half
def test_steps_far_below_the_gap_between_two_halves_add_up(dtype, device):
    layer = mh.nn.DynamicEmbedding.from_pretrained(torch.ones(256, 7, dtype=dtype, device=device))
    small = torch.finfo(dtype).eps / 20
    optimizer = mh.optim.SGD(layer.parameters(), lr=small)
    layer(torch.arange(256, device=device)).sum().backward()
    for _ in range(10):
        optimizer.step()
    moved = 1 - layer.table.get(range(256)).double().cpu()
    assert moved.mean() == pytest.approx(10 * small, rel=0.1)
    assert (moved.std(0) > 0).all() and (moved.std(1) > 0).any()


@pytest.mark.parametrize(
    ("dtype", "mode"), [(torch.bfloat16, None), (torch.bfloat16, "mean"), (torch.float16, "max")]
)
def test_a_lookup_and_its_gradient_are_those_of_float32(dtype, mode, device):
    torch.manual_seed(0)
    ids = torch.randint(8, (5, 3)).to(device)
    weight, grad = torch.randn(7, 7).to(device, dtype), torch.randn(7).to(device, dtype)
    results = []
    for kind in (dtype, torch.float32):
        settings = {"mode": mode} if mode else {}
        layer = (mh.nn.DynamicEmbeddingBag if mode else mh.nn.DynamicEmbedding).from_pretrained(
            weight, dtype=kind, init_std=0, **settings
        )
        weights = torch.full((5, 3), 0.5, device=device, requires_grad=True)
        out = layer(ids, None, weights) if mode == "mean" else layer(ids)
        assert out.dtype == kind == layer.table.get(0).dtype
        out.backward(grad.to(kind).expand_as(out))
        results.append((out.to(dtype), layer.weight.grad, weights.grad))
    assert_identical(*results)


def test_a_run_repeats_across_threads_and_a_restart_and_stays_near_float32(tmp_path):
    def build(dtype, seed=0):
        model = small_model(seed, dtype=dtype)
        model[0].register_forward_hook(lambda _, __, rows: rows.float())
        return model, OPTIMIZERS["rowwise_adagrad"](model.parameters())

    exact, whole, first = build(torch.float32), build(torch.bfloat16), build(torch.bfloat16)
    for run in (exact, whole):
        train(*run, range(8))
    train(*first, range(4))
    mh.save(tmp_path, *first)
    second = build(torch.bfloat16, seed=1)
    mh.load(tmp_path, *second)
    with threads(1):
        train(*second, range(4, 8))
    assert_identical(second[0].state_dict(), whole[0].state_dict())
    rows = [model[0].table.get(range(50)).float() for model, _ in (exact, whole)]
    torch.testing.assert_close(*rows, atol=0.03, rtol=0)


@each_half
def test_a_table_changes_its_type_and_halves_its_rows(dtype, tmp_path):
    weight = torch.randn(1000, 64)
    layer = mh.nn.DynamicEmbedding.from_pretrained(weight, storage=tmp_path)
    before = layer.table.nbytes
    layer.to(dtype)
    assert before - layer.table.nbytes == pytest.approx(weight.nbytes / 2, rel=0.05)
    replica = mh.nn.DynamicEmbedding(64, dtype=dtype)
    replica.table.apply(layer.table.changes(since=0))
    for other in (layer, replica, copy.deepcopy(layer)):
        assert_identical(other.state_dict()["table.weight"], weight.to(dtype))
    assert_identical(layer.float().table.get(range(1000)), weight.to(dtype).float())

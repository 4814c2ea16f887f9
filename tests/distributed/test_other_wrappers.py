"""Sharded tables beside FSDP2 and DDP, which take the dense parameters."""

import pytest
import torch
import torch.distributed as dist
from distributed.launch import on_ranks
from distributed.models import assert_alike, batch, place
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import manyhot as mh


def build(wrapper, library, seed=0):
    torch.manual_seed(seed)
    layers = mh.nn.DynamicEmbedding(4, init_std=0.5), nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1)
    model = wrapped = nn.Sequential(*layers)
    if wrapper:
        mh.distributed.shard(model, dense=False)
    if wrapper == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model[1])
        fully_shard(model, ignored_params={model[0].weight})
    elif wrapper == "ddp":
        wrapped = DistributedDataParallel(model)
    tables, dense = mh.split_parameters(model)
    dense_optimizer = {"torch": torch.optim, "manyhot": mh.optim}[library].AdamW(
        dense, 0.1, eps=0.1
    )
    return model, wrapped, [mh.optim.Adagrad(tables, lr=0.1, eps=0.1), dense_optimizer]


def train(model, optimizers, steps):
    norms = []
    for step in steps:
        ids, _ = batch(step)
        model.zero_grad()
        (model(ids).squeeze(-1) - ids.sign()).square().mean().backward()
        norms.append(mh.distributed.clip_grad_norm_(model.parameters(), 0.1))
        for optimizer in optimizers:
            optimizer.step()
    return norms


def with_a_restart(wrapper, library, folder):
    model, wrapped, optimizers = build(wrapper, library)
    norms = train(wrapped, optimizers, range(2))
    mh.save(folder, model, *optimizers)
    model, wrapped, optimizers = build(wrapper, library, seed=1)
    mh.load(folder, model, *optimizers)
    norms += train(wrapped, optimizers, range(2, 4))
    mh.save(folder, model, *optimizers)
    return norms


@pytest.mark.parametrize(
    ("wrapper", "library"), [("fsdp", "torch"), ("fsdp", "manyhot"), ("ddp", "torch")]
)
def test_clipping_saving_and_loading_match_one_process(wrapper, library, tmp_path):
    expected, _, optimizers = build(None, library)
    norms = train(expected, optimizers, range(4))
    assert_alike(on_ranks(with_a_restart, 2, wrapper, library, tmp_path), [norms] * 2)
    loaded, _, optimizers = build(None, library, seed=2)
    mh.load(tmp_path, loaded, *optimizers)
    assert_alike(loaded.state_dict(), expected.state_dict())


def saving_unsharded_tables(folder):
    ids = torch.arange(4) + place()[0]
    layer, head = mh.nn.DynamicEmbedding(4), nn.Linear(4, 1)
    head(layer(ids)).sum().backward()
    mh.optim.SGD(layer.parameters()).step()
    # Ranks that each train a model of their own do no wrong.
    mh.save(folder / str(dist.get_rank()), layer)

    layer, head = mh.nn.DynamicEmbedding(4), DistributedDataParallel(head)
    head(layer(ids)).sum().backward()
    with pytest.warns(UserWarning, match="drift apart"):
        mh.optim.SGD(layer.parameters()).step()
    with pytest.raises(RuntimeError, match=r"mh\.distributed\.shard"):
        mh.save(folder / "both", layer)


def test_tables_that_drift_apart_beside_ddp_are_not_saved(tmp_path):
    on_ranks(saving_unsharded_tables, 2, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]

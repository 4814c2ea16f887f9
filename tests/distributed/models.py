"""One model and training loop, for any number of ranks or none."""

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import manyhot as mh

FIELDS, BATCH = 3, 24


class Model(nn.Module):
    def __init__(self, mode="mean", **settings):
        super().__init__()
        self.items = mh.nn.DynamicEmbedding(4, fields=FIELDS, init_std=0.5, **settings)
        self.tags = mh.nn.DynamicEmbeddingBag(4, mode, padding_id=0, init_std=0.5, **settings)
        self.gate = nn.Linear(4, 1)
        self.head = nn.Linear(4, 1)

    def forward(self, items, tags):
        weights = None
        if self.tags.mode != "max":
            weights = self.gate(self.tags.table.get(tags.values)).squeeze(1).sigmoid()
        hidden = self.items(items).sum(1) + self.items(items + 1).prod(1)
        return self.head((hidden + self.tags(tags, None, weights)).tanh()).squeeze(1)


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def build(optimizer="Adagrad", **settings):
    # Only rank 0 has the seed of the process that results are compared with.
    torch.manual_seed(place()[0])
    model = Model(**settings)
    model.gate.requires_grad_(model.tags.mode != "max")
    if dist.is_initialized():
        model = mh.distributed.shard(model)
    # Without a floor, Adagrad's and Adam's first step would magnify rounding.
    floor = {"eps": 0.1} if optimizer.startswith(("Ada", "Row")) else {}
    return model, getattr(mh.optim, optimizer)(model.parameters(), lr=0.1, **floor)


def batch(step):
    """This rank's part of a global batch."""
    random, (rank, size) = np.random.default_rng(step), place()
    items = torch.from_numpy(random.integers(-20, 20, (BATCH, FIELDS)) << 40)
    tags = mh.Ragged.from_lists([random.integers(30, size=i % 4).tolist() for i in range(BATCH)])
    part = slice(rank * BATCH // size, (rank + 1) * BATCH // size)
    return items[part], tags[part]


def loss_of(model, items, tags):
    return (model(items, tags) - items[:, 0].sign()).square().mean()


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, *batch(step)).backward()
        optimizer.step()
    return model, optimizer


def contents(model):
    """This process's dense weights, and its IDs with all that the tables know of them."""
    held = {"dense": [parameter.detach().clone() for parameter in mh.split_parameters(model)[1]]}
    for name, layer in model.named_modules():
        if hasattr(layer, "table"):
            held[name] = {}
            for part in layer.table.store.core.parts():
                keys = zip(*(part.pop(x).tolist() for x in ("field", "id")), strict=True)
                for i, key in enumerate(keys):
                    held[name][key] = torch.tensor(np.hstack([x[i] for x in part.values()]))
    return held


def joined(shares):
    """The `contents` of all ranks as one. Dense weights are the same on all, and no ID is twice."""
    whole = {"dense": shares[0]["dense"]}
    for share in shares:
        torch.testing.assert_close(share["dense"], whole["dense"], rtol=0, atol=0)
    for name in shares[0].keys() - {"dense"}:
        whole[name] = {key: row for share in shares for key, row in share[name].items()}
        assert len(whole[name]) == sum(len(share[name]) for share in shares)
    return whole


def assert_alike(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)

"""List the launches that pool, merge and update in steps of two tables, for `sm90.py`."""

import pickle
import sys
from pathlib import Path

import sm90
import torch

import manyhot as mh

KERNELS = "_pool_bags", "_sum_seldom"
narrow, wide = mh.nn.DynamicEmbeddingBag(8), mh.nn.DynamicEmbeddingBag(64)
optimizers = mh.optim.SGD(narrow.parameters()), mh.optim.RowwiseAdagrad(wide.parameters())


def step():
    for bag, optimizer in zip((narrow, wide), optimizers, strict=True):
        bag(torch.arange(6).view(3, 2)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


# The first step lays out the optimizer's state.
step()
sm90.record(launches := set())
step()
chosen = [launch for launch in launches if launch[0][2] in KERNELS]
Path(sys.argv[1]).write_bytes(pickle.dumps(chosen))

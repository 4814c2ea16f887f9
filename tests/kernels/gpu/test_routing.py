"""A device sends each ID where the CPU does, and in the same bytes."""

import numpy as np
import pytest
import torch

from manyhot.kernels.cpu.routing import KEY
from manyhot.ranks import Ranks

pytestmark = pytest.mark.backends("mock", "cuda")
RANDOM = np.random.default_rng(0)
FIELDS = RANDOM.integers(2**24, size=600, dtype=np.int32)
IDS = RANDOM.integers(-(2**63), 2**63 - 1, 600)
REPEATS = RANDOM.integers(2**31, size=600)


def test_owners(device):
    from manyhot.kernels.gpu.routing import find_owners

    ranks, keys = Ranks(), [torch.from_numpy(x).to(device) for x in (FIELDS, IDS)]
    for ranks.size in (1, 3, 64, 1000):
        assert find_owners(*keys, ranks.size).tolist() == ranks.owners(FIELDS, IDS).tolist()


def test_keys(device):
    from manyhot.kernels.gpu.routing import join_keys, split_keys

    columns = [torch.from_numpy(x).to(device) for x in (FIELDS, IDS, REPEATS)]
    keys = join_keys(*columns)
    assert keys.cpu().numpy().view(KEY).ravel().tolist() == [
        *zip(IDS, FIELDS, REPEATS, strict=True)
    ]
    assert [x.tolist() for x in split_keys(keys)] == [x.tolist() for x in columns]

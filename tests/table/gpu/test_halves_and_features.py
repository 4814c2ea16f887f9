"""Half-precision rows and named features on a GPU, held to the CPU's."""

import pytest
import torch
from table.support import batch

import manyhot as mh

pytestmark = pytest.mark.backends("triton", "mock", "cuda")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_gpu_draws_rounds_and_moves_rows_as_the_cpu_does(dtype, agree):
    def run(device):
        layer = mh.nn.DynamicEmbedding(7, dtype=dtype, device=device, init_std=1)
        optimizer = mh.optim.Adagrad(layer.parameters(), lr=0.01, initial_accumulator_value=0.5)
        for step in range(3):
            optimizer.zero_grad()
            layer(batch(step).to(device)).sum().backward()
            optimizer.step()
            layer.table.remove(range(5))
            layer.table.set(9, torch.linspace(0, 1, 7))
        best = layer.table.topk(torch.eye(7, device=device), 1)[0]
        return layer.state_dict(), optimizer.state_dict()["state"], best

    agree(run, exactly=True)


def test_a_collection_pools_counts_and_trains_as_on_the_cpu(agree):
    def run(device):
        features = {"user": 7, "item": 7, "history": "item"}
        settings = {"dtype": torch.bfloat16, "padding_id": 0, "init_std": 1, "device": device}
        layer = mh.nn.EmbeddingCollection(features, "mean", **settings)
        optimizer = mh.optim.SGD(layer.parameters(), lr=0.5)
        ids = torch.tensor([1, 2, 1]).to(device)
        history = mh.Ragged.from_lists([[2, 0, 5], [], [1]]).to(device)
        for _ in range(2):
            rows = layer({"user": ids, "item": ids + 1, "history": history})
            optimizer.zero_grad()
            (rows["user"] * rows["history"] + rows["item"]).sum().backward()
            optimizer.step()
        return rows, layer.state_dict(), [table.stats() for table in layer.tables.values()]

    agree(run, exactly=True)

"""A two-tower recommender on raw 64-bit IDs, in one process or sharded over several.

    python examples/two_tower.py
    torchrun --standalone --nproc-per-node 2 examples/two_tower.py

The log is made up: each user likes the items of one of 20 genres, which the model is never told.
"""

import os

import torch
import torch.distributed as dist
from torch import nn

import manyhot as mh

GENRES, BATCH, CANDIDATES, STEPS = 20, 512, 10, 300


class TwoTower(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        # No vocabulary and no table size: a user seen twice gets a row, within a budget.
        self.users = mh.nn.DynamicEmbedding(width, entry=mh.CountFilterEntry(2), max_rows=10**6)
        self.histories = mh.nn.DynamicEmbeddingBag(width, "mean")
        self.items = mh.nn.DynamicEmbedding(width)
        self.tower = nn.Sequential(nn.Linear(2 * width, 64), nn.ReLU(), nn.Linear(64, width))

    def forward(self, users: torch.Tensor, history: mh.Ragged, items: torch.Tensor) -> torch.Tensor:
        """A score for each user's candidate items."""
        query = self.tower(torch.cat([self.users(users), self.histories(history)], dim=1))
        return (self.items(items) * query[:, None]).sum(dim=2)


def sample() -> tuple[torch.Tensor, mh.Ragged, torch.Tensor]:
    """Users, the items each liked before, and candidates of which the first is liked."""

    def items_of(genres: torch.Tensor) -> torch.Tensor:
        return genres + GENRES * torch.randint(100, genres.shape)

    users, lengths = torch.randint(5000, (BATCH,)), torch.randint(4, (BATCH,))
    history = items_of((users % GENRES).repeat_interleave(lengths))
    shifts = torch.randint(1, GENRES, (BATCH, CANDIDATES)) * (torch.arange(CANDIDATES) > 0)
    candidates = items_of((users[:, None] + shifts) % GENRES)
    scatter, offsets = 0x2545F4914F6CDD1D, nn.functional.pad(lengths.cumsum(0), (1, 0))
    return users * scatter, mh.Ragged(history * scatter, offsets), candidates * scatter


def main() -> None:
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    model = TwoTower()
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
        model = mh.distributed.shard(model)
    optimizer = mh.optim.Adam(model.parameters(), lr=0.01)

    for _ in range(STEPS):
        loss = -model(*sample()).log_softmax(dim=1)[:, 0].mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    with torch.no_grad():
        hits = (model.eval()(*sample()).argmax(dim=1) == 0).float().mean()
    print(f"{len(model.users.table):,} users here; the liked item comes first for {hits:.0%}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Graph attention (Veličković and others, 2018) on Cora, through `csr_softmax` and `pool`.

    python examples/cora_attention.py FOLDER

Cora was collected by McCallum and others. FOLDER holds it as GMNN publishes it: net.txt,
feature.txt, label.txt, train.txt, dev.txt and test.txt.
"""

import argparse
import statistics
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import manyhot as mh

DROPOUT, PATIENCE = 0.6, 100


@dataclass
class Graph:
    words: mh.Ragged
    neighbours: mh.Ragged
    labels: Tensor
    splits: dict[str, Tensor]


def read_graph(folder: Path) -> Graph:
    def lines(name: str) -> list[list[str]]:
        return [line.split() for line in (folder / f"{name}.txt").read_text().splitlines()]

    labels = {int(paper): int(label) for paper, label in lines("label")}
    words = {int(paper): [int(x.split(":")[0]) for x in rest] for paper, *rest in lines("feature")}
    papers = range(len(words))
    neighbours = [{paper} for paper in papers]
    for source, target, _ in lines("net"):
        neighbours[int(source)].add(int(target))
        neighbours[int(target)].add(int(source))
    return Graph(
        mh.Ragged.from_lists([words[paper] for paper in papers]),
        mh.Ragged.from_lists([sorted(row) for row in neighbours]),
        torch.tensor([labels.get(paper, -1) for paper in papers]),
        {x: torch.tensor([int(paper) for (paper,) in lines(x)]) for x in ("train", "dev", "test")},
    )


def glorot(*shape: int) -> nn.Parameter:
    return nn.Parameter(nn.init.xavier_uniform_(torch.empty(shape)))


def look_up(table: Tensor, rows: mh.Ragged) -> mh.Ragged:
    return rows.with_values(table.index_select(0, rows.values))


class Attention(nn.Module):
    """Each node averages its neighbours' vectors, with weights that each head learns."""

    def __init__(self, heads: int, depth: int) -> None:
        super().__init__()
        self.own, self.other = glorot(heads, depth), glorot(heads, depth)
        self.bias = nn.Parameter(torch.zeros(heads * depth))

    def forward(self, x: Tensor, neighbours: mh.Ragged) -> Tensor:
        x = x.view(len(x), *self.own.shape)
        scores = look_up((x * self.other).sum(-1), neighbours) + (x * self.own).sum(-1)[:, None]
        weights = mh.csr_softmax(scores.with_values(functional.leaky_relu(scores.values, 0.2)))
        kept = functional.dropout(weights.values, DROPOUT, self.training)
        messages = look_up(functional.dropout(x, DROPOUT, self.training), neighbours)
        return (
            mh.pool(messages * weights.with_values(kept[..., None]), "sum").flatten(1) + self.bias
        )


class Network(nn.Module):
    def __init__(self, vocabulary: int, classes: int) -> None:
        super().__init__()
        self.first, self.second = glorot(vocabulary, 64), glorot(64, classes)
        self.hidden, self.output = Attention(8, 8), Attention(1, classes)

    def forward(self, graph: Graph) -> Tensor:
        words = graph.words
        shares = 1 / words.lengths()[words.row_numbers()]
        shares = functional.dropout(shares, DROPOUT, self.training)
        x = mh.pool(look_up(self.first, words), "sum", weights=shares)
        x = functional.elu(self.hidden(x, graph.neighbours))
        x = functional.dropout(x, DROPOUT, self.training) @ self.second
        return self.output(x, graph.neighbours)


def train(graph: Graph, seed: int, most_epochs: int = 1000) -> float:
    """The test accuracy at the epoch with the least validation loss."""
    torch.manual_seed(seed)
    model = Network(int(graph.words.values.max()) + 1, int(graph.labels.max()) + 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005, weight_decay=5e-4)

    def loss(logits: Tensor, split: str) -> Tensor:
        papers = graph.splits[split]
        return functional.cross_entropy(logits[papers], graph.labels[papers])

    best_loss, best_epoch, is_right = torch.inf, 0, torch.zeros(0)
    for epoch in range(most_epochs):
        optimizer.zero_grad()
        loss(model.train()(graph), "train").backward()
        optimizer.step()
        with torch.no_grad():
            logits = model.eval()(graph)
        if (current := float(loss(logits, "dev"))) < best_loss:
            best_loss, best_epoch, is_right = current, epoch, logits.argmax(1) == graph.labels
        elif epoch - best_epoch >= PATIENCE:
            break
    return float(is_right[graph.splits["test"]].float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    graph, accuracies = read_graph(arguments.folder), []
    for seed in range(arguments.seeds):
        accuracies.append(train(graph, seed))
        print(f"seed {seed}: test accuracy {accuracies[-1]:.1%}", flush=True)
    print(f"mean test accuracy {statistics.mean(accuracies):.1%}")


if __name__ == "__main__":
    main()

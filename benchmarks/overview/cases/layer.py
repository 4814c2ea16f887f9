"""Tables on raw IDs, beside torch's sparse embeddings on ready row numbers."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor, nn

import manyhot as mh
from benchmarks.overview.cases import Call, Case

WIDTH, MEAN_BAG, BATCHES = 24, 7, 4
EMBEDDING, BAG = "`nn.Embedding`", "`nn.EmbeddingBag`"


def _step(optimizer: torch.optim.Optimizer, forward: Callable[[], Tensor]) -> Call:
    grad = torch.randn_like(forward())

    def step() -> None:
        forward().backward(grad)
        optimizer.step()
        optimizer.zero_grad()

    return step


class _Data:
    """Batches of bags, as skewed row numbers and as the raw IDs of those rows."""

    def __init__(self, rows: int, bags: int) -> None:
        self.rows = rows
        self.raw_ids = torch.randint(2**62, (rows,))
        self.offsets = torch.randint(2 * MEAN_BAG + 1, (bags + 1,)).cumsum(0)
        self.offsets -= self.offsets[0].clone()
        ranks = (rows ** torch.rand(BATCHES, int(self.offsets[-1]))).long() - 1
        self.batches = torch.randperm(rows)[ranks]
        self.numbers = itertools.cycle(self.batches)
        self.ids = itertools.cycle(self.raw_ids[self.batches])

    def filled(self, layer: nn.Module) -> nn.Module:
        layer.table.set(self.raw_ids, torch.randn(self.rows, WIDTH))
        return layer

    def bags(self) -> mh.Ragged:
        return mh.Ragged(next(self.ids), self.offsets)

    def their_bag(self, mode: str = "sum", **settings: object) -> nn.EmbeddingBag:
        settings |= {"mode": mode, "sparse": mode != "max", "include_last_offset": True}
        return nn.EmbeddingBag(self.rows, WIDTH, **settings)


def cases(large: bool, folder: Path) -> Iterator[Case]:
    torch.manual_seed(0)
    torch.sparse.check_sparse_tensor_invariants.disable()
    data = _Data(700_000, 15_000) if large else _Data(3_000, 20)
    yield from _optimizers(data)
    yield from _bags(data)
    yield from _whole_table(data, folder)
    yield from _inputs(data)


def _optimizers(data: _Data) -> Iterator[Case]:
    peers = {"SGD": "SGD", "Adagrad": "Adagrad", "RowwiseAdagrad": "Adagrad", "FTRL": "Adagrad"}
    theirs = nn.Embedding(data.rows, WIDTH, sparse=True)
    for name, peer in (peers | {"Adam": "SparseAdam", "AdamW": "SparseAdam"}).items():
        ours = data.filled(mh.nn.DynamicEmbedding(WIDTH))
        optimizer = getattr(mh.optim, name)(ours.parameters(), lr=0.01)
        their_optimizer = getattr(torch.optim, peer)(theirs.parameters(), lr=0.01)
        yield Case(
            f"`DynamicEmbedding`, a step of `{name}`",
            f"{EMBEDDING}, `{peer}`",
            _step(optimizer, lambda ours=ours: ours(next(data.ids))),
            _step(their_optimizer, lambda: theirs(next(data.numbers))),
        )
    yield Case(
        "`DynamicEmbedding`, a lookup alone",
        EMBEDDING,
        torch.no_grad()(lambda: ours(next(data.ids))),
        torch.no_grad()(lambda: theirs(next(data.numbers))),
    )

    dense = [nn.Parameter(torch.randn(data.rows // 100, 500)) for _ in range(6)]
    for parameter in dense:
        parameter.grad = torch.randn_like(parameter)
    steps = mh.optim.Adam(dense).step, torch.optim.Adam(dense, fused=True).step
    yield Case("`Adam` on six dense matrices", "torch's, fused", *steps)


def _bags(data: _Data) -> Iterator[Case]:
    def case(title: str, ours: nn.Module, theirs: nn.Module, weights: Tensor | None = None) -> Case:
        return Case(
            title,
            BAG,
            _step(mh.optim.Adagrad(ours.parameters()), lambda: ours(data.bags(), None, weights)),
            _step(
                torch.optim.Adagrad(theirs.parameters()),
                lambda: theirs(next(data.numbers), data.offsets, weights),
            ),
        )

    def bag(mode: str = "sum", **settings: object) -> nn.Module:
        return data.filled(mh.nn.DynamicEmbeddingBag(WIDTH, mode, **settings))

    summing = data.their_bag()
    for mode in ("mean", "max"):
        yield case(f"`DynamicEmbeddingBag`, a step by `{mode}`", bag(mode), data.their_bag(mode))
    yield case("with weights", bag(), summing, torch.rand(data.batches.shape[1]))
    halves = {"dtype": torch.bfloat16}
    yield case("in bfloat16", bag(**halves), data.their_bag(**halves))
    # The batches have more distinct IDs than this, so it goes on evicting.
    most = len(data.batches.unique()) // 2
    bounded = mh.nn.DynamicEmbeddingBag(WIDTH, entry=mh.CountFilterEntry(2), max_rows=most)
    yield case("with `entry` and `max_rows`", bounded, summing)

    ours = bag().eval()
    look_up = torch.no_grad()(lambda: summing(next(data.numbers), data.offsets))
    alone = torch.no_grad()(lambda: ours(data.bags()))
    yield Case("`DynamicEmbeddingBag`, a lookup alone", BAG, alone, look_up)
    frozen = mh.freeze(ours)
    yield Case("after `freeze`", BAG, torch.no_grad()(lambda: frozen(data.bags())), look_up)

    names = "user", "item", "shop", "query"
    collection = mh.nn.EmbeddingCollection(dict.fromkeys(names, WIDTH))
    each = nn.ModuleList(data.their_bag() for _ in names)
    yield Case(
        "`EmbeddingCollection`, a step",
        f"four {BAG}",
        _step(
            mh.optim.Adagrad(collection.parameters()),
            lambda: sum(collection({name: data.bags() for name in names}).values()),
        ),
        _step(
            torch.optim.Adagrad(each.parameters()),
            lambda: sum(layer(next(data.numbers), data.offsets) for layer in each),
        ),
    )
    hashed = mh.nn.FunHashLinear(WIDTH, data.rows, block=WIDTH)
    yield Case(
        "`FunHashLinear`, a step",
        BAG,
        _step(mh.optim.Adagrad(hashed.parameters()), lambda: hashed(data.bags())),
        case("", bag(), summing).theirs,
    )


def _whole_table(data: _Data, folder: Path) -> Iterator[Case]:
    layer = data.filled(mh.nn.DynamicEmbedding(WIDTH))
    table = layer.table
    theirs = nn.Embedding(data.rows, WIDTH).requires_grad_(False)
    weight = theirs.weight
    numbers = data.batches[0].unique()
    ids = data.raw_ids[numbers]
    rows = weight[numbers]
    yield Case("`table.get`", "indexing", lambda: table.get(ids), lambda: weight[numbers])
    yield Case(
        "`table.set`",
        "indexing",
        lambda: table.set(ids, rows),
        lambda: weight.index_put_((numbers,), rows),
    )
    queries = torch.randn(16, WIDTH)
    yield Case(
        "`table.topk`",
        "a product and `topk`",
        lambda: table.topk(queries, 20),
        lambda: (queries @ weight.T).topk(20),
    )
    counts = torch.rand(data.rows) + 1
    yield Case(
        "`table.sample`",
        "`multinomial`",
        lambda: table.sample(len(ids)),
        lambda: torch.multinomial(counts**0.75, len(ids), replacement=True),
    )

    optimizer = mh.optim.SGD(layer.parameters(), lr=0.01)
    for _ in range(2):
        _step(optimizer, lambda: layer(ids))()
    yield Case(
        "`table.changes` of a step",
        "a copy of all rows",
        lambda: table.changes(table.step - 1),
        weight.clone,
    )

    def save_and_load() -> None:
        mh.save(folder / "ours", layer)
        mh.load(folder / "ours", layer)

    def with_torch() -> None:
        torch.save(theirs.state_dict(), folder / "theirs")
        theirs.load_state_dict(torch.load(folder / "theirs"))

    yield Case("`mh.save` and `mh.load`", "torch's, not synced", save_and_load, with_torch)


def _inputs(data: _Data) -> Iterator[Case]:
    ragged = data.bags()
    lists = ragged.tolist()
    words = pd.Series([f"user-{number}" for number in data.batches[0].tolist()])
    yield Case(
        "`hash_ids`",
        "pandas's `hash_array`",
        lambda: mh.hash_ids(words),
        lambda: pd.util.hash_array(words.to_numpy()),
    )

    def from_lists() -> tuple[Tensor, Tensor]:
        lengths = torch.tensor([0, *map(len, lists)])
        return torch.tensor([value for row in lists for value in row]), lengths.cumsum(0)

    yield Case(
        "`Ragged.from_lists`", "`torch.tensor`", lambda: mh.Ragged.from_lists(lists), from_lists
    )
    pieces = ragged.values.split(ragged.lengths().tolist())
    yield Case(
        "`Ragged.to_padded`",
        "`pad_sequence`",
        ragged.to_padded,
        lambda: nn.utils.rnn.pad_sequence(pieces, batch_first=True),
    )

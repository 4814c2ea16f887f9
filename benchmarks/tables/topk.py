"""`table.topk` over a million rows, against `torch.topk` on a dense copy.

The copy is made beforehand, so its time does not count. Its memory does.
"""

import argparse
from functools import partial

import torch

import manyhot as mh
from benchmarks.common.ids import SCATTER
from benchmarks.common.memory import extra_bytes
from benchmarks.common.table import bytes_text
from benchmarks.common.timing import OURS, SpeedTable, measure

ROWS, WIDTH, K = 1_000_000, 64, 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", nargs="+", type=int, default=[1, 16, 256])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    dense, ids = torch.randn(ROWS, WIDTH), torch.arange(ROWS) * SCATTER
    layer = mh.nn.DynamicEmbedding.from_pretrained(dense, ids)
    optimizer = mh.optim.SGD(layer.parameters(), lr=0)

    def on_the_copy(queries: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scores, rows = (queries @ dense.T).topk(K)
        return scores, ids[rows]

    table = SpeedTable("Queries")
    for count in options.queries:
        queries = torch.randn(count, WIDTH)
        calls = {
            OURS: partial(layer.table.topk, queries, K),
            "torch": partial(on_the_copy, queries),
        }
        torch.testing.assert_close(calls[OURS]()[0], calls["torch"]()[0])
        seconds = measure(calls, rounds=options.rounds)
        # A step drops the list of rows that searches share, so that its memory counts too.
        layer(ids[:1]).sum().backward()
        optimizer.step()
        ours = extra_bytes(calls[OURS])
        theirs = extra_bytes(calls["torch"]) + dense.nbytes + ids.nbytes
        memory = {"Our extra memory": bytes_text(ours), "Theirs": bytes_text(theirs)}
        table.add(str(count), seconds, memory)


if __name__ == "__main__":
    main()

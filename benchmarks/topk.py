"""`table.topk` over a million rows, against `torch.topk` on a dense copy. Needs Linux.

The copy is made beforehand, so its time does not count. Its memory does.
"""

import argparse
import ctypes
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from table_growth import SCATTER, status
from timing import OURS, compare, describe_machine

import manyhot as mh

ROWS, WIDTH, K = 1_000_000, 64, 100


def extra_megabytes(call: Callable[[], object]) -> float:
    """How far the call raises the resident memory, at its peak."""
    ctypes.CDLL(None).malloc_trim(0)
    # This sets the peak back to the present.
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    call()
    return (status("VmHWM") - before) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", nargs="+", type=int, default=[1, 16, 256])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(f"{describe_machine()}, {torch.get_num_threads()} threads, width {WIDTH}, k = {K}")
    dense, ids = torch.randn(ROWS, WIDTH), torch.arange(ROWS) * SCATTER
    layer = mh.nn.DynamicEmbedding.from_pretrained(dense, ids)
    optimizer = mh.optim.SGD(layer.parameters(), lr=0)

    def on_the_copy(queries: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scores, rows = (queries @ dense.T).topk(K)
        return scores, ids[rows]

    for count in options.queries:
        queries = torch.randn(count, WIDTH)
        calls = {
            OURS: partial(layer.table.topk, queries, K),
            "torch": partial(on_the_copy, queries),
        }
        torch.testing.assert_close(calls[OURS]()[0], calls["torch"]()[0])
        compare(f"{count} queries", calls, rounds=options.rounds)
        # A step drops the list of rows that searches share, so that its memory counts too.
        layer(ids[:1]).sum().backward()
        optimizer.step()
        ours = extra_megabytes(calls[OURS])
        theirs = extra_megabytes(calls["torch"]) + (dense.nbytes + ids.nbytes) / 1e6
        print(
            f"  extra memory: {ours:.0f} MB against {theirs:.0f} MB, a share of {ours / theirs:.3f}"
        )


if __name__ == "__main__":
    main()

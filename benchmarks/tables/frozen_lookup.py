"""A frozen table's lookup, in torch and in ONNX Runtime, against the live table's."""

import argparse
import logging
import warnings
from collections.abc import Callable
from functools import partial

import onnxruntime
import torch
from torch.export import Dim

import manyhot as mh
from benchmarks.common.timing import SpeedTable, measure

ROWS = 100_000
# Each is a batch, its bags' mean length, the width, and how the lengths are spread.
CASES = [
    (512, 50, 64, "even"),
    (512, 50, 64, "matrix"),
    (512, 50, 64, "geometric"),
    (4096, 3, 16, "geometric"),
    (8192, 1, 32, "matrix"),
    (32, 20, 32, "geometric"),
]


def batch_of(ids: torch.Tensor, size: int, length: int, spread: str) -> torch.Tensor | mh.Ragged:
    if spread == "matrix":
        return ids[torch.randint(len(ids), (size, length))]
    lengths = torch.full((size,), length)
    if spread == "geometric":
        lengths.geometric_(1 / length)
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    return mh.Ragged(ids[torch.randint(len(ids), (int(offsets[-1]),))], offsets)


def in_onnx_runtime(frozen: torch.nn.Module, batch: torch.Tensor | mh.Ragged) -> Callable:
    size = Dim("batch")
    axes, tensors = {0: size}, [batch]
    if isinstance(batch, mh.Ragged):
        axes, tensors = [{0: Dim("entries")}, {0: size + 1}], [batch.values, batch.offsets]
    program = torch.onnx.export(frozen, (batch,), dynamic_shapes=[axes], verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would take the cores from the next contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    feed = {x.name: y.numpy() for x, y in zip(session.get_inputs(), tensors, strict=True)}
    return lambda: session.run(None, feed)[0]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", default="mean")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    ids = torch.randint(2**62, (ROWS,))
    table = SpeedTable("Bags", ours="live")
    for size, length, width, spread in CASES:
        weight = torch.randn(ROWS, width)
        live = mh.nn.DynamicEmbeddingBag.from_pretrained(weight, ids, mode=options.mode).eval()
        frozen, batch = mh.freeze(live), batch_of(ids, size, length, spread)
        calls = {"live": partial(live, batch), "torch": partial(frozen, batch)}
        calls["ONNX Runtime"] = in_onnx_runtime(frozen, batch)
        for call in calls.values():
            torch.testing.assert_close(torch.as_tensor(call()), live(batch), atol=1e-4, rtol=1e-4)
        seconds = measure(calls, rounds=options.rounds)
        table.add(f"{size} of {length}, {spread}, width {width}", seconds)


if __name__ == "__main__":
    main()

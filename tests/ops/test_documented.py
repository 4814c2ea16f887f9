"""The operators' docstrings and the example scripts, run briefly."""

import doctest
import importlib
import runpy
from pathlib import Path

import pytest
import torch
from table.support import threads

OPERATORS = ("attention", "ftrl", "fun_hash", "fuse", "pooling", "softmax")


@pytest.mark.parametrize("name", [*(f"ops.{x}" for x in OPERATORS), "nn.fun_hash", "ragged.core"])
def test_docstrings(name):
    failed, attempted = doctest.testmod(importlib.import_module(f"manyhot.{name}"))
    assert (failed, attempted > 0) == (0, True)


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


def test_graph_attention_learns_cora(shared_data):
    script = example("cora_attention")
    with threads(1):
        accuracy = script["train"](script["read_graph"](shared_data / "cora"), 0, most_epochs=30)
    # The most frequent class has 32%.
    assert accuracy > 0.55


def test_the_hashed_network_learns_mnist(shared_data):
    script = example("mnist_fun_hash")
    images, labels = script["read_split"](shared_data / "mnist", "t10k")
    hashed, dense = script["networks"]().values()
    assert script["count_parameters"](hashed) <= script["count_parameters"](dense)
    with threads(1):
        script["train"](hashed, images[:8000], labels[:8000], 1)
    with torch.no_grad():
        assert (hashed(images[8000:]).argmax(1) == labels[8000:]).float().mean() > 0.85

"""The examples in the docstrings of layers and optimizers."""

import doctest
import importlib

import numpy as np
import pytest
import torch

import manyhot as mh


@pytest.mark.parametrize(
    "name",
    [
        "frozen.layers",
        "nn.collection",
        "nn.embedding",
        "nn.hashing",
        "nn.parameter",
        "nn.table",
        "optim.algorithms",
        "optim.optimizer",
        "models.deep.networks",
    ],
)
def test_examples_in_docstrings_hold(name):
    module = importlib.import_module(f"manyhot.{name}")
    failed, attempted = doctest.testmod(module, extraglobs={"mh": mh, "np": np, "torch": torch})
    assert attempted and not failed

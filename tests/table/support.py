"""What the tests of tables, layers and optimizers share."""

import contextlib
import subprocess
import sys
import textwrap

import numpy as np
import torch

import manyhot as mh

OPTIMIZERS = {
    "sgd": lambda params: mh.optim.SGD(params, lr=0.1, momentum=0.9),
    "adagrad": lambda params: mh.optim.Adagrad(params, lr=0.1, initial_accumulator_value=0.1),
    "rowwise_adagrad": lambda params: mh.optim.RowwiseAdagrad(params, lr=0.1),
    "adam": lambda params: mh.optim.Adam(params, lr=0.01),
    "ftrl": lambda params: mh.optim.FTRL(params, lr=0.1, l1=0.001),
}


def small_model(seed=0, **settings):
    torch.manual_seed(seed)
    layer = mh.nn.DynamicEmbedding(4, init_std=0.5, **settings)
    return torch.nn.Sequential(layer, torch.nn.Linear(4, 1))


def batch(step, size=32, ids=50):
    return torch.from_numpy(np.random.default_rng(step).integers(ids, size=size))


def loss_of(model, ids):
    return (model(ids).squeeze(-1) - ids % 3).square().mean()


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, batch(step)).backward()
        optimizer.step()


def assert_identical(first, second):
    """Two nests of tensors are equal bit for bit."""
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@contextlib.contextmanager
def threads(number):
    before = torch.get_num_threads()
    torch.set_num_threads(number)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def run_python(source, *arguments):
    """Run code in a new process that can import this module, and return what it prints."""
    prelude = f"import sys; sys.path[:] = {sys.path!r}\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(source), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout

"""Optimizers that train growing tables, and every other parameter too."""

from manyhot.optim.algorithms import FTRL, SGD, Adagrad, Adam, AdamW, RowwiseAdagrad
from manyhot.optim.optimizer import Optimizer
from manyhot.table.state import State

__all__ = ["FTRL", "SGD", "Adagrad", "Adam", "AdamW", "Optimizer", "RowwiseAdagrad", "State"]

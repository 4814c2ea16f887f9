"""Layers for PyTorch models."""

from manyhot.nn.collection import EmbeddingCollection as EmbeddingCollection
from manyhot.nn.embedding import DynamicEmbedding as DynamicEmbedding
from manyhot.nn.embedding import DynamicEmbeddingBag as DynamicEmbeddingBag
from manyhot.nn.fun_hash import FunHashLinear as FunHashLinear
from manyhot.nn.table import EmbeddingTable as EmbeddingTable

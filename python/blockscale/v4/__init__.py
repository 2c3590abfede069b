"""DeepSeek-V4 on our kernels: its layer, for engines, and a whole model, for tests and scripts."""

from blockscale.v4._batch import Caches, Mixed, Paged, Pending, Queries, Tokens
from blockscale.v4._layer import Layer
from blockscale.v4._load import load
from blockscale.v4._model import Model, State
from blockscale.v4._weights import Compressor, Indexer, Mixing, Weights

__all__ = [
    "Caches",
    "Compressor",
    "Indexer",
    "Layer",
    "Mixed",
    "Mixing",
    "Model",
    "Paged",
    "Pending",
    "Queries",
    "State",
    "Tokens",
    "Weights",
    "load",
]

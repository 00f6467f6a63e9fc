"""Modules that hold weights. They start as PyTorch's do."""

import math
from typing import Any

import plait as pt
from plait.array.checks import check_indices
from plait.array.composite import composite
from plait.array.tensor import Tensor
from plait.nn.module import Module
from plait.nn.normalization import layer_norm


@composite(2)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, /) -> Tensor:
    """`x @ weight + bias`."""
    return x @ weight if bias is None else x @ weight + bias


@composite(2)
def embedding(ids: Tensor, table: Tensor, /) -> Tensor:
    """The rows of `table` at `ids`. A negative id is out of range."""
    check_indices(ids, table.shape[0])
    return pt.take(table, ids, axis=0)


class Linear(Module):
    """`x @ weight + bias`, where `weight` is (n_in, n_out)."""

    def __init__(self, n_in: int, n_out: int, bias: bool = True, *, dtype: Any = None) -> None:
        bound = 1 / math.sqrt(max(n_in, 1))
        self.weight = pt.Variable(pt.random.uniform((n_in, n_out), -bound, bound, dtype=dtype))
        self.bias = pt.Variable(pt.random.uniform((n_out,), -bound, bound, dtype=dtype)) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class Embedding(Module):
    """A table of `count` vectors, looked up by integer ids."""

    def __init__(self, count: int, width: int, *, dtype: Any = None) -> None:
        self.weight = pt.Variable(pt.random.normal((count, width), dtype=dtype))

    def __call__(self, ids: Tensor) -> Tensor:
        return embedding(ids, self.weight)


class LayerNorm(Module):
    """`layer_norm` over a last axis of size `width`, with a learned `scale` and `bias`."""

    def __init__(self, width: int, eps: float = 1e-5, *, dtype: Any = None) -> None:
        self.scale = pt.Variable(pt.ones(width, dtype=dtype))
        self.bias = pt.Variable(pt.zeros(width, dtype=dtype))
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.scale, self.bias, self.eps)

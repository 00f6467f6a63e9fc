"""Linear maps, as modules that hold their weights. These start as PyTorch's do."""

import math
from collections.abc import Sequence
from typing import Any

import plait as pt
from plait.array.checks import check_indices
from plait.array.composite import composite
from plait.array.tensor import Tensor
from plait.array.variable import Variable
from plait.base.errors import InvalidArgument
from plait.nn.convolution import conv1d, conv2d
from plait.nn.module import Module
from plait.nn.windows import Padding, Sizes, per_axis


@composite(2)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, /) -> Tensor:
    """`x @ weight + bias`."""
    return x @ weight if bias is None else x @ weight + bias


@composite(2)
def embedding(ids: Tensor, table: Tensor, /) -> Tensor:
    """The rows of `table` at `ids`. A negative id is out of range."""
    if not table.ndim:
        raise InvalidArgument("the table must have an axis of rows")
    check_indices(ids, table.shape[0])
    return pt.take(table, ids, axis=0)


def uniform_weights(shape: Sequence[int], fan_in: int, dtype: Any) -> Variable:
    bound = 1 / math.sqrt(max(fan_in, 1))
    return Variable(pt.random.uniform(shape, -bound, bound, dtype=dtype))


class Linear(Module):
    """`x @ weight + bias`, where `weight` is (n_in, n_out)."""

    def __init__(self, n_in: int, n_out: int, bias: bool = True, *, dtype: Any = None) -> None:
        self.weight = uniform_weights((n_in, n_out), n_in, dtype)
        self.bias = uniform_weights((n_out,), n_in, dtype) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class Embedding(Module):
    """A table of `count` vectors, looked up by integer ids."""

    def __init__(self, count: int, width: int, *, dtype: Any = None) -> None:
        self.weight = Variable(pt.random.normal((count, width), dtype=dtype))

    def __call__(self, ids: Tensor) -> Tensor:
        return embedding(ids, self.weight)


class _Convolution(Module):
    rank: int

    def __init__(
        self,
        n_in: int,
        n_out: int,
        size: Sizes,
        stride: Sizes = 1,
        padding: Padding = "same",
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        dtype: Any = None,
    ) -> None:
        if groups < 1 or n_in % groups or n_out % groups:
            error = InvalidArgument(f"{n_in} and {n_out} channels must both divide into {groups} groups")
            raise error.at(type(self).__name__)
        inputs = (*per_axis(size, self.rank, "the window's size"), n_in // groups)
        self.weight = uniform_weights((*inputs, n_out), math.prod(inputs), dtype)
        self.bias = uniform_weights((n_out,), math.prod(inputs), dtype) if bias else None
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups

    def __call__(self, x: Tensor) -> Tensor:
        convolve = conv1d if self.rank == 1 else conv2d
        return convolve(x, self.weight, self.stride, self.padding, self.dilation, self.groups, self.bias)


class Conv1d(_Convolution):
    """`conv1d` with a learned `weight` of shape (size, n_in / groups, n_out), and `bias`."""

    rank = 1


class Conv2d(_Convolution):
    """`conv2d` with a learned `weight` of shape (height, width, n_in / groups, n_out), and `bias`."""

    rank = 2

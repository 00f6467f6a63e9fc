"""The sliding windows that convolution and pooling share. Inputs are (batch, *space, channels)."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import plait as pt
from plait.array.arguments import as_axis, as_int
from plait.array.composite import composite
from plait.array.tensor import Tensor
from plait.base import dims
from plait.base.dims import Dim
from plait.base.errors import InvalidArgument
from plait.nn.sizes import require_at_least
from plait.primitives import views

Sizes: TypeAlias = int | Sequence[int]
"""One number for every axis of space, or one for each."""

Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]
""" "valid", "same", a number for every side, or for each axis a number or a pair (before, after)."""


@composite()
def sliding_windows(x: Tensor, /, size: int, stride: int = 1, dilation: int = 1, axis: int = -1) -> Tensor:
    """The windows of `size` elements along an axis. That axis counts them, and a new last axis runs within each."""
    size, stride, dilation = (as_int(n, "a size, stride or dilation") for n in (size, stride, dilation))
    axis = as_axis(axis, x.ndim)
    return pt.moveaxis(Tensor(views.window(x._value, axis=axis, windows=((size, stride, dilation),))), axis + 1, -1)


def per_axis(given: Any, count: int, what: str, least: int = 1) -> tuple[int, ...]:
    numbers = tuple(as_int(number, what) for number in _repeated(given, count, what))
    if min(numbers) < least:
        raise InvalidArgument(f"{what} must be at least {least}, not {given}")
    return numbers


def _repeated(given: Any, count: int, what: str) -> Sequence[Any]:
    items = given if isinstance(given, tuple | list) else [given] * count
    if len(items) != count:
        raise InvalidArgument(f"{what} must be one number or a sequence of {count}, not {given}")
    return items


class Windows:
    """Where the windows lie on an input that has `rank` axes of space."""

    def __init__(self, x: Tensor, rank: int, size: Sizes, stride: Sizes, padding: Padding, dilation: Sizes) -> None:
        if x.ndim != rank + 2:
            raise InvalidArgument(f"the input must be (batch, {'length' if rank == 1 else 'height, width'}, channels)")
        self.sizes = per_axis(size, rank, "the window's size")
        self.strides, self.dilations = per_axis(stride, rank, "the stride"), per_axis(dilation, rank, "the dilation")
        self.spans = [(size - 1) * gap + 1 for size, gap in zip(self.sizes, self.dilations, strict=True)]
        self.padding = self._padding(padding, x.shape[1:-1])
        self.is_padded = any(side != 0 for pair in self.padding for side in pair)
        for length, span, pair in zip(x.shape[1:-1], self.spans, self.padding, strict=True):
            padded = length + sum(pair)
            require_at_least(padded, span, f"a window spans {span}, but its axis has {padded} with the padding")

    def _padding(self, padding: Padding, lengths: Sequence[Dim]) -> list[tuple[Dim, ...]]:
        if padding == "same":
            axes = zip(lengths, self.spans, self.strides, strict=True)
            totals = [dims.greatest((dims.ceil_divide(n, step) - 1) * step + span - n, 0) for n, span, step in axes]
            return [(total // 2, total - total // 2) for total in totals]
        if isinstance(padding, str) and padding != "valid":
            raise InvalidArgument(f"the padding must be 'same', 'valid' or numbers, not {padding!r}")
        pairs = _repeated(0 if padding == "valid" else padding, len(lengths), "the padding")
        return [per_axis(pair, 2, "the padding of an axis", least=0) for pair in pairs]

    def of(self, x: Tensor, fill: float = 0) -> Tensor:
        """The windows of `x`, as (batch, *places, *size, channels)."""
        if self.is_padded:
            x = pt.pad(x, [(0, 0), *self.padding, (0, 0)], constant_values=fill)
        windows = tuple(zip(self.sizes, self.strides, self.dilations, strict=True))
        return Tensor(views.window(x._value, axis=1, windows=windows))

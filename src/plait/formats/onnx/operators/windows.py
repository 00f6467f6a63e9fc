"""Where the windows of a convolution or a pool lie. ONNX puts channels first, and Plait puts them last."""

from collections.abc import Sequence
from typing import Literal

import plait as pt
from plait.array.tensor import Tensor
from plait.base import dims
from plait.base.dims import Dim
from plait.base.errors import InvalidArgument
from plait.formats.symbolic.sizes import assume_at_most
from plait.primitives import views

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Ints = list[int]
Pairs = Sequence[tuple[Dim, Dim]]


def channels_last(x: Tensor) -> Tensor:
    return pt.moveaxis(x, 1, -1)


def channels_first(x: Tensor) -> Tensor:
    return pt.moveaxis(x, -1, 1)


def halves(total: Dim, auto_pad: str) -> tuple[Dim, Dim]:
    small, large = total // 2, total - total // 2
    return (small, large) if auto_pad == "SAME_UPPER" else (large, small)


def padded(x: Tensor, pairs: Pairs, fill: float = 0) -> Tensor:
    """`x`, whose channels are last, with more along each axis of space."""
    is_padded = any(side != 0 for pair in pairs for side in pair)
    return pt.pad(x, [(0, 0), *pairs, (0, 0)], constant_values=fill) if is_padded else x


class Layout:
    def __init__(self, kernel: Sequence[int], strides: Ints | None, dilations: Ints | None, pads: Ints | None) -> None:
        self.rank = rank = len(kernel)
        self.kernel, self.strides, self.dilations = tuple(kernel), strides or [1] * rank, dilations or [1] * rank
        pads = pads or [0] * 2 * rank
        if {len(self.strides), len(self.dilations), len(pads) / 2} != {rank} or not rank:
            raise InvalidArgument(f"the strides, dilations and pads must suit a window of shape {self.kernel}")
        if min(*kernel, *self.strides, *self.dilations) < 1 or min(pads) < 0:
            raise InvalidArgument("a window's sizes, strides and dilations must be positive, and its pads not negative")
        self.pads = list(zip(pads[:rank], pads[rank:], strict=True))
        self.spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, self.dilations, strict=True)]
        self.windows = tuple(zip(kernel, self.strides, self.dilations, strict=True))

    def padding(self, x: Tensor, auto_pad: str) -> Pairs:
        """For each axis of space of `x`, whose channels are last."""
        if x.ndim != self.rank + 2:
            raise InvalidArgument(f"a window of shape {self.kernel} needs an input with {self.rank + 2} axes")
        if not auto_pad.startswith("SAME"):
            return self.pads if auto_pad == "NOTSET" else [(0, 0)] * self.rank
        axes = zip(x.shape[1:-1], self.spans, self.strides, strict=True)
        totals = [dims.greatest((dims.ceil_divide(n, step) - 1) * step + span - n, 0) for n, span, step in axes]
        return [halves(total, auto_pad) for total in totals]

    def of(self, x: Tensor) -> Tensor:
        """The windows of a padded `x`, as (batch, *places, *kernel, channels)."""
        for length, span in zip(x.shape[1:-1], self.spans, strict=True):
            assume_at_most(span, length)
        return Tensor(views.window(x._value, axis=1, windows=self.windows))

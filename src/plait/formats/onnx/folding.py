"""What each operator does to symbolic sizes."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plait.base import dims, dtypes
from plait.base.dims import Dim, Undecidable
from plait.formats.symbolic import folding
from plait.formats.symbolic.sizes import are_equal, is_negative
from plait.formats.symbolic.values import Known, Value

_FIRST = slice(1)
_MOVED = {"Concat": slice(None), "Where": slice(1, None)} | dict.fromkeys(
    ["Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"], _FIRST
)
"""For each operator that only rearranges elements, the inputs that they come from."""


def _quotient(a: Dim, b: Dim) -> Dim:
    """Rounded towards zero."""
    top, bottom = (-1 if is_negative(size) else 1 for size in (a, b))
    return 0 if b == 0 else (a * top) // (b * bottom) * top * bottom


def _remainder(a: Dim, b: Dim) -> Dim:
    if is_negative(a) or is_negative(b - 1):
        raise Undecidable("the kinds of remainder differ here")
    return a % b


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _quotient,
    "Mod": _remainder,
    "Neg": operator.neg,
    "Abs": lambda size: -size if is_negative(size) else size,
    "Min": lambda *sizes: functools.reduce(dims.least, sizes),
    "Max": lambda *sizes: functools.reduce(dims.greatest, sizes),
}
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equal": are_equal,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}


def folded(kind: str, inputs: Sequence[Any], attrs: dict[str, Any], run: folding.Run) -> Sequence[Value] | None:
    """The node's results, if they can be known now."""
    if not folding.is_foldable(inputs):
        return None
    if not folding.is_symbolic(inputs):
        return folding.computed(run, inputs)
    if kind in _MOVED:
        return folding.moved(run, inputs, _MOVED[kind])
    first = inputs[0]
    if kind in _ARITHMETIC:
        return folding.elementwise(_ARITHMETIC[kind], inputs, first.dtype)
    if kind in _COMPARISONS:
        return folding.elementwise(_COMPARISONS[kind], inputs, dtypes.bool_)
    if kind == "Cast" and attrs["to"] in (dtypes.int32, dtypes.int64):
        return [Known(first.array, attrs["to"])]
    if kind == "ReduceProd" and first.array.ndim == 1 and not attrs.get("noop_with_empty_axes"):
        return [Known(np.full((1,) * attrs["keepdims"], dims.product(first.array), object), first.dtype)]
    return None

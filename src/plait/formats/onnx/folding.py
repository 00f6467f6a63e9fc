"""Computes, while tracing, the nodes whose inputs are small constants or sizes. Shapes stay symbolic that way."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plait.base import dims, dtypes
from plait.base.dims import Dim, Undecidable
from plait.formats.onnx.sizes import are_equal, is_negative
from plait.formats.onnx.values import Known, Value, tensor, untraced

_SMALL = 1024  # elements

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

Run = Callable[[Sequence[Value]], Sequence[Value]]


def folded(kind: str, inputs: Sequence[Value], attrs: dict[str, Any], run: Run) -> Sequence[Value] | None:
    """The node's results, if they can be known now."""
    known = [value for value in inputs if isinstance(value, Known) and value.size <= _SMALL]
    if not known or len(known) + sum(value is None for value in inputs) < len(inputs):
        return None
    if not any(value.is_symbolic for value in known):
        return _computed(run, inputs)
    if kind in _MOVED:
        return _moved(run, list(inputs), _MOVED[kind])
    first = known[0]
    if kind == "Cast" and attrs["to"] in (dtypes.int32, dtypes.int64):
        return [Known(first.array, attrs["to"])]
    if kind == "ReduceProd" and first.array.ndim == 1 and not attrs.get("noop_with_empty_axes"):
        return [Known(np.full((1,) * attrs["keepdims"], dims.product(first.array), object), first.dtype)]
    if rule := _ARITHMETIC.get(kind) or _COMPARISONS.get(kind):
        try:
            result = np.frompyfunc(rule, len(known), 1)(*[value.array.astype(object) for value in known])
            return [Known(result, first.dtype if kind in _ARITHMETIC else dtypes.bool_)]
        except (Undecidable, OverflowError):
            pass  # the graph will compute it
    return None


def _computed(run: Run, inputs: Sequence[Value]) -> list[Known] | None:
    with untraced():
        results = [tensor(value) for value in run(inputs)]
        return [Known(x.numpy()) for x in results] if all(x.size <= _SMALL for x in results) else None


def _moved(run: Run, inputs: list[Any], sources: slice) -> list[Known] | None:
    """Number the elements, let the operator move the numbers, and see which went where."""
    items: list[Dim] = []
    dtype = inputs[sources][0].dtype
    for n in range(len(inputs))[sources]:
        value = inputs[n]
        inputs[n] = Known(np.arange(len(items), len(items) + value.size).reshape(value.shape))
        items += value.array.ravel().tolist()
    if any(value is not None and value.is_symbolic for value in inputs) or not (results := _computed(run, inputs)):
        return None
    return [Known(np.array(items, object)[result.array], dtype) for result in results]

"""Sequences, which are Python lists, and optionals, which are a value or None. They exist only within a model."""

from typing import Any

import numpy as np

import plait as pt
from plait.array.arguments import as_axis
from plait.array.tensor import Tensor
from plait.base.dtypes import DType
from plait.base.errors import InvalidArgument, OutOfRange
from plait.formats.onnx.body import Closure
from plait.formats.onnx.operators import shapes
from plait.formats.onnx.operators.registry import Number, Raw, operator
from plait.formats.symbolic.values import Known, Value, only, require_few, sizes, tensor


def _position(items: list[Value], position: int, extra: int = 0) -> int:
    if not isinstance(items, list):
        raise InvalidArgument("it needs a sequence")
    if not -len(items) <= position < len(items) + extra:
        raise OutOfRange(f"a sequence of {len(items)} has no position {position}")
    return position + len(items) * (position < 0)


@operator("SequenceEmpty", folds=False)
def empty(*, dtype: DType | None = None) -> list[Value]:
    return []


@operator("SequenceConstruct", folds=False)
def construct(*items: Raw) -> list[Value]:
    return list(items)


@operator("SequenceLength", folds=False)
def length(items: Raw) -> Known:
    return Known(np.int64(len(items)))


@operator("SequenceAt", folds=False)
def item_at(items: Raw, position: Number) -> Value:
    return items[_position(items, position)]


@operator("SequenceInsert", folds=False)
def insert(items: Raw, item: Raw, position: Number = None) -> list[Value]:
    position = _position(items, len(items) if position is None else position, extra=1)
    return [*items[:position], item, *items[position:]]


@operator("SequenceErase", folds=False)
def erase(items: Raw, position: Number = -1) -> list[Value]:
    position = _position(items, position)
    return [*items[:position], *items[position + 1 :]]


@operator("SequenceMap", folds=False)
def map_items(first: Raw, *others: Raw, body: Closure) -> tuple[list[Value], ...]:
    columns = [first, *[x if isinstance(x, list) else [x] * len(first) for x in others]]
    rows = [body(*row) for row in zip(*columns, strict=True)]
    return tuple([row[n] for row in rows] for n in range(len(body.body.outputs)))


@operator("SplitToSequence", folds=False)
def split(x: Tensor, split: Raw = None, *, axis: int, keepdims: int) -> list[Tensor]:
    axis = as_axis(axis, x.ndim)
    if split is None and not keepdims:
        require_few(x.shape[axis], "items in a sequence")
        return list(pt.unstack(x, axis=axis))
    if split is not None and split.shape:
        counts = sizes(split)
    else:
        each, total = 1 if split is None else only(sizes(split)), x.shape[axis]
        require_few(len(starts := range(0, total, each)), "items in a sequence")
        counts = [min(each, total - start) for start in starts]
    return list(shapes.split(x, counts, axis=axis, outputs=len(counts)))


@operator("ConcatFromSequence", folds=False)
def join(items: Raw, *, axis: int, new_axis: int) -> Tensor:
    return shapes.concat(*[pt.expand_dims(tensor(x), axis) if new_axis else tensor(x) for x in items], axis=axis)


@operator("Optional", folds=False)
def optional(value: Raw = None, *, type: Any = None) -> tuple[Value]:
    return (value,)


@operator("OptionalHasElement", folds=False)
def has_element(value: Raw = None) -> Known:
    return Known(np.bool_(value is not None))


@operator("OptionalGetElement", folds=False)
def element(value: Raw) -> Value:
    if value is None:
        raise InvalidArgument("the optional is empty")
    return value

"""The promotion and broadcasting that primitives leave out."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from plait.array.tensor import Tensor
from plait.base import dtypes
from plait.base.dims import Dim, Poly, Shape
from plait.base.dtypes import DType
from plait.base.errors import InvalidArgument
from plait.core import context
from plait.core.value import Value
from plait.primitives import casts, views

SCALARS = (bool, int, float, complex, bytes, str, np.generic, Poly)


def default_dtype(kind: dtypes.Kind) -> DType:
    if kind not in dtypes.INEXACT:
        return {"bool": dtypes.bool_, "string": dtypes.string}.get(kind, dtypes.int64)
    real = context.context().default_float
    return real if kind == "float" else dtypes.promote(real, dtypes.complex64)


def inexact(dtype: DType) -> DType:
    """The dtype of a function such as `sqrt`, which turns integers into floats."""
    return default_dtype("float") if dtype.kind in dtypes.BITWISE else dtype


def python_scalar(scalar: Any) -> Any:
    scalar = scalar.item() if isinstance(scalar, np.generic) else scalar
    return scalar.encode() if isinstance(scalar, str) else scalar


def scalar_kind(scalar: Any) -> dtypes.Kind:
    scalar = python_scalar(scalar)
    for cls, dtype in dtypes.OF_SCALAR.items():
        if isinstance(scalar, cls):
            return dtype.kind
    return "int"


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype of an op on these. A scalar takes the others' dtype, unless it is of a higher kind."""
    found: list[DType] = []
    kinds: list[dtypes.Kind] = []
    for x in arrays_and_dtypes:
        if isinstance(x, SCALARS):
            kinds.append(scalar_kind(x))
        elif (dtype := dtypes.as_dtype(x.dtype if isinstance(x, (Tensor, np.ndarray)) else x)) not in found:
            found.append(dtype)
    if not found and not kinds:
        raise InvalidArgument("there must be at least one tensor or dtype")
    if len(found) > 1:
        found.sort(key=lambda dtype: -dtypes.RANK[dtype.kind])
    result, *others = found or [default_dtype(kinds[0])]
    for other in others:
        result = dtypes.promote(result, other)
    for kind in kinds:
        if dtypes.RANK[kind] > dtypes.RANK[result.kind] or (result is dtypes.string and kind != "string"):
            widest = dtypes.complex64 if result.kind == "float" and kind == "complex" else default_dtype(kind)
            result = dtypes.promote(result, widest)
    return result


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    """The shape that all of these broadcast to."""
    result: list[Dim] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise InvalidArgument(f"the shapes {' and '.join(str(tuple(s)) for s in shapes)} do not broadcast")
    return tuple(result)


def aligned(tensors: Sequence[Tensor], dtype: DType) -> list[Value]:
    """The values in one dtype and one shape, as an elementwise primitive wants them."""
    values = [tensor._value for tensor in tensors]
    shapes = [value.spec.shape for value in values]
    shape = shapes[0] if len(set(shapes)) == 1 else broadcast_shapes(*shapes)
    return [views.spread(casts.as_dtype(value, dtype), shape) for value in values]

"""Questions about dtypes and about the namespace itself."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from plait.array.arguments import located
from plait.array.promotion import default_dtype
from plait.array.tensor import Tensor
from plait.base import dtypes
from plait.base.dtypes import DType
from plait.base.errors import InvalidArgument
from plait.core import context
from plait.core.handler import Device
from plait.core.spec import MAX_RANK
from plait.primitives.complex_parts import real_dtype

_KINDS = {
    "bool": {"bool"},
    "signed integer": {"int"},
    "unsigned integer": {"uint"},
    "integral": dtypes.INTEGER,
    "real floating": dtypes.FLOAT,
    "complex floating": {"complex"},
    "numeric": dtypes.NUMERIC,
}


@dataclass(frozen=True)
class FloatLimits:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


@dataclass(frozen=True)
class IntegerLimits:
    bits: int
    min: int
    max: int
    dtype: DType


def _dtype_of(x: Any) -> DType:
    return dtypes.as_dtype(x.dtype if isinstance(x, Tensor | np.ndarray) else x)


@located
def finfo(type: Any, /) -> FloatLimits:
    """The limits of a float dtype, or of each part of a complex one. A tensor stands for its dtype."""
    dtype = real_dtype(_dtype_of(type))
    if dtype.kind != "float":
        raise InvalidArgument(f"{dtype} is not a float or complex dtype")
    if dtype is dtypes.bfloat16:
        from ml_dtypes import finfo as describe
    else:
        from numpy import finfo as describe  # type: ignore[assignment]
    info = describe(dtype.dtype)
    return FloatLimits(dtype.bits, float(info.eps), float(info.max), float(info.min), float(info.tiny), dtype)


@located
def iinfo(type: Any, /) -> IntegerLimits:
    """The limits of an integer dtype. A tensor stands for its dtype."""
    dtype = _dtype_of(type)
    if dtype.kind not in dtypes.INTEGER:
        raise InvalidArgument(f"{dtype} is not an integer dtype")
    return IntegerLimits(dtype.bits, *dtype.limits, dtype)


@located
def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether promotion takes one dtype to the other."""
    source, target = _dtype_of(from_), dtypes.as_dtype(to)
    try:
        return dtypes.promote(source, target) is target
    except InvalidArgument:
        return False


@located
def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether a dtype is `kind`: a dtype, a name such as "integral" or "real floating", or any of a tuple of those."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return dtypes.as_dtype(dtype) is dtypes.as_dtype(kind)
    if kind not in _KINDS:
        raise InvalidArgument(f"the kind must be a dtype or one of {list(_KINDS)}, not {kind!r}")
    return dtypes.as_dtype(dtype).kind in _KINDS[kind]


class __array_namespace_info__:
    """What the Array API standard lets a library ask of a namespace."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> Device:
        return context.default_device()

    def devices(self) -> tuple[Device, ...]:
        return tuple(context.devices())

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        inexact = {"real floating": default_dtype("float"), "complex floating": default_dtype("complex")}
        return {**inexact, "integral": dtypes.int64, "indexing": dtypes.int64}

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        """The dtypes that the standard names, which leaves out strings and the 16-bit floats."""
        kinds = ("bool", "numeric") if kind is None else kind
        return {name: dtype for name, dtype in dtypes.BY_NAME.items() if not dtype.is_half and isdtype(dtype, kinds)}

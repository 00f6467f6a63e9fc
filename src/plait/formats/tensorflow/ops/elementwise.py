"""Ops that treat each element alone."""

import functools
import operator
from collections.abc import Callable
from typing import Any, Literal

import plait as pt
from plait.array.tensor import Tensor
from plait.base import dims, dtypes
from plait.base.dims import Dim, Undecidable
from plait.base.dtypes import DType
from plait.formats.symbolic import folding
from plait.formats.symbolic.sizes import are_equal, matched
from plait.formats.symbolic.values import Known
from plait.formats.tensorflow.ops.registry import op, unary
from plait.formats.tensorflow.ops.sizes import in_shape

unary(
    Abs=pt.abs,
    Acos=pt.acos,
    Acosh=pt.acosh,
    Asin=pt.asin,
    Asinh=pt.asinh,
    Atan=pt.atan,
    Atanh=pt.atanh,
    Ceil=pt.ceil,
    ComplexAbs=pt.abs,
    Conj=pt.conj,
    Cos=pt.cos,
    Cosh=pt.cosh,
    Erf=pt.erf,
    Erfc=pt.erfc,
    Exp=pt.exp,
    Expm1=pt.expm1,
    Floor=pt.floor,
    Imag=pt.imag,
    Invert=pt.bitwise_invert,
    IsFinite=pt.isfinite,
    IsInf=pt.isinf,
    IsNan=pt.isnan,
    Log=pt.log,
    Log1p=pt.log1p,
    LogicalNot=pt.logical_not,
    Real=pt.real,
    Reciprocal=lambda x: _divide(pt.ones_like(x), x),
    Rint=pt.round,
    Round=pt.round,
    Rsqrt=lambda x: 1 / pt.sqrt(x),
    Sigmoid=pt.sigmoid,
    Sign=pt.sign,
    Sin=pt.sin,
    Sinh=pt.sinh,
    Sqrt=pt.sqrt,
    Square=pt.square,
    Tan=pt.tan,
    Tanh=pt.tanh,
)


def _on_sizes(rule: Callable[..., Any], dtype: DType | None = None) -> Callable[..., list[Known] | None]:
    return lambda *inputs, **attributes: folding.elementwise(rule, inputs, dtype or inputs[-1].dtype)


def _by_positive(fn: Callable[[Dim, Dim], Dim]) -> Callable[..., list[Known] | None]:
    def divide(a: Dim, b: Dim) -> Dim:
        if not (b > 0 if isinstance(b, int) else a >= 0 and b >= 0):
            raise Undecidable(f"the sign of {a} / {b} is not known")
        return fn(a, b)

    return _on_sizes(divide)


def _binary(name: str, fn: Callable[[Tensor, Tensor], Tensor], on_sizes: Any = None) -> None:
    op(*name.split(), folds=True, on_sizes=on_sizes)(lambda x, y: fn(*matched(x, y)))


def _truncated_remainder(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.kind == "float":
        return pt.copysign(pt.abs(x) % pt.abs(y), x)
    rest = x % y
    return pt.where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)


def _divide(x: Tensor, y: Tensor) -> Tensor:
    """Integers are rounded towards zero."""
    return (x - _truncated_remainder(x, y)) // y if x.dtype.kind in dtypes.INTEGER else x / y


def _squared_difference(x: Tensor, y: Tensor) -> Tensor:
    return (x - y) * pt.conj(x - y)


_binary("Add AddV2", pt.add, _on_sizes(operator.add))
_binary("Sub", pt.subtract, _on_sizes(operator.sub))
_binary("Mul", pt.multiply, _on_sizes(operator.mul))
_binary(
    "FloorDiv", lambda x, y: pt.floor(x / y) if x.dtype.kind == "float" else x // y, _by_positive(operator.floordiv)
)
_binary("FloorMod", pt.remainder, _by_positive(operator.mod))
_binary("Maximum", pt.maximum, _on_sizes(dims.greatest))
_binary("Minimum", pt.minimum, _on_sizes(dims.least))
_binary("Less", pt.less, _on_sizes(operator.lt, pt.bool))
_binary("LessEqual", pt.less_equal, _on_sizes(operator.le, pt.bool))
_binary("Greater", pt.greater, _on_sizes(operator.gt, pt.bool))
_binary("GreaterEqual", pt.greater_equal, _on_sizes(operator.ge, pt.bool))
_binary("Div RealDiv", _divide)
_binary("TruncateDiv", lambda x, y: pt.trunc(_divide(x, y)))
_binary("Mod TruncateMod", _truncated_remainder)
_binary("DivNoNan", lambda x, y: pt.where(y == 0, 0, x / y))
_binary("MulNoNan", lambda x, y: pt.where(y == 0, 0, x * y))
_binary("Xdivy", lambda x, y: pt.where(x == 0, 0, x / y))
_binary("Xlogy", lambda x, y: pt.where(x == 0, 0, x * pt.log(y)))
_binary("Pow", pt.pow)
_binary("Atan2", pt.atan2)
_binary("SquaredDifference", _squared_difference)
_binary("LogicalAnd", pt.logical_and)
_binary("LogicalOr", pt.logical_or)
_binary("BitwiseAnd", pt.bitwise_and)
_binary("BitwiseOr", pt.bitwise_or)
_binary("BitwiseXor", pt.bitwise_xor)
_binary("LeftShift", lambda x, y: x << pt.clip(y, 0, x.dtype.bits - 1))
_binary("RightShift", lambda x, y: x >> pt.clip(y, 0, x.dtype.bits - 1))


@op("Neg", on_sizes=_on_sizes(operator.neg))
def negative(x: Tensor) -> Tensor:
    return -x


@op("Equal", on_sizes=_on_sizes(are_equal, pt.bool))
def equal(x: Tensor, y: Tensor, *, incompatible_shape_error: bool = True) -> Tensor:
    sizes = zip(x.shape[::-1], y.shape[::-1], strict=False)
    if not incompatible_shape_error and any(type(a) is type(b) is int and a != b and 1 not in (a, b) for a, b in sizes):
        return pt.asarray(False)
    return pt.equal(*matched(x, y))


@op("NotEqual", on_sizes=_on_sizes(lambda a, b: not are_equal(a, b), pt.bool), attributes_of=equal)
def not_equal(x: Tensor, y: Tensor, **attributes: bool) -> Tensor:
    return ~equal(x, y, **attributes)


@op("AddN", on_sizes=_on_sizes(lambda *sizes: dims.total(sizes)))
def add_all(*terms: Tensor) -> Tensor:
    return functools.reduce(pt.add, [in_shape(x, terms[0].shape) for x in terms])


@op("ClipByValue", folds=True)
def clip(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    x, low, high = matched(x, low, high)
    return pt.maximum(pt.minimum(x, high), low)


_select_sizes = _on_sizes(lambda flag, a, b: a if flag else b)


@op("SelectV2", on_sizes=_select_sizes)
def select(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return pt.where(*matched(condition, x, y))


@op("Select", on_sizes=lambda condition, x, y: _select_sizes(condition, x, y) if len(x.shape) <= 1 else None)
def select_rows(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return select(pt.reshape(condition, (*condition.shape, *[1] * (x.ndim - condition.ndim))), x, y)


def _cast_sizes(x: Known, *, DstT: DType, Truncate: bool = False) -> list[Known] | None:
    return [Known(x.array, DstT)] if DstT in (pt.int32, pt.int64) else None


@op("Cast", on_sizes=_cast_sizes)
def cast(x: Tensor, *, DstT: DType, Truncate: Literal[False] = False) -> Tensor:
    return pt.astype(pt.real(x) if x.dtype.kind == "complex" and DstT.kind in dtypes.REAL else x, DstT)

"""Operators that act on each element."""

import functools
import math
from collections.abc import Callable
from typing import Literal

import plait as pt
from plait.array.tensor import Tensor
from plait.base import dtypes
from plait.base.dtypes import DType
from plait.base.errors import Unimplemented
from plait.formats.onnx.operators.registry import OPERATORS, Raw, operator
from plait.formats.symbolic.sizes import matched
from plait.formats.symbolic.values import Known, Value, tensor
from plait.primitives import casts


def _unary(name: str) -> Callable[[Tensor], Tensor]:
    return lambda x: getattr(pt, name)(x)


def _combining(name: str) -> Callable[..., Tensor]:
    return lambda *tensors: functools.reduce(getattr(pt, name), matched(*tensors))


_SAME_NAME = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor IsNaN Log Log1p"
_SAME_NAME += " Reciprocal Round Sigmoid Sign Sin Sinh Sqrt Tan Tanh"
_UNARY = {kind: kind.lower() for kind in _SAME_NAME.split()}
_UNARY |= {"Neg": "negative", "Not": "logical_not", "BitwiseNot": "bitwise_invert"}
_COMBINING = {
    "Add": "add",
    "Sum": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Max": "maximum",
    "Min": "minimum",
    "And": "logical_and",
    "Or": "logical_or",
    "Xor": "logical_xor",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
}
for _table, _make in ((_UNARY, _unary), (_COMBINING, _combining)):
    for _kind, _name in _table.items():
        operator(_kind)(_make(_name))


@operator("Erf")
def erf(x: Tensor) -> Tensor:
    return pt.erf(x).astype(x.dtype)


@operator("Mean")
def mean(*tensors: Tensor) -> Tensor:
    return functools.reduce(pt.add, matched(*tensors)) / len(tensors)


def _rounded_down_wrongly(a: Tensor, b: Tensor) -> Tensor:
    """Where flooring an integer quotient is not truncating it."""
    return (a % b != 0) & ((a < 0) != (b < 0))


@operator("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    a, b = matched(a, b)
    return a // b + _rounded_down_wrongly(a, b).astype(a.dtype) if a.dtype.kind in dtypes.INTEGER else a / b


@operator("Mod")
def remainder(a: Tensor, b: Tensor, *, fmod: Literal[0, 1]) -> Tensor:
    a, b = matched(a, b)
    if fmod and a.dtype.kind == "float":
        return pt.copysign(pt.abs(a) % pt.abs(b), a)
    return pt.where(_rounded_down_wrongly(a, b), a % b - b, a % b) if fmod else a % b


@operator("Pow")
def power(x: Tensor, exponent: Raw) -> Tensor:
    if isinstance(exponent, Known) and exponent.size == 1 and (whole := exponent.array.item()) in (2, 3, 4):
        return pt.pow(x, int(whole)).reshape((1,) * (len(exponent.shape) - x.ndim) + x.shape)
    x, y = matched(x, tensor(exponent))
    if x.dtype is y.dtype or (x.dtype.kind in dtypes.INTEGER and y.dtype.kind in dtypes.INTEGER):
        return pt.pow(x, y.astype(x.dtype))
    return pt.pow(x.astype(pt.float64), y.astype(pt.float64)).astype(x.dtype)


@operator("BitShift")
def shift(x: Tensor, amount: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return (pt.bitwise_left_shift if direction == "LEFT" else pt.bitwise_right_shift)(*matched(x, amount))


@operator("Where")
def where(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    return pt.where(*matched(condition, if_true, if_false))


@operator("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    return ((x == -math.inf) & bool(detect_negative)) | ((x == math.inf) & bool(detect_positive))


@operator("Clip")
def clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    low, high = (bound.reshape(()) if isinstance(bound, Tensor) else bound for bound in (min, max))
    return pt.clip(x, low, high)


@operator("Cast")
def cast(x: Tensor, *, to: DType, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The last two attributes concern only the 8-bit floats."""
    if x.dtype is dtypes.string:
        raise Unimplemented("Plait does not read numbers from strings")
    return x.astype(to)


@operator("CastLike", folds=False)
def cast_like(x: Raw, like: Raw, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return x if x.dtype is like.dtype else OPERATORS["Cast"]([x], {"to": like.dtype})[0]


@operator("BitCast")
def bit_cast(x: Tensor, *, to: DType) -> Tensor:
    source = x.astype(pt.uint8) if x.dtype is pt.bool else x
    return Tensor(casts.bitcast(source._value, dtype=pt.uint8 if to is pt.bool else to)).astype(to)


# These have function bodies, but Plait's own forms are faster, or keep their range and their gradients.


@operator("Relu")
def relu(x: Tensor) -> Tensor:
    return pt.nn.relu(x)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return pt.nn.leaky_relu(x, alpha)


@operator("PRelu")
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    x, slope = matched(x, slope)
    return pt.where(x < 0, x * slope, x)


@operator("Elu")
def elu(x: Tensor, *, alpha: float) -> Tensor:
    return pt.nn.elu(x, alpha)


@operator("Selu")
def selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return gamma * pt.nn.elu(x, alpha)


@operator("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"]) -> Tensor:
    return pt.nn.gelu(x, approximate == "tanh")


@operator("Softplus")
def softplus(x: Tensor) -> Tensor:
    return pt.nn.softplus(x)


@operator("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (1 + pt.abs(x))


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return pt.clip(alpha * x + beta, 0, 1)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float) -> Tensor:
    return pt.where(x > alpha, x, 0)

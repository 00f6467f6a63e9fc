"""The elementwise primitives. Each keeps Plait's answer where ONNX leaves one open, as for a zero divisor.

One with no rule of its own is written as its loop form, if ONNX has all the steps of that.
"""

import math
from collections.abc import Callable, Sequence

from plait.base import dtypes, expr
from plait.base.dtypes import DType
from plait.base.errors import Unimplemented
from plait.base.expr import Expr
from plait.core.graph import Node
from plait.formats.onnx.export.builder import Builder, Wire, carrier
from plait.primitives.approximations.coefficients import ERFC
from plait.primitives.families import Elementwise

Rule = Callable[..., Wire]


def _plain(kind: str, for_bools: str | None = None) -> Rule:
    def rule(b: Builder, *inputs: Wire) -> Wire:
        if inputs[0].dtype is not dtypes.bool_:
            return b(kind, *inputs)
        return b(for_bools, *inputs) if for_bools else b(kind, *[b.cast(x, dtypes.int32) for x in inputs])

    return rule


def _extreme(kind: str, for_bools: str, beats: str) -> Rule:
    def rule(b: Builder, x: Wire, y: Wire) -> Wire:
        # ONNX Runtime's own compares only the low halves of some 64-bit integers.
        return b.where(b(beats, x, y), x, y) if x.dtype is dtypes.int64 else _plain(kind, for_bools)(b, x, y)

    return rule


def cast(b: Builder, x: Wire, dtype: DType) -> Wire:
    if x.dtype.kind != "float" or dtype.kind not in dtypes.INTEGER:
        return x
    low, high = dtype.limits
    fits = b("And", b("GreaterOrEqual", x, float(low)), b("Less", x, float(high + 1)))
    whole = b.cast(b.where(fits, x, 0), carrier(dtype))
    return b.where(b("GreaterOrEqual", x, float(high + 1)), high, b.where(b("Less", x, float(low)), low, whole))


def _is_signed(b: Builder, x: Wire) -> Wire:
    return b("Or", b("Less", x, 0), b("Less", b("Reciprocal", x), 0))


def _copysign(b: Builder, x: Wire, y: Wire) -> Wire:
    return b("Mul", b("Abs", x), b("Where", _is_signed(b, y), -1, 1, dtype=x.dtype))


def _divide_down(b: Builder, x: Wire, y: Wire, gives_rest: bool) -> Wire:
    if x.dtype.kind == "float":
        rest = b("Mod", x, y, fmod=1)
        opposes = b("And", b("Not", b("Equal", rest, 0)), b("Xor", b("Less", rest, 0), b("Less", y, 0)))
        if gives_rest:
            return b.where(opposes, b("Add", rest, y), rest)
        quotient = b("Round", b("Sub", b("Div", b("Sub", x, rest), y), b.cast(opposes, x.dtype)))
        is_extreme = b("Or", b("Equal", y, 0), b("Or", b("IsInf", x), b("IsInf", y)))
        return b.where(is_extreme, b("Div", x, y), quotient)
    may_trap = b("Or", b("Equal", y, 0), b("Equal", y, -1))
    rest = b("Mod", x, divisor := b.where(may_trap, 1, y))
    if gives_rest:
        return rest
    quotient = b("Div", x, divisor)
    went_up = b("Not", b("Equal", b("Add", b("Mul", quotient, divisor), rest), x))
    return b.where(may_trap, b("Mul", x, y), b("Sub", quotient, b.cast(went_up, x.dtype)))


def _shift(direction: str) -> Rule:
    def rule(b: Builder, x: Wire, amount: Wire) -> Wire:
        """ONNX shifts only unsigned integers, so a negative one is inverted before and after a shift to the right."""
        signs = b("Neg", b.cast(b("Less", x, 0), x.dtype)) if direction == "RIGHT" else b.number(0, x.dtype)
        is_narrow = b("And", b("GreaterOrEqual", amount, 0), b("Less", amount, 64))
        unsigned = [b.cast(each, dtypes.uint64) for each in (b("BitwiseXor", x, signs), b.where(is_narrow, amount, 0))]
        shifted = b.cast(b("BitShift", *unsigned, direction=direction), x.dtype)
        return b("BitwiseXor", b.where(is_narrow, shifted, 0), signs)

    return rule


def _log1p(b: Builder, x: Wire) -> Wire:
    """The rounding of `1 + x` cancels between the logarithm and the divisor."""
    total = b("Add", x, 1)
    corrected = b("Mul", b("Log", total), b("Div", x, b("Sub", total, 1)))
    return b.where(b("Or", b("Equal", total, 1), b("Equal", x, math.inf)), x, corrected)


def _expm1(b: Builder, x: Wire) -> Wire:
    power = b("Exp", x)
    plain = b("Sub", power, 1)
    corrected = b.where(b("Equal", power, 1), x, b("Mul", plain, b("Div", x, b("Log", power))))
    return b.where(b("Less", b("Abs", x), 1), corrected, plain)


def _erfc(b: Builder, x: Wire) -> Wire:
    """By the polynomial of Plait's own, since `1 - Erf` has no correct digit in the tail."""
    a = b("Abs", x)
    argument = b("Sub", 1, b("Div", 6, b("Add", a, 3)))
    *lower, top = ERFC[8 * x.dtype.itemsize]
    excess = b.number(top, x.dtype)
    for coefficient in reversed(lower):
        excess = b("Add", b("Mul", excess, argument), coefficient)
    ratio = b("Div", b("Add", excess, 1), b("Add", b("Mul", a, 2), 1))
    tail = b("Mul", b("Exp", b("Neg", b("Mul", a, a))), ratio)
    return b.where(b("Less", x, 0), b("Sub", 2, tail), tail)


def _logaddexp(b: Builder, x: Wire, y: Wire) -> Wire:
    gap = b.where(b("Equal", x, y), 0, b("Abs", b("Sub", x, y)))
    return b("Add", b("Max", x, y), _log1p(b, b("Exp", b("Neg", gap))))


def _hypot(b: Builder, x: Wire, y: Wire) -> Wire:
    large, small = (b(kind, b("Abs", x), b("Abs", y)) for kind in ("Max", "Min"))
    ratio = b.where(b("Equal", large, small), 1, b("Div", small, large))
    result = b("Mul", large, b("Sqrt", b("Add", b("Mul", ratio, ratio), 1)))
    return b.where(b("Or", b("IsInf", x), b("IsInf", y)), math.inf, result)


def _atan2(b: Builder, y: Wire, x: Wire) -> Wire:
    up, along = b("Abs", y), b("Abs", x)
    ratio = b.where(b("Equal", up, along), b.cast(b("Greater", up, 0), y.dtype), b("Div", up, along))
    angle = b("Atan", ratio)
    return _copysign(b, b.where(_is_signed(b, x), b("Sub", math.pi, angle), angle), y)


def _sech_squared(b: Builder, x: Wire) -> Wire:
    small = b("Exp", b("Mul", b("Abs", x), -2))
    return b("Div", b("Mul", small, 4), b("Mul", total := b("Add", small, 1), total))


def _power(b: Builder, x: Wire, y: Wire) -> Wire:
    if x.dtype.kind != "float":
        raise Unimplemented("pow of integers")
    return b("Pow", x, y)


_SAME_NAME = "abs acos acosh asin asinh atan atanh cos cosh erf exp log sigmoid sin sinh tan tanh"

_RULES: dict[str, Rule] = {
    **{name: _plain(name.capitalize()) for name in _SAME_NAME.split()},
    "maximum": _extreme("Max", "Or", "Greater"),
    "minimum": _extreme("Min", "And", "Less"),
    "bitwise_invert": _plain("BitwiseNot", "Not"),
    "bitwise_left_shift": _shift("LEFT"),
    "bitwise_right_shift": _shift("RIGHT"),
    "cast": cast,
    "floor_divide": lambda b, x, y: _divide_down(b, x, y, False),
    "remainder": lambda b, x, y: _divide_down(b, x, y, True),
    "pow": _power,
    "erfc": _erfc,
    "expm1": _expm1,
    "log1p": _log1p,
    "log2": lambda b, x: b("Div", b("Log", x), math.log(2)),
    "log10": lambda b, x: b("Div", b("Log", x), math.log(10)),
    "logaddexp": _logaddexp,
    "hypot": _hypot,
    "atan2": _atan2,
    "sech_squared": _sech_squared,
}

_STEPS: dict[str, Rule] = {
    **{name: _plain(name.capitalize()) for name in ("abs", "add", "ceil", "div", "floor", "neg", "sqrt", "sub")},
    "mul": _plain("Mul", "And"),
    "rint": _plain("Round"),
    "trunc": lambda b, x: b.where(b("Less", x, 0), b("Ceil", x), b("Floor", x)),
    "copysign": _copysign,
    "and": _plain("BitwiseAnd", "And"),
    "or": _plain("BitwiseOr", "Or"),
    "xor": _plain("BitwiseXor", "Xor"),
    "lt": _plain("Less"),
    "le": _plain("LessOrEqual"),
    "eq": _plain("Equal"),
    "ne": lambda b, x, y: b("Not", b("Equal", x, y)),
    "select": Builder.where,
}


def _by_loop_form(b: Builder, op: Elementwise, node: Node, wires: Sequence[Wire]) -> Wire:
    operands = [Expr("load", (), x.dtype.widened, (None, n)) for n, x in enumerate(node.inputs)]
    done, root = dict(zip(operands, wires, strict=True)), op.formula(*operands)
    for step in expr.walk([root]):
        if step.op == "const":
            done[step] = b.number(expr.value_of(step).item(), carrier(step.dtype))
        elif step.op in _STEPS:
            result = _STEPS[step.op](b, *map(done.__getitem__, step.args))
            done[step] = result if step is root else b.carried(result, step.dtype)
        elif step not in done:
            raise Unimplemented(op.name)
    return done[root]


def written(b: Builder, node: Node, wires: Sequence[Wire]) -> Wire | None:
    """The node's result, not yet wrapped or rounded to its dtype. None if the node is not elementwise."""
    if node.op.name in _RULES:
        return _RULES[node.op.name](b, *wires, **node.attrs)
    return _by_loop_form(b, node.op, node, wires) if isinstance(node.op, Elementwise) else None

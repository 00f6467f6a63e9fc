"""Loop forms in the instructions that this processor does best. The results are the same bits."""

from plait.base import dtypes, expr
from plait.base.expr import Expr
from plait.compiler.cpu.target import Target

_HALF_AND_FULL = {dtypes.float16, dtypes.float32}


def expand(value: Expr, target: Target) -> Expr:
    """Like `expr.expand`."""

    def change(part: Expr) -> Expr:
        if part.op != "call":
            return part
        is_cast = part.attr.name == f"to_{part.dtype}"
        if is_cast and target.converts_halves and {part.dtype, part.args[0].dtype} == _HALF_AND_FULL:
            return part.args[0].convert(part.dtype)
        return part.attr(*part.args)

    def choose(part: Expr) -> Expr:
        if part.op == "scaled":
            return part.args[0].apply("scalef", part.args[1]) if target.has_avx512 else part.args[2]
        return _divide_as_floats(part, target) if part.op == "quot" and part.args[1].op != "const" else part

    return expr.rewrite(expr.rewrite(value, change), choose)


def _divide_as_floats(part: Expr, target: Target) -> Expr:
    """No vector instruction divides integers, but a float quotient truncates to the same while the operands fit."""
    wide = dtypes.float32 if part.dtype.bits <= 16 else dtypes.float64
    a, b = (arg.convert(wide) for arg in part.args)
    if part.dtype.bits < 64:
        return (a / b).convert(part.dtype)
    if not target.has_avx512:  # and so converts 64-bit integers one by one
        return part
    is_large = abs(a) >= 2.0**53
    return expr.rarely(is_large, part, (expr.select(is_large, 0, a) / b).convert(part.dtype))

"""Recognises a stage that is a batch of matrix products, whatever op it came from."""

from dataclasses import dataclass

from plait.base import dims
from plait.base.dims import Dim, Var
from plait.base.expr import Expr
from plait.compiler.program import Stage
from plait.primitives import arithmetic


@dataclass(frozen=True)
class Contraction:
    """`out[.., m, n] = sum over k of a(.., m, k) * b(.., k, n)`, where `n` is contiguous in `out`."""

    batch: tuple[Var, ...]
    m: Var
    n: Var
    k: Var
    a: Expr
    b: Expr


def is_product(value: Expr) -> bool:
    return value.op == "mul" or (value.op == "call" and value.attr.name == arithmetic.multiply.name)


def match(stage: Stage) -> Contraction | None:
    value = stage.value
    if not is_product(value) or stage.combine != "add" or len(stage.over) != 1 or len(stage.axes) < 2:
        return None
    if stage.is_running:
        return None
    *batch, m, n = stage.axes
    for a, b in (value.args, value.args[::-1]):
        if n not in a.unknowns and m not in b.unknowns and dims.stride(stage.offset, n) == 1:
            return Contraction(tuple(batch), m, n, stage.over[0], a, b)
    return None


def matrix_strides(operand: Expr, rows: Var, columns: Var) -> tuple[Dim, Dim] | None:
    """The strides of an operand that can be read where it is."""
    if operand.op != "load":
        return None
    down, across = dims.stride(operand.position, rows), dims.stride(operand.position, columns)
    return None if down is None or across is None else (down, across)

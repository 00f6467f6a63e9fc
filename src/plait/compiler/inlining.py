"""Loop forms that cost less where their elements are used than as a buffer of their own."""

import functools
import itertools
from collections.abc import Callable
from typing import TypeAlias

from plait.base import dims, expr
from plait.base.dims import Dim, Shape, Var, estimate
from plait.base.expr import Expr
from plait.base.loops import Loops, Write, loop_over
from plait.compiler.program import cost_of, extent
from plait.compiler.sharing import is_cheap
from plait.primitives.arithmetic import multiply
from plait.primitives.families import Formula

Element: TypeAlias = Callable[[Shape], Expr]

_FEW_TERMS = 9
_MOST_WORK = 160  # in one element, since compile time follows it
_FEW_RESULTS = 16  # too few to fill vectors, which then do better along the terms
_FEW_BLOCKS = 5
_TINY_MATRIX = 16

_MULTIPLY = Formula(multiply.name, 1, Expr.__mul__)  # a bare product would be taken for the term of a `dot`
_COMBINE: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": Expr.__add__,
    "mul": lambda a, b: _MULTIPLY.on((a, b), a.dtype),
    "max": lambda a, b: expr.select(a < b, b, a),
    "min": lambda a, b: expr.select(b < a, b, a),
}


def inlined(loops: Loops, shape: Shape, is_stored: bool) -> Element | None:
    """The elements as a function of their index, if that is the better form. `is_stored` if a buffer is made anyway."""
    return (
        _short_reduction(loops, shape) or _interleaved(loops, shape) or (None if is_stored else _bordered(loops, shape))
    )


def _short_reduction(loops: Loops, shape: Shape) -> Element | None:
    """A reduction of few terms, with those written out."""
    write, *others = loops.writes
    terms = extent(write.over)
    if others or not write.combine or not isinstance(terms, int) or not 2 <= terms <= _FEW_TERMS:
        return None
    is_running = any(var.dim in write.index for var in write.over)
    work = terms * sum(map(cost_of, expr.walk([write.value])))
    if write.value.op == "mul" and terms * estimate(shape[-1]) > _TINY_MATRIX:  # a `dot`, which has better ways
        return None
    if is_running or work > _MOST_WORK or estimate(extent(write.axes)) < _FEW_RESULTS:
        return None

    def element(index: Shape) -> Expr:
        result = {var: index[write.index.index(var.dim)] for var in write.axes}
        steps = itertools.product(*[range(var.extent) for var in write.over])
        values = [expr.substitute(write.value, result | dict(zip(write.over, step, strict=True))) for step in steps]
        total = functools.reduce(_COMBINE[str(write.combine)], values)
        total = total + 0 if write.combine == "add" else total  # a sum is never -0.0
        return loops.finish(total) if loops.finish else total

    return element


def _bordered(loops: Loops, shape: Shape) -> Element | None:
    """Blocks that are cheap to read and make up the whole, of which one is the most, as in padding and rolling."""
    writes = sorted((w for w in loops.writes if extent(w.axes) != 0), key=lambda w: estimate(extent(w.axes)))
    sizes = [extent(write.axes) for write in writes]
    if loops.finish or not 2 <= len(writes) <= _FEW_BLOCKS or dims.total(sizes) != dims.product(shape):
        return None
    if loops.dtype.itemsize < 4:  # few processors can mask a load of such lanes
        return None
    if 4 * estimate(sizes[-1]) < 3 * estimate(dims.product(shape)):
        return None
    if not all(_is_block(write) and is_cheap(write.value, size) for write, size in zip(writes, sizes, strict=True)):
        return None

    def element(index: Shape) -> Expr:
        result = writes[0].value if writes[0].value.op == "const" else expr.constant(0, loops.dtype)
        for write in writes:
            places, margins = _locate(write, index, shape)
            result = expr.guarded(margins, expr.substitute(write.value, places), result)
        return result

    return element


def _interleaved(loops: Loops, shape: Shape) -> Element | None:
    """A few light parts, each one place wide in the last axis. To compute all and choose beats writing with gaps."""
    writes = loops.writes
    if loops.finish or not 2 <= len(writes) <= _FEW_BLOCKS or len(shape) < 2 or shape[-1] != len(writes):
        return None
    outer = loop_over(shape)[1][:-1]
    if any(write.index != (*outer, n) or write.over or write.update for n, write in enumerate(writes)):
        return None
    if len(writes) * sum(map(cost_of, expr.walk(write.value for write in writes))) > _MOST_WORK // 2:
        return None

    def element(index: Shape) -> Expr:
        *parts, result = (expr.substitute(w.value, _locate(w, index, shape)[0]) for w in writes)
        if isinstance(index[-1], int):
            return [*parts, result][index[-1]]
        for n, part in enumerate(parts):
            result = expr.select(expr.index(index[-1]).eq(n), part, result)
        return result

    return element


def _is_block(write: Write) -> bool:
    steps = [dims.stride(position, var) for position in write.index for var in write.axes]
    return not (write.over or write.update) and set(steps) <= {0, 1} and steps.count(1) == len(write.axes)


def _locate(write: Write, index: Shape, shape: Shape) -> tuple[dict[Var, Dim], list[Dim]]:
    """The point of a block's loops that writes to `index`, and how far that is inside each edge that is not outer."""
    places: dict[Var, Dim] = {}
    margins: list[Dim] = []
    for wanted, written, size in zip(index, write.index, shape, strict=True):
        var = next((var for var in write.axes if var in dims.unknowns(written)), None)
        start, count = (written - var.dim, var.extent) if var else (written, 1)
        places |= {var: wanted - start} if var else {}
        margins += [wanted - start] * (start != 0) + [start + count - 1 - wanted] * (start + count != size)
    return places, margins

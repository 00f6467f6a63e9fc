"""Contractions as calls of cuBLAS."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from plait.base import dims, expr
from plait.base.dims import Dim, Var
from plait.base.expr import Expr
from plait.compiler import contraction
from plait.compiler.gpu.spaces import count, flat, spread
from plait.compiler.program import Buffer, Stage, Step, span
from plait.primitives.casts import cast_expr

if TYPE_CHECKING:
    from plait.compiler.gpu.schedule import Scheduler

_LEAST_WORK = 1 << 23  # multiply-adds. Below this our own kernel is as quick, and can take in what follows it
_LEAST_SIDE = 4
_MAX_SIDE = (1 << 31) - 1


@dataclass(frozen=True)
class Matrix:
    """A batch of matrices in a buffer, each stored by rows, or by columns if it `is_transposed`."""

    buffer: Buffer
    start: int
    is_transposed: bool
    leading: int
    batch_stride: int

    def __str__(self) -> str:
        return f"{self.buffer}{'.mT' * self.is_transposed}"


@dataclass(frozen=True, eq=False)
class Product(Step):
    """`out = a @ b`, `batch` times over."""

    a: Matrix
    b: Matrix
    out: Matrix
    batch: int
    m: int
    n: int
    k: int

    @property
    def reads(self) -> list[Buffer]:
        return [self.a.buffer, self.b.buffer]

    @property
    def writes(self) -> list[Buffer]:
        return [self.out.buffer]

    @property
    def parameters(self) -> list[tuple[Buffer, int]]:
        """Each buffer, and the element of it that cuBLAS is pointed to."""
        return [(matrix.buffer, matrix.start) for matrix in (self.out, self.a, self.b)]

    def __str__(self) -> str:
        return f"cuBLAS {self.out} = {self.a} @ {self.b}, {self.batch} of {self.m} x {self.k} x {self.n}"


def suits_cublas(batch: int, m: int, n: int, k: int) -> bool:
    return batch * m * n * k >= _LEAST_WORK and min(m, n, k) >= _LEAST_SIDE and max(batch, m, n, k) <= _MAX_SIDE


def add_product(scheduler: "Scheduler", stage: Stage) -> bool:
    """Schedule the stage if it is a product that suits cuBLAS, and say whether it was."""
    parts = contraction.match(stage)
    if parts is None or stage.value.dtype.kind != "float":
        return False
    tall = [var for var in parts.batch if parts.b.unknowns.isdisjoint(parts.batch[parts.batch.index(var) :])]
    groups = parts.batch[: len(parts.batch) - len(tall)], (*tall, parts.m), (parts.n,), (parts.k,)
    sizes = list(map(count, groups))
    if not suits_cublas(*sizes):
        return False
    batch, m, n, k = (Var(f"product {name}", size) for name, size in zip("bmnk", sizes, strict=True))
    bindings: dict[Var, Dim] = {}
    for whole, group in zip((batch, m, n, k), groups, strict=True):
        bindings |= spread(whole.dim, group)
    a, b = _narrowed(parts.a), _narrowed(parts.b)
    a, b = (expr.substitute(side, bindings) for side in ((a, b) if a.dtype is b.dtype else (parts.a, parts.b)))

    def operand(value: Expr, rows: Var, columns: Var) -> Matrix:
        order = sorted((rows, columns), key=lambda var: -_least_step(value, var))
        axes = [*[batch] * (batch in value.unknowns), *order]
        found = _matrix(value, batch, rows, columns)
        return found or cast(Matrix, _matrix(scheduler.stored(value, axes, stage.line), batch, rows, columns))

    # cuBLAS cannot be told to hold back after a failed check, so it never writes over an input.
    offset = dims.substitute(stage.offset, bindings)
    out = None if stage.out.overwrites else _matrix(expr.load(stage.out, offset), batch, m, n)
    axes = (batch, m, n) if sizes[0] > 1 else (m, n)
    result = expr.load(scheduler.buffer(count(axes), stage.out.dtype), flat(axes))
    target = out or cast(Matrix, _matrix(result, batch, m, n))
    scheduler.steps.append(Product(operand(a, m, k), operand(b, k, n), target, *sizes))
    if out is None:
        scheduler.add_loops(Stage(stage.out, offset, axes, result, line=stage.line))
    return True


def _narrowed(operand: Expr) -> Expr:
    """The 16-bit floats that an operand was widened from, which tensor cores take as they are."""
    source = operand.args[0] if operand.op == "call" else operand
    return source if source.dtype.is_half and cast_expr(source, operand.dtype) is operand else operand


def _least_step(value: Expr, var: Var) -> int:
    """How far the largest load in `value` moves with the first step of `var`."""
    loads = [part for part in expr.walk([value]) if part.op == "load"]
    position = max(loads, key=lambda load: dims.estimate(span(load))).position if loads else 0
    origin = dict.fromkeys(dims.unknowns(position), 0)
    moved = dims.substitute(position, origin | {var: 1}) - dims.substitute(position, origin)
    return abs(moved) if isinstance(moved, int) and moved else _MAX_SIDE


def _matrix(operand: Expr, batch: Var, rows: Var, columns: Var) -> Matrix | None:
    """The operand where it lies, if cuBLAS can read it there."""
    steps = [dims.stride(operand.position, var) for var in (batch, rows, columns)]
    start = dims.substitute(operand.position, {batch: 0, rows: 0, columns: 0})
    if operand.op != "load" or None in steps or not isinstance(start, int):
        return None
    between, down, across = cast(list[int], steps)
    leading, inner = (down, columns) if across == 1 else (across, rows)
    if 1 not in (down, across) or not count([inner]) <= leading <= _MAX_SIDE or between < 0:
        return None
    return Matrix(operand.attr[0], start, across != 1, leading, between)

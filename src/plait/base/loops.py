"""The loop form of an op that fills a buffer: what it writes where, for the compiler to schedule."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from plait.base.dims import Shape, Var
from plait.base.dtypes import DType
from plait.base.errors import Error
from plait.base.expr import Expr, constant

Combine = Literal["add", "mul", "max", "min"]


def neutral(combine: Combine, dtype: DType) -> Expr:
    """The result of combining no terms."""
    return constant(
        {"add": 0, "mul": 1}[combine] if combine in ("add", "mul") else dtype.limits[combine == "min"], dtype
    )


class Source(Protocol):
    """An operand of a loop form: call it with an index to get that element."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...

    def __call__(self, index: Shape) -> Expr: ...


@dataclass(frozen=True)
class Write:
    """`out[index] = value` for every point of `axes`.

    With `over`, the values along those variables are combined first. If `index` holds one of them, every running
    result is written. With `update`, the write goes on top of earlier ones, in order, and may hit a place twice.
    `max` and `min` combine integers only.
    """

    axes: tuple[Var, ...]
    index: Shape
    value: Expr
    combine: Combine | None = None
    over: tuple[Var, ...] = ()
    update: bool = False


class Loops(NamedTuple):
    """Writes that fill a buffer of `dtype`. The op's result is `finish` of each element."""

    dtype: DType
    writes: list[Write]
    finish: Callable[[Expr], Expr] | None = None


class Check(NamedTuple):
    """`ok` must hold at every point of `axes`.

    If not, `error` gets the greatest int64 `witness` among the failures, and the values of the `sizes`.
    """

    axes: tuple[Var, ...]
    ok: Expr
    witness: Expr
    error: Callable[..., Error]
    sizes: Shape = ()


def loop_over(shape: Shape, prefix: str = "i") -> tuple[tuple[Var, ...], Shape]:
    """Loop variables that cover `shape`, and the index that they make. An axis of size 1 needs none."""
    variables = [Var(f"{prefix}{axis}", size) for axis, size in enumerate(shape)]
    return tuple(v for v in variables if v.extent != 1), tuple(v.dim if v.extent != 1 else 0 for v in variables)

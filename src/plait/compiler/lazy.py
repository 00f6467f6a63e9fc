"""What a graph's value is during lowering, until something needs it in memory."""

from collections.abc import Callable

from plait.base import dims, expr
from plait.base.dims import Shape
from plait.base.dtypes import DType
from plait.base.expr import Expr
from plait.compiler.program import Buffer


class Lazy:
    """A value as a function from an index to an expression."""

    def __init__(self, shape: Shape, dtype: DType, element: Callable[[Shape], Expr], depth: int = 0) -> None:
        self.shape, self.dtype, self.depth = shape, dtype, depth
        self._element = element
        self._known: dict[Shape, Expr] = {}

    def __call__(self, index: Shape) -> Expr:
        if index not in self._known:
            self._known[index] = expr.constant(0, self.dtype) if 0 in self.shape else self._element(index)
        return self._known[index]

    @staticmethod
    def loading(buffer: Buffer, shape: Shape, strides: Shape | None = None) -> "Lazy":
        steps = dims.row_major(shape) if strides is None else strides
        return Lazy(shape, buffer.dtype, lambda index: expr.load(buffer, dims.offset(index, steps)))

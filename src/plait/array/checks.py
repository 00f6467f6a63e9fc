"""Conditions on values, which hold compiled as they do eagerly."""

from plait.array.convert import Operand, as_tensor
from plait.array.indexing import as_index
from plait.array.tensor import Tensor
from plait.base.dims import Dim
from plait.primitives import checks


def check(ok: Operand, message: str) -> None:
    """Raise `InvalidArgument` with `message` unless every element of `ok` is true. A compiled call is then undone."""
    checks.check(as_tensor(ok)._value, message=str(message))


def check_indices(indices: Tensor, size: Dim) -> None:
    """Raise `OutOfRange` unless all are in `range(size)`. For labels and token ids, a negative number is a mistake."""
    checks.check_range(as_index(indices)._value, size=size)

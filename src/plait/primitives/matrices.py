"""The operations on batches of matrices in which the derivatives of decompositions are written."""

from plait.core.value import Value
from plait.primitives import views
from plait.primitives.arithmetic import unscale
from plait.primitives.casts import as_dtype
from plait.primitives.complex_parts import conj
from plait.primitives.creation import positions
from plait.primitives.logic import where
from plait.primitives.reductions import reduce_sum


def transpose(x: Value) -> Value:
    return views.moved(x, x.ndim - 1, x.ndim - 2)


def adjoint(x: Value) -> Value:
    return conj(transpose(x))


def hermitian_part(x: Value) -> Value:
    return (x + adjoint(x)) * 0.5


def band(x: Value) -> Value:
    """Which diagonal each element is on: negative below the main one."""
    return positions(x.shape, x.ndim - 1, x) - positions(x.shape, x.ndim - 2, x)


def only(x: Value, keep: Value) -> Value:
    return where(keep, x, x.like(0))


def total(x: Value) -> Value:
    return reduce_sum(x, axes=(x.ndim - 2, x.ndim - 1))


def diagonal(x: Value) -> Value:
    """Of square matrices. As a masked sum, it also serves sizes that are symbols."""
    return reduce_sum(only(x, band(x).eq(0)), axes=(x.ndim - 1,))


def by_column(vector: Value, like: Value) -> Value:
    """A matrix like `like`, whose every column is filled with that element of the vector."""
    row = views.reshaped(as_dtype(vector, like.dtype), (*vector.shape[:-1], 1, vector.shape[-1]))
    return views.spread(row, like.shape)


def filled(scalars: Value, like: Value) -> Value:
    return views.spread(views.reshaped(scalars, (*scalars.shape, 1, 1)), like.shape)


def over_gaps(x: Value, spectrum: Value) -> Value:
    """`x[i, j] / (spectrum[j] - spectrum[i])` off the diagonal. Zero stays zero where two values are equal."""
    columns, is_off = by_column(spectrum, x), band(x).ne(0)
    return unscale(only(x, is_off), where(is_off, columns - transpose(columns), x.like(1)))

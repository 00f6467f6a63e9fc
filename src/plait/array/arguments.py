"""Checks the sizes and axes that public functions are given, and names the call in their errors."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

from plait.array.tensor import Tensor
from plait.base.dims import Poly, Shape
from plait.base.errors import Error, InvalidArgument, OutOfRange
from plait.core import dispatch

F = TypeVar("F", bound=Callable[..., Any])

_INT = frozenset({int})


class BadAxis(InvalidArgument, OutOfRange):
    """Both kinds, as in NumPy."""


def at_call(error: Error, name: str, args: Sequence[Any]) -> Error:
    """The error, naming that call and the user's line."""
    shown = [arg._value.spec if isinstance(arg, Tensor) else type(arg).__name__ for arg in args]
    return error.at(dispatch.describe_call(name, shown))


def located(fn: F) -> F:
    """Make the errors of a function that is no `composite` name it and the user's line."""

    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return fn(*args, **kwargs)
        except Error as error:
            raise at_call(error, fn.__name__, args) from None

    return cast(F, wrapper)


def as_int(number: Any, what: str) -> int:
    try:
        return operator.index(number)
    except TypeError:
        raise InvalidArgument(f"{what} must be an integer, not {number!r}") from None


def as_shape(shape: Any) -> Shape:
    if type(shape) is int or (type(shape) is tuple and _INT.issuperset(map(type, shape))):
        return shape if type(shape) is tuple else (shape,)
    sizes = shape if isinstance(shape, Iterable) and getattr(shape, "ndim", None) != 0 else (shape,)
    return tuple(size if isinstance(size, Poly) else as_int(size, "a size") for size in sizes)


def as_axis(axis: Any, ndim: int) -> int:
    number = as_int(axis, "an axis")
    if not -ndim <= number < ndim:
        raise BadAxis(f"there is no axis {number} in a tensor with {ndim}")
    return number % ndim


def as_axes(axes: Any, ndim: int) -> tuple[int, ...]:
    """None stands for every axis."""
    if axes is None:
        return tuple(range(ndim))
    result = tuple(as_axis(axis, ndim) for axis in (axes if isinstance(axes, tuple | list) else (axes,)))
    if len(set(result)) != len(result):
        raise InvalidArgument(f"the axes {axes} name one axis twice")
    return result

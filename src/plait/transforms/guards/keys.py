"""Keys that are equal only when a traced function could not tell two values apart."""

import dataclasses
from datetime import date, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePath
from types import BuiltinMethodType, MethodType
from typing import Any

import numpy as np

_BY_EQUALITY = frozenset({type(None), bool, int, str, bytes, Fraction, date, timedelta})
_BY_REPR = frozenset({float, complex, range, Decimal})  # the text keeps the sign of zero, and every NaN reads alike
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


class _Identity:
    """Holds its object, so that no other can take the same id."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is _Identity and other.value is self.value


def is_a(value: object, kinds: Any) -> bool:
    """Like isinstance, but never asks the object, whose `__class__` may run a user's code."""
    return issubclass(type(value), kinds)


def is_scalar(value: object) -> bool:
    """Whether `value` is immutable and refers to nothing that could change."""
    kind = type(value)
    if kind in _BY_EQUALITY or kind in _BY_REPR:
        return True
    return issubclass(kind, (np.generic, np.dtype, PurePath)) and not issubclass(kind, np.void)


def is_immutable_type(value: Any) -> bool:
    return is_a(value, type) and bool(value.__flags__ & _IMMUTABLE_TYPE)


def is_frozen(value: Any, depth: int = 2) -> bool:
    """Whether `value` is a scalar, a builtin type, or shallow tuples of them."""
    if type(value) is tuple:
        return depth > 0 and all(is_frozen(item, depth - 1) for item in value)
    return is_scalar(value) or is_immutable_type(value)


def snapshot_key(value: Any) -> tuple[Any, ...]:
    """A key that compares immutable values by type and value, and all other objects by identity."""
    if type(value) in _BY_EQUALITY:
        return type(value), value
    key: list[object] = []  # flat, so that neither building nor hashing it recurses
    pending = [value]
    records: set[int] = set()
    while pending:
        value = pending.pop()
        kind = type(value)
        if kind in _BY_REPR:
            key += kind, repr(value)
        elif is_scalar(value):
            key += kind, (value.dtype, value.tobytes()) if is_a(value, np.generic) else value
        elif kind is BuiltinMethodType:  # made anew by each lookup; equal when bound to the same object
            key += kind, value
        elif id(value) not in records and (parts := _immutable_parts(value)) is not None:
            if not is_a(value, tuple):  # a frozen record can be made to contain itself
                records.add(id(value))
            key += kind, len(parts)
            pending += parts
        else:
            key += kind, _Identity(value)
    return tuple(key)


def _immutable_parts(value: Any) -> tuple[object, ...] | None:
    kind = type(value)
    if issubclass(kind, (tuple, frozenset)) and not getattr(value, "__dict__", None):
        return tuple(value)
    if kind is slice:
        return value.start, value.stop, value.step
    if kind is MethodType:
        return value.__func__, value.__self__
    if dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen and kind.__dataclass_params__.eq:  # type: ignore[attr-defined]
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        return tuple((fields | getattr(value, "__dict__", {})).items())
    return None

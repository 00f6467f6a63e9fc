"""Reads an op's inputs and attributes off the signature of its function, and checks attributes against them."""

import inspect
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from plait.base import dtypes
from plait.base.dims import Poly
from plait.base.dtypes import DType
from plait.base.errors import InvalidArgument
from plait.core.spec import Spec

REQUIRED = inspect.Parameter.empty

# Operands are annotated `Any`, as are a few attributes.
_OPERANDS = frozenset({"x", "x1", "x2", "condition", "ok", "obj", "arrays", "operands"})
_OPTIONAL_OPERANDS = frozenset({"min", "max", "prepend", "append", "sorter"})
_SIZES = int | Sequence[int]
_TYPES = {"dtype": DType, "shape": _SIZES, "axis": _SIZES, "source": _SIZES, "destination": _SIZES, "shift": _SIZES}
_NUMBERS: dict[Any, Any] = {
    bool: bool | np.bool_,
    int: int | np.integer | Poly,
    float: int | float | np.integer | np.floating,
    complex: int | float | complex | np.number,
}


class Attr(NamedTuple):
    type: Any
    default: Any
    """`inspect.Parameter.empty` if it must be given."""

    @property
    def required(self) -> bool:
        return self.default is REQUIRED


class Signature:
    """In `inputs`, `*name` stands for any number of tensors and `name?` for one that may be left out."""

    def __init__(self, fn: Callable[..., Any], is_primitive: bool) -> None:
        signature = inspect.signature(fn)
        self.parameters = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD and p.name != "device"]
        self.takes_more = any(p.kind == p.VAR_KEYWORD for p in signature.parameters.values())
        self.roles = {p.name: _role(p, is_primitive) for p in self.parameters}
        self.inputs = tuple(role.format(name) for name, role in self.roles.items() if role)
        optional = [p for p in self.parameters if self.roles[p.name] in ("", "{}?")]
        self.attrs = {p.name: Attr(_type_of(p), p.default) for p in optional}
        self.returns = signature.return_annotation

    def checked(self, attrs: Any) -> dict[str, Any]:
        """A copy that nothing else can change, with the defaults in it."""
        attrs = {} if attrs is None else attrs
        if not isinstance(attrs, typing.Mapping):
            raise InvalidArgument(f"the attributes must be a dict, not {type(attrs).__name__}")
        result = {name: _frozen(value) for name, value in attrs.items()}
        if not self.takes_more and (unknown := [name for name in attrs if name not in self.attrs]):
            raise InvalidArgument(f"it has no attribute {unknown[0]!r}; its attributes are {list(self.attrs)}")
        for name, attr in self.attrs.items():
            if name not in attrs:
                if attr.required:
                    raise InvalidArgument(f"the attribute {name!r} is missing")
                result[name] = attr.default
            elif result[name] is not attr.default:
                result[name] = _as_type(name, result[name], attr.type)
        return result

    def require_count(self, count: int) -> None:
        roles = list(self.roles.values())
        least = roles.count("{}")
        if count < least or (count > least + roles.count("{}?") and "*{}" not in roles):
            raise InvalidArgument(f"it takes ({', '.join(self.inputs)}) but got {count} inputs")

    def arguments(self, inputs: Sequence[Any], attrs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        args: list[Any] = []
        rest, kwargs = list(inputs), dict(attrs)
        for p in self.parameters:
            role = self.roles[p.name]
            if role == "*{}":
                args += rest if p.kind == p.VAR_POSITIONAL else [rest]
                rest = []
            elif role and rest:
                kwargs[p.name] = rest.pop(0)
            if p.kind < p.VAR_POSITIONAL and role != "*{}":
                args.append(kwargs.pop(p.name))
        return args, kwargs


def _role(p: inspect.Parameter, is_primitive: bool) -> str:
    """How `Signature.inputs` shows the parameter, or "" if it is an attribute."""
    if p.kind == p.VAR_POSITIONAL or (p.name == "arrays" and not is_primitive):
        return "*{}"
    if is_primitive:
        is_spec = p.annotation in (Spec, "Spec", "pt.Spec", REQUIRED) and p.default is REQUIRED
        return "{}" if is_spec and p.kind != p.KEYWORD_ONLY else ""
    kinds = {getattr(kind, "__name__", None) for kind in (p.annotation, *_alternatives(p.annotation))}
    if "Tensor" in kinds or (p.annotation is Any and p.name in _OPERANDS | _OPTIONAL_OPERANDS):
        return "{}" if p.default is REQUIRED else "{}?"
    return ""


def _alternatives(kind: Any) -> tuple[Any, ...]:
    return typing.get_args(kind) if typing.get_origin(kind) in (types.UnionType, typing.Union) else ()


def _type_of(p: inspect.Parameter) -> Any:
    if p.annotation in (Any, REQUIRED) or isinstance(p.annotation, str):
        return _TYPES.get(p.name, Any)
    return p.annotation


def _frozen(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def _as_type(name: str, value: Any, kind: Any) -> Any:
    try:
        if kind is DType:
            return dtypes.as_dtype(value)
        if _is_a(value, kind):
            return value
    except InvalidArgument:
        pass
    wanted = kind.__name__ if isinstance(kind, type) else str(kind).replace("collections.abc.", "")
    raise InvalidArgument(f"the attribute {name!r} must be {wanted}, not {value!r:.100}")


def _is_a(value: Any, kind: Any) -> bool:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if _alternatives(kind):
        return any(_is_a(value, each) for each in arguments)
    if origin is Literal:
        return isinstance(value, str | int) and value in arguments
    if origin in (tuple, list, Sequence):
        return isinstance(value, tuple) and all(_is_a(item, arguments[0]) for item in value)
    if kind in (int, float) and isinstance(value, bool):
        return False
    return kind is Any or not isinstance(kind, type) or isinstance(value, _NUMBERS.get(kind, kind))

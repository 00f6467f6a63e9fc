"""Running an op by its name."""

import functools
import importlib
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import numpy as np

from plait.array import tree
from plait.array.composite import PUBLIC_OPS, Composite
from plait.array.convert import Operand, as_tensor
from plait.array.signatures import Attr, Signature
from plait.array.tensor import Tensor, blank_tensor
from plait.base.errors import Error, InvalidArgument
from plait.core import context, dispatch, scope
from plait.core.graph import Graph, attr_key
from plait.core.handler import Device
from plait.core.op import Op, no_such_op
from plait.core.scope import PLAIN, current
from plait.core.spec import Spec
from plait.core.value import PRIMITIVES, blank_value

Results = tuple[Tensor, ...]

_SPACES = ("plait", "plait.nn", "plait.array.linalg", "plait.array.fft")
_HOMES = ("plait.array.", "plait.nn.", "plait.parallel.")
_NOT_OPS = frozenset({"execute", "from_dlpack"})
_MORE_PRIMITIVES = ("plait.transforms.callbacks", "plait.transforms.custom_op")


@dataclass(frozen=True, eq=False)
class OpInfo:
    """What an op takes and gives. In `inputs` and `outputs`, `*name` is any number of tensors; `name?` is optional."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: Mapping[str, Attr]
    _signature: Signature = field(repr=False)
    _op: Any = field(repr=False)

    def bind(self, attrs: Mapping[str, Any] | None = None, device: Any = None) -> "BoundOp":
        """Check the attributes and find the device once, for many calls."""
        try:
            return BoundOp(self, MappingProxyType(self._signature.checked(attrs)), _found(device))
        except Error as error:
            raise error.at(self.name) from None


@dataclass(frozen=True, eq=False)
class BoundOp:
    """An op with its attributes. With no `device`, the scope or the inputs choose at each call."""

    op: OpInfo
    attrs: Mapping[str, Any]
    device: Device | None

    def __call__(self, *inputs: Any) -> Results:
        """The inputs come one by one, or as one list of tensors."""
        is_list = len(inputs) == 1 and isinstance(inputs[0], list | tuple)
        if is_list and all(isinstance(x, Tensor | np.ndarray) for x in inputs[0]):
            inputs = tuple(inputs[0])
        return _on(self.device, self._run, inputs)

    def _run(self, inputs: Sequence[Operand]) -> Results:
        op, signature = self.op._op, self.op._signature
        try:
            _require_inputs(inputs)
            signature.require_count(len(inputs))
            if isinstance(op, Op):
                return _run_primitive(op, inputs, self.attrs)
            args, kwargs = signature.arguments(inputs, dict(self.attrs))
            return _as_results(op(*args, **kwargs))
        except InvalidArgument as error:
            defaults = {name: attr.default for name, attr in self.op.attrs.items()}
            given = {name: x for name, x in self.attrs.items() if x is not defaults.get(name)}
            shown = [x._value.spec if isinstance(x, Tensor) else type(x).__name__ for x in inputs]
            call = dispatch.describe_call(self.op.name, [*shown, *[f"{k}={x!r:.100}" for k, x in given.items()]])
            raise error.at(call) from None


def execute(op: Any, inputs: Sequence[Operand], attrs: Mapping[str, Any] | None = None, device: Any = None) -> Results:
    """Run an op, and give its results as a tuple.

    A name is that of a public op, else of a primitive, else of one of the context's `functions`. `op` may also be
    what `pt.get_op` gives, or the primitive or the graph that a device was given.
    """
    if isinstance(op, Op):
        return _run_primitive(op, inputs, attrs) if device is None else _on(device, _run_primitive, op, inputs, attrs)
    if isinstance(op, Graph):
        return _on(device, _run_graph, op, inputs)
    if isinstance(op, str) and op in (functions := context.context().functions):
        _require_inputs(inputs)
        return _on(device, lambda: _as_results(functions[op](*inputs, **attrs or {})))
    bound = (op if isinstance(op, OpInfo) else get_op(getattr(op, "name", op))).bind(attrs, device)
    return _on(bound.device, bound._run, inputs)


def list_ops() -> list[str]:
    """The name of every public op and every primitive."""
    for module in _MORE_PRIMITIVES:
        importlib.import_module(module)
    return sorted({*_public_ops(), *PRIMITIVES})


def get_op(name: str) -> OpInfo:
    """The description of a public op or, failing that, of a primitive."""
    if not isinstance(name, str):
        raise InvalidArgument(f"the name of an op must be a string, not {type(name).__name__}").at("get_op")
    if name not in _public_ops() and name not in PRIMITIVES and name not in list_ops():
        raise no_such_op(name, [*list_ops(), *context.context().functions]).at("get_op")
    return _described(name, _public_ops().get(name) or PRIMITIVES[name])


@functools.cache
def _public_ops() -> dict[str, Callable[..., Any]]:
    """Only the array functions are imported: the top level has the names of all the optional packages too."""
    top, *others = map(importlib.import_module, _SPACES)
    names = [(top, name) for name, home in top._homes().items() if home.startswith(_HOMES) and name not in _NOT_OPS]
    names += [(space, name) for space in others for name in space.__all__]
    return {name: public for space, name in names[::-1] if _is_op(public := getattr(space, name))}


def _is_op(public: Any) -> bool:
    """Whether it is a function of tensors, unlike `grad`, `devices` or `result_type`."""
    if not inspect.isfunction(public) or not public.__module__.startswith(_HOMES):
        return False
    returns = inspect.signature(public).return_annotation
    has_fields = isinstance(returns, type) and hasattr(returns, "_fields")
    is_collective = public.__module__.startswith("plait.parallel.")
    return returns is None or "Tensor" in str(returns) or has_fields or is_collective or public in PUBLIC_OPS.values()


@functools.cache
def _described(name: str, op: Any) -> OpInfo:
    is_primitive = isinstance(op, Op)
    signature = Signature(op.infer if is_primitive else op, is_primitive)
    returns = signature.returns
    if returns is None or returns == tuple[()]:
        outputs: tuple[str, ...] = ()
    elif op.many_results if is_primitive else typing.get_origin(returns) in (tuple, list):
        outputs = ("*results",)
    else:
        outputs = getattr(returns, "_fields", ("result",))
    return OpInfo(name, signature.inputs, outputs, MappingProxyType(signature.attrs), signature, op)


def _found(device: Any) -> Device | None:
    return None if device is None else context.context().find(device)


def _on(device: Any, run: Callable[..., Results], *args: Any) -> Results:
    if device is None:
        return run(*args)
    with scope.changed(device=_found(device)):
        return run(*args)


def _as_results(results: Any) -> Results:
    return (results,) if type(results) is Tensor else tuple(map(as_tensor, tree.leaves(results)))


def _require_inputs(inputs: Any) -> None:
    if not isinstance(inputs, list | tuple):
        raise InvalidArgument(f"the inputs must be a list of tensors, not {type(inputs).__name__}")
    for number, operand in enumerate(inputs):
        if operand is None:
            raise InvalidArgument(f"input {number} must be a tensor, not None")


def _run_graph(graph: Graph, inputs: Sequence[Operand]) -> Results:
    _require_inputs(inputs)
    values, wanted = [as_tensor(x)._value for x in inputs], [value.spec for value in graph.inputs]
    given = [value.spec for value in values]
    if len(given) != len(wanted) or not all(map(Spec.fits, given, graph.specs_for(given, graph.inputs))):
        raise InvalidArgument(f"it takes {wanted}, not {given}").at(graph.name)
    return tuple(map(Tensor, dispatch.call(graph, values)))


class _Composites(dict[Op, Composite]):
    def __missing__(self, op: Op) -> Composite:
        return self.setdefault(op, Composite(op, op.name))


_composites = _Composites()


def _run_primitive(op: Op, inputs: Sequence[Operand], attrs: Mapping[str, Any] | None) -> Results:
    """A call is checked when it is first seen, and then takes the short cuts that a public op has."""
    composite, payloads = _composites[op], []
    key: Any
    try:
        specs = [attr_key(tuple(attrs.items())) if attrs else None]
        for x in inputs:
            value = x._value
            specs.append(value.spec)
            if value.handler is value.spec.device:
                payloads.append(value.payload)
        found = composite.short_cuts.get(key := tuple(specs))
    except (AttributeError, TypeError):
        _require_inputs(inputs)
        found = key = None
    if found and len(payloads) == len(inputs) and current() is PLAIN:
        result, value = blank_tensor(), blank_value()
        run, value.handler, value.spec = found
        try:
            value.payload, result._value = run(*payloads), value
        except Error as error:
            raise composite.blame(error, [x._value for x in inputs]) from None
        return (result,)
    values = [as_tensor(x)._value for x in inputs]
    if op.many_results or dispatch.transform_for(values) is not None:
        key = None
    results = composite.apply(key, values, lambda tensors: _checked_call(op, tensors, attrs))
    return results if op.many_results else (results,)


def _checked_call(op: Op, inputs: Sequence[Tensor], attrs: Mapping[str, Any] | None) -> Any:
    signature, values = _described(op.name, op)._signature, [x._value for x in inputs]
    signature.require_count(len(values))
    attrs = signature.checked(attrs)
    try:
        op.infer(*[value.spec for value in values], **attrs)
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        if isinstance(error, Error):
            raise
        raise InvalidArgument(f"the attributes {attrs} do not suit it: {error}") from None
    return op.packed(tuple(map(Tensor, dispatch.execute(op, values, attrs))))

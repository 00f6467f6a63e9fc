"""Makes a function of primitives into a public op.

While tracing, the function simply runs. Eagerly it is traced once for each kind of input, and its graph goes to the
handler whole: a device can then run it as one kernel, and autodiff can record it as one step.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import EllipsisType, NoneType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from plait.array.convert import as_tensor, operands, scalar_beside
from plait.array.promotion import SCALARS
from plait.array.tensor import Tensor, blank_tensor
from plait.base.cache import Cache, cached_property
from plait.base.dims import Dim
from plait.base.dtypes import DType
from plait.base.errors import Error, FailedPrecondition, InvalidArgument, ResourceExhausted
from plait.base.watching import unwatched
from plait.core import context, dispatch, scope
from plait.core.graph import Graph, Node
from plait.core.handler import Handler
from plait.core.op import Op
from plait.core.scope import PLAIN, SITE, current
from plait.core.spec import Spec
from plait.core.trace import trace
from plait.core.value import Value, blank_value
from plait.devices.cpu.device import Cpu

F = TypeVar("F", bound=Callable[..., Any])

PUBLIC_OPS: dict[str, Callable[..., Any]] = {}

if TYPE_CHECKING:
    from plait.array.families import Families

_PLANS = 512  # for each op
_FEW_TRACES = 4
_OWN_KEYS, _PLAIN_OPTIONS = frozenset({int, type(None)}), frozenset({bool, str, DType})
_DATA, _SEQUENCES, _BY_TEXT = (Tensor, np.ndarray), (tuple, list), (float, complex, np.generic)
_FROZEN = int, str, bytes, range, type, np.dtype, NoneType, EllipsisType


class _Traced(NamedTuple):
    graph: Graph
    constants: tuple[Value, ...]
    pack: Callable[[list[Tensor]], Any] | None
    """Makes the result from several outputs. None if it is one tensor."""


_ShortCut: TypeAlias = tuple[Callable[..., Any], Handler, Any]
"""A function of payloads, its device, and its result's spec; or None if there are several, which it gives as tensors.

A plain tuple, since Python unpacks a named one far more slowly.
"""


class Composite:
    """The traces and short cuts of one op."""

    def __init__(self, fn: Callable[..., Any], name: str | None = None) -> None:
        self.fn, self.name = fn, name or fn.__name__.lstrip("_")
        self.is_built_in = not isinstance(fn, Op)
        """Otherwise it applies a primitive, whose rules may be a user's."""
        self.traces: Cache[Hashable, _Traced] = Cache(_PLANS)
        self.short_cuts: Cache[Hashable, _ShortCut] = Cache(_PLANS)
        """For inputs that are all on one device, in the plain scope."""
        self.sited: Cache[Hashable, tuple[_ShortCut, bool]] = Cache(_PLANS)
        """By the site too, for inputs whose payloads the device can use as they are; and whether it may be queued."""

    def publish(self, wrapper: Callable[..., Any]) -> Any:
        functools.update_wrapper(wrapper, self.fn)
        wrapper.__name__ = wrapper.__qualname__ = self.name
        PUBLIC_OPS.setdefault(self.name, wrapper)
        return wrapper

    def apply(self, key: Hashable, values: Sequence[Value], run: Callable[[list[Tensor]], Any]) -> Any:
        """The general path. `run` calls the function with other tensors in place of those that hold `values`."""
        try:
            active = current()
            if active.trace is not None or key is None:
                tensors = list(map(Tensor, values))
                return unwatched(run, tensors) if self.is_built_in and key is not None else run(tensors)
            top = dispatch.transform_for(values)
            if top is None and active.observer is None and (found := self.sited.get((key, active[SITE]))):
                (direct, device, spec), may_queue = found
                if active.cancellations:
                    scope.require_uncancelled()
                if active.executor is None:
                    payloads = [value.payload for value in values if value.handler is value.spec.device]
                    if len(payloads) == len(values):
                        return direct(*payloads) if spec is None else Tensor(Value(spec, device, direct(*payloads)))
                elif may_queue and (queued := active.executor.submit_short_cut(direct, values, spec)) is not None:
                    return Tensor(queued)
            exact = key if active.context is None else (key, active.context.default_float)
            traced = self.traces.get(exact)
            if traced is None and len(self.traces) >= _FEW_TRACES and (traced := self._of_family(exact, values, run)):
                results = dispatch.call(traced.graph, values)
                return traced.pack(list(map(Tensor, results))) if traced.pack else Tensor(results[0])
            try:
                traced = traced or self.traces.put(exact, _trace(self.name, run, [value.spec for value in values]))
            except (FailedPrecondition, InvalidArgument) as error:  # perhaps no one graph serves
                if not all(value.spec.is_static for value in values):
                    holder: Any = dispatch.place(values)
                    if holder is None or holder.group is not holder:
                        raise
                    return holder.on_each(run, values)  # the op may suit each part's own sizes
                if not isinstance(error, FailedPrecondition):
                    raise
                return run([Tensor(value) for value in values])  # it reads an array, given as a shape or a count
            graph, constants, pack = traced
            if top is not None and not constants:
                results = top.call(graph, values)
            else:
                results = dispatch.call(graph, [*values, *constants])
                if results and not constants and active.observer is None:
                    self._keep_short_cut(key, traced, values, results)
            if pack is not None:
                return pack([Tensor(value) for value in results])
            result = blank_tensor()
            result._value = results[0]
            return result
        except Error as error:
            raise self.blame(error, values) from None
        except MemoryError as error:
            raise self.blame(ResourceExhausted(str(error)), values) from None

    def _of_family(self, key: Any, values: Sequence[Value], run: Any) -> _Traced | None:
        active, is_taped = current(), False
        if not (self.is_built_in and active.is_direct() and type(active.device) in (NoneType, Cpu)):
            return None
        for value in values:
            if type(handler := value.handler) is not Cpu:
                if not handler.takes_family(value):
                    return None
                is_taped = True
        parts = key if type(key) is tuple else (key,)
        return self.families.find(parts, is_taped, functools.partial(_trace, self.name, run))

    @cached_property
    def families(self) -> "Families":
        from plait.array.families import Families  # most programs never need it

        return Families()

    def _keep_short_cut(
        self, key: Hashable, traced: _Traced, values: Sequence[Value], results: Sequence[Value]
    ) -> None:
        active, (graph, _, pack), specs = current(), traced, [value.spec for value in results]
        device, sources = specs[0].device, {value.spec.device for value in values}
        if device is None or device is not (dispatch.place(values) or context.default_device()):
            return
        is_local = sources <= {device}
        if not is_local and (active.placement == "warn" or not all(map(device.shares_payloads, sources))):
            return
        if direct := device.prepare(graph):
            direct = _packing(direct, device, specs, pack) if pack else direct
            found = direct, device, None if pack else specs[0]
            may_queue = not (pack or graph.has_effect or device.wraps) and all(map(_cannot_fail, graph.nodes))
            self.sited.put((key, active[SITE]), (found, may_queue))
            if active[SITE] == PLAIN[SITE] and is_local:
                self.short_cuts.put(key, found)

    def blame(self, error: Error, values: Sequence[Value]) -> Error:
        return error.at(dispatch.describe_call(self.name, [value.spec for value in values]))


def _cannot_fail(node: Node) -> bool:
    """A library call may refuse its operands, and the error must then name the line that queued it."""
    return bool(node.op.element or node.op.loops)


def _packing(direct: Callable[..., Any], device: Handler, specs: list[Spec], pack: Any) -> Callable[..., Any]:
    def run(*payloads: Any) -> Any:
        results = (direct(*payloads),) if len(specs) == 1 else direct(*payloads)
        tensors = []
        for spec, payload in zip(specs, results):  # noqa: B905
            tensor, value = blank_tensor(), blank_value()
            value.spec, value.handler, value.payload, tensor._value = spec, device, payload, value
            tensors.append(tensor)
        return pack(tensors)

    return run


def _trace(name: str, run: Callable[..., Any], specs: Sequence[Spec], numbers: Iterable[Dim] = ()) -> _Traced:
    """Any `numbers` stand in for the ints among the options."""
    packs: list[Any] = []

    def on_values(*inputs: Value) -> list[Value]:
        result = run([Tensor(value) for value in inputs], *numbers)
        packs.append(None if isinstance(result, Tensor) else getattr(type(result), "_make", type(result)))
        return [tensor._value for tensor in (result if packs[0] else [result])]

    with scope.changed(device=None, placement="silent"):  # the caller's scope places the graph as a whole
        graph, constants = trace(on_values, specs, records_lines=False)
    return _Traced(graph.replace(name=name), constants, packs[0])


def unary(fn: Callable[[Tensor], Tensor], name: str | None = None) -> Callable[[Any], Tensor]:
    """A public op of one tensor."""
    op = Composite(fn, name)
    find = op.short_cuts.get

    def wrapper(x: Any, /) -> Tensor:
        a = (x if type(x) is Tensor else as_tensor(x))._value
        if (found := find(a.spec)) and found[1] is a.handler and current() is PLAIN:
            result, value = blank_tensor(), blank_value()
            run, value.handler, value.spec = found
            value.payload = run(a.payload)
            result._value = value
            return result
        return op.apply(a.spec, (a,), lambda tensors: fn(*tensors))

    return op.publish(wrapper)


def binary(fn: Callable[[Tensor, Tensor], Tensor], name: str | None = None) -> Callable[[Any, Any], Tensor]:
    """A public op of two tensors, either of which may be a scalar that takes the other's dtype."""
    op = Composite(fn, name)
    find = op.short_cuts.get

    def wrapper(x1: Any, x2: Any, /) -> Tensor:
        if type(x1) is Tensor is type(x2):
            a, b = x1._value, x2._value
        else:
            a, b = _pair(op, x1, x2)
        if (found := find((a.spec, b.spec))) and found[1] is a.handler is b.handler and current() is PLAIN:
            result, value = blank_tensor(), blank_value()
            run, value.handler, value.spec = found
            value.payload = run(a.payload, b.payload)
            result._value = value
            return result
        return op.apply((a.spec, b.spec), (a, b), lambda tensors: fn(*tensors))

    return op.publish(wrapper)


def _pair(op: Composite, x1: Any, x2: Any) -> tuple[Value, Value]:
    try:
        if isinstance(x1, Tensor):
            a = x1._value
            if isinstance(x2, Tensor):
                return a, x2._value
            return a, (scalar_beside(x2, a.spec) if isinstance(x2, SCALARS) else as_tensor(x2))._value
        if isinstance(x2, Tensor):
            b = x2._value
            return (scalar_beside(x1, b.spec) if isinstance(x1, SCALARS) else as_tensor(x1))._value, b
        first, second = operands(x1, x2)
        return first._value, second._value
    except Error as error:
        described = [x._value.spec if isinstance(x, Tensor) else type(x).__name__ for x in (x1, x2)]
        raise error.at(dispatch.describe_call(op.name, described)) from None


def composite(tensors: int = 1) -> Callable[[F], F]:
    """A public op whose first `tensors` arguments are converted to tensors.

    Tensors among the other arguments, or in lists there, are inputs too. A call with an object that could change is
    not traced. The function may depend on nothing but its arguments, and returns a tensor, or a tuple or list of them.
    """

    def decorate(fn: F) -> F:
        op = Composite(fn)
        find = op.short_cuts.get

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            values: list[Value] = []
            parts: list[Any] = []
            for arg in args:
                if type(arg) is Tensor or len(parts) < tensors:
                    values.append(value := (arg if isinstance(arg, Tensor) else as_tensor(arg))._value)
                    parts.append(value.spec)
                else:
                    parts.append(arg if type(arg) in _OWN_KEYS else _describe(arg, values))
            for name in kwargs:
                parts += (name, arg if type(arg := kwargs[name]) in _OWN_KEYS else _describe(arg, values))
            key: Hashable = tuple(parts)
            try:
                found = find(key)
            except TypeError:
                found = key = None
            if found and current() is PLAIN:
                direct, device, spec = found
                payloads = []
                for value in values:
                    if value.handler is not device:
                        break
                    payloads.append(value.payload)
                else:
                    try:
                        payload = direct(*payloads)
                    except Error as error:
                        raise op.blame(error, values) from None
                    if spec is None:
                        return payload
                    result, value = blank_tensor(), blank_value()
                    value.spec, value.handler, value.payload, result._value = spec, device, payload, value
                    return result
            return op.apply(key, values, functools.partial(_refilled, fn, tensors, args, kwargs))

        return cast(F, op.publish(wrapper))

    return decorate


def _refilled(
    fn: Any, tensors: int, args: Sequence[Any], kwargs: dict[str, Any], inputs: list[Tensor], *numbers: Dim
) -> Any:
    """Call the function with `inputs` in place of the tensors among its arguments, and any `numbers` for the ints."""
    rest, ints = iter(inputs), iter(numbers)
    given = [next(rest) if n < tensors else _refill(arg, rest, ints) for n, arg in enumerate(args)]
    return fn(*given, **{name: _refill(arg, rest, ints) for name, arg in kwargs.items()})


def _describe(arg: Any, values: list[Value]) -> Any:
    """A key for an argument, which tells 1 from 1.0 and 0.0 from -0.0. Its tensors are added to `values`."""
    kind = type(arg)
    if kind in _PLAIN_OPTIONS or (kind is float and arg > 0):
        return kind, arg
    if isinstance(arg, Tensor):
        values.append(value := arg._value)
        return value.spec
    if kind is tuple and _OWN_KEYS.issuperset(map(type, arg)):
        return arg
    if isinstance(arg, _SEQUENCES):
        return tuple([item if type(item) in _OWN_KEYS else _describe(item, values) for item in arg])
    if isinstance(arg, np.ndarray):
        values.append(value := as_tensor(arg)._value)
        return value.spec
    if isinstance(arg, _BY_TEXT):
        return kind, repr(arg)
    # Any other object, such as an iterator, may change or run the user's code. A list makes the key unhashable.
    return (kind, arg) if isinstance(arg, _FROZEN) or kind.__module__.startswith("plait.") else []


def _refill(arg: Any, tensors: Any, ints: Any) -> Any:
    if type(arg) is int:
        return next(ints, arg)
    if isinstance(arg, _DATA):
        return next(tensors)
    return tuple(_refill(item, tensors, ints) for item in arg) if isinstance(arg, _SEQUENCES) else arg

"""The base of users' devices, and the boundary that gives them tensors and checks what comes back."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from plait.array.tensor import Tensor, blank_tensor
from plait.base.cache import Cache
from plait.base.codegen import Source, tuple_of
from plait.base.errors import AlreadyExists, Error, FailedPrecondition, Internal, InvalidArgument
from plait.base.names import DeviceName
from plait.core import context, dispatch, handler, scope
from plait.core.graph import Graph
from plait.core.handler import Attrs, Handler, Values
from plait.core.op import Op
from plait.core.pieces import sized_for
from plait.core.scope import PLAIN, current
from plait.core.spec import Spec
from plait.core.value import Value, blank_value

D = TypeVar("D", bound="Device")


class _EveryDevice(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, handler.Device) if cls is Device else super().__instancecheck__(instance)


class Device(handler.Device, metaclass=_EveryDevice):
    """A device of your own. Define `copy_in`, `copy_out` and `execute`, then call `pt.register_device`.

    Inside its methods no device scope, transform or executor is active, so ops there run where their inputs are.
    """

    priority, wraps = 3, True
    fuses = False
    """Whether `call` also gets the graph of each eager op, and `execute` each traced branch or loop whole."""

    def __init__(self, name: str | DeviceName) -> None:
        super().__init__(DeviceName.parse(name) if isinstance(name, str) else name)
        self.handler: _Boundary = _Boundary(self)
        self._specs: Cache[Hashable, Spec] = Cache(1024)

    def copy_in(self, tensor: Tensor) -> Tensor:
        """A tensor of another device, on this one."""
        raise NotImplementedError

    def copy_out(self, tensor: Tensor, target: handler.Device) -> Tensor:
        """One of this device's tensors, on `target`."""
        raise NotImplementedError

    def execute(self, op: Op, inputs: Sequence[Tensor], attrs: Attrs) -> Sequence[Tensor]:  # type: ignore[override]
        """The results of a primitive. Its inputs are on this device, and they and `attrs` have been checked."""
        raise NotImplementedError

    def call(self, graph: Graph, inputs: Sequence[Tensor]) -> Sequence[Tensor]:  # type: ignore[override]
        """The results of a `pt.function`. Unless this is overridden, they come from `execute`, op by op."""
        return tuple(map(Tensor, self.handler.replay(graph, [x._value for x in inputs])))

    def summarize(self, tensor: Tensor) -> str | None:
        """What `repr` shows of a tensor. With None, it is copied out and its elements are shown."""
        return None

    def wrap(self, payload: Any, shape: Sequence[Any], dtype: Any) -> Tensor:
        """A tensor on this device whose `.payload` is any object."""
        key = shape if type(shape) is tuple else tuple(shape), dtype
        tensor, value = blank_tensor(), blank_value()
        value.spec = self._specs.get(key) or self._specs.put(key, Spec(key[0], dtype, self))
        value.handler, value.payload = self, (payload,)  # boxed, so that nothing takes an array here for the CPU's
        tensor._value = value
        return tensor

    def payload_of(self, value: Value) -> Any:
        return value.payload[0]

    def summary(self, value: Value) -> str | None:
        text = self.handler.inside(self.summarize, Tensor(value))
        if text is None and self.group and isinstance(inner := value.payload[0], Tensor):
            return inner._value.handler.summary(inner._value)
        return None if text is None else str(text)

    def adopt(self, value: Value) -> Value:
        result = self.handler.inside(self.copy_in, Tensor(value))
        (adopted,) = self.handler.checked([result], [value.spec], "copy_in")
        if adopted.handler is not self:
            raise Internal(f"copy_in of {self} gave a tensor on {adopted.spec.device}; make it with self.wrap")
        return adopted

    def send(self, value: Value, target: handler.Device) -> Value:
        result = self.handler.inside(self.copy_out, Tensor(value), target)
        (sent,) = self.handler.checked([result], [value.spec], "copy_out")
        if sent.handler is self and not target.wraps:
            raise Internal(f"copy_out of {self} gave a tensor that is still there")
        return sent

    def settle(self, values: Sequence[Value] = ()) -> None:
        for inner in [value.payload[0]._value for value in values if isinstance(value.payload[0], Tensor)]:
            if isinstance(inner.handler, handler.Device):
                inner.handler.settle([inner])

    def from_numpy(self, array: np.ndarray) -> Value:
        cpu = context.default_device()
        return self.adopt(cpu.compact(cpu.from_numpy(array)))

    def to_numpy(self, value: Value) -> np.ndarray:
        return context.default_device().receive(value).payload

    def host_parts(self, value: Value) -> list[np.ndarray]:
        inner = value.payload[0]
        if self.group is None or not isinstance(inner, Tensor):
            return super().host_parts(value)
        return inner._value.handler.host_parts(inner._value)

    def prepare(self, graph: Graph) -> Callable[..., Any] | None:
        may_move = type(self).accepts is not Device.accepts or context.context().soft_placement
        if may_move or not graph.is_static or graph.named_sizes:
            return None
        return self.handler.short_cut(graph)


class _Boundary(Handler):
    def __init__(self, device: Device) -> None:
        self.device = device

    def inside(self, method: Callable[..., Any], *args: Any) -> Any:
        if self.device.context and self.device.context.is_closed:
            raise FailedPrecondition(f"{self.device} was closed with its context")
        if (active := current()) is PLAIN:
            return method(*args)
        inner = active._replace(trace=None, frame=None, observer=None, executor=None, device=None)
        token = scope.enter(PLAIN if inner == PLAIN else inner)
        try:
            return method(*args)
        finally:
            scope.leave(token)

    def checked(self, results: Any, specs: Sequence[Spec], method: str) -> Values:
        """A size that is a symbol may come back under another name."""
        if isinstance(results, tuple | list) and all(isinstance(result, Tensor) for result in results):
            values = tuple([result._value for result in results])
            if len(values) == len(specs) and all(map(_suits, values, specs)):
                return values
            given: Any = [value.spec for value in values]
        else:
            given = [type(x).__name__ for x in results] if isinstance(results, tuple | list) else type(results).__name__
        raise Internal(f"{method} of {self.device} gave {given}, in place of the tensors {list(specs)}")

    def _own(self, results: Any, specs: Sequence[Spec], method: str) -> Values:
        device = self.device
        if type(results) in (tuple, list):
            values = [x._value for x in results if type(x) is Tensor and x._value.handler is device]
            if len(values) == len(results) and [value.spec for value in values] == specs:
                return tuple(values)
        return tuple(map(device.receive, self.checked(results, specs, method)))

    def execute(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> Values:
        device, specs = self.device, op.unpacked(op.infer(*[value.spec for value in inputs], **attrs))
        if op.run is not None and not device.fuses:
            with scope.changed(device=device, placement="silent"):
                if (results := op.run(inputs, **attrs)) is not None:
                    return tuple(results)
        return self._own(self.inside(device.execute, op, tuple(map(Tensor, inputs)), dict(attrs)), specs, "execute")

    def call(self, graph: Graph, inputs: Sequence[Value]) -> Values:
        device = self.device
        if not (device.fuses or (graph.has_lines and type(device).call is not Device.call)):
            return self.replay(graph, inputs)
        graph = sized_for(graph, inputs)
        results = self.inside(device.call, graph, tuple(map(Tensor, inputs)))
        return self._own(results, graph.result_specs(device), "call")

    def replay(self, graph: Graph, inputs: Sequence[Value]) -> Values:
        with scope.changed(device=self.device, placement="silent", observer=None):
            return graph.replay(inputs)

    def short_cut(self, graph: Graph) -> Callable[..., Any]:
        """From payloads to payloads. The shapes are known, so a graph of one op goes straight to `execute`."""
        device, specs = self.device, [value.spec.on(self.device) for value in graph.inputs]

        def general(*payloads: Any) -> Any:
            values = [Value(spec, device, payload) for spec, payload in zip(specs, payloads, strict=True)]
            results = [device.receive(value).payload for value in self.call(graph, values)]
            return results[0] if len(results) == 1 else tuple(results)

        node = graph.nodes[0] if len(graph.nodes) == 1 and graph.nodes[0].outputs == graph.outputs else None
        if device.fuses or node is None or node.op.many_results or node.inputs != graph.inputs:
            return general
        source = Source(blank_tensor=blank_tensor, blank_value=blank_value, Tensor=Tensor, Error=Error, device=device)
        source.names |= {"op": node.op, "attrs": node.attrs, "wanted": node.outputs[0].spec.on(device), "PLAIN": PLAIN}
        source.names |= {"boundary": self, "current": current, "describe": dispatch.describe_call, "specs": specs}
        for n, spec in enumerate(specs):
            source.add(f"v = blank_value(); v.spec = {source.name(spec)}; v.handler = device; v.payload = p{n}")
            source.add(f"x{n} = blank_tensor(); x{n}._value = v")
        arguments = f"op, {tuple_of(f'x{n}' for n in range(len(specs)))}, {{**attrs}}"
        source.add(
            "try:",
            "    is_plain = current() is PLAIN and not (device.context and device.context.is_closed)",
            f"    results = device.execute({arguments}) if is_plain else boundary.inside(device.execute, {arguments})",
            "    if type(results) is tuple and len(results) == 1 and type(results[0]) is Tensor:",
            "        if (v := results[0]._value).spec is wanted and v.handler is device: return v.payload",
            "    return boundary._own(results, [wanted], 'execute')[0].payload",
            "except Error as error:",
            f"    raise error.at(describe({source.name(graph.name)}, specs)) from None",
        )
        return source.build(f"p{n}" for n in range(len(specs)))


def _suits(value: Value, wanted: Spec) -> bool:
    given = value.spec
    if given.dtype is not wanted.dtype or wanted.is_static:
        return given.dtype is wanted.dtype and given.shape == wanted.shape
    pairs = zip(given.shape, wanted.shape, strict=False)
    return given.ndim == wanted.ndim and all(size == other for size, other in pairs if isinstance(other, int))


def register_device(device: D) -> D:
    """Add a `pt.Device` to the present context, under its name."""
    try:
        if not isinstance(getattr(device, "handler", None), _Boundary):
            raise InvalidArgument("it takes an instance of a subclass of pt.Device, whose __init__ got the name")
        if not isinstance(device.name, DeviceName) or None in vars(device.name).values():
            example = "/job:localhost/replica:0/task:0/device:CUSTOM:0"
            raise InvalidArgument(f"'{device.name}' is not a full name, such as '{example}'")
        needed = ("copy_in", "copy_out", "execute")
        if missing := [name for name in needed if getattr(type(device), name) in (None, getattr(Device, name))]:
            raise InvalidArgument(f"{type(device).__name__} does not define {' or '.join(missing)}")
        if device.context not in (None, context.context()) and not device.context.is_closed:
            raise AlreadyExists(f"{device} is registered in another context")
        context.context().add_device(device)
    except Error as error:
        raise error.at("register_device") from None
    return device

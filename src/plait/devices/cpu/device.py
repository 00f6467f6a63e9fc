"""A CPU whose payloads are NumPy arrays."""

import dataclasses
import gc
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.base import dims, dtypes
from plait.base.cache import Cache
from plait.base.codegen import Source, tuple_of
from plait.base.errors import Unimplemented
from plait.base.ownership import ALONE, references
from plait.core.context import LOCAL, Context, default_context
from plait.core.derived import forget_derived
from plait.core.graph import Graph
from plait.core.handler import Attrs, Device, Executable, Lowered, Values
from plait.core.op import Op
from plait.core.op_graphs import OpGraphs
from plait.core.scope import current
from plait.core.spec import Spec
from plait.core.value import Value, blank_value
from plait.devices.cpu import buffers, hot, reference
from plait.devices.cpu.work import LARGE_WORK, can_compile, work_of, work_of_graph

if TYPE_CHECKING:
    from plait.devices.cpu.any_size import AnySize
    from plait.devices.cpu.layouts import OnPayloads

_PLAIN_ATTRS = frozenset({bool, int, float, str, tuple, dtypes.DType})


class Cpu(Device):
    """Each context has its own. They share the process's memory, so a copy between two costs nothing."""

    context: Context

    def __init__(self, index: int, context: Context) -> None:
        super().__init__(dataclasses.replace(LOCAL, type="CPU", index=index))
        self.context = context
        self._single_ops = OpGraphs(self, 1024)
        self._specs: Cache[Hashable, Spec] = Cache(1024)
        self._plans: Cache[Hashable, tuple[list[Spec], bool]] = Cache(1024)
        """For an op on such inputs: the specs of its results, and whether it is worth compiling."""

    def sibling(self, index: int) -> "Cpu":
        return Cpu(index, self.context)

    def shares_payloads(self, other: Device | None) -> bool:
        return type(other) is Cpu

    def thread_count(self) -> int:
        from plait.devices.cpu.pools import threads_for

        return threads_for(self)

    def at_home(self) -> Device:
        present = current().context or (default_context() if self.context.is_closed else self.context)
        return self if present is self.context else present.cpu_like(self)

    def from_numpy(self, array: np.ndarray) -> Value:
        key = array.shape, array.dtype
        spec = self._specs.get(key) or self._specs.put(key, Spec(array.shape, dtypes.from_numpy(array.dtype), self))
        value = blank_value()
        value.spec, value.handler, value.payload = spec, self, array
        return value

    def to_numpy(self, value: Value) -> np.ndarray:
        return value.payload

    def compact(self, value: Value) -> Value:
        source = value.payload
        if value.dtype is dtypes.string:
            return Value(value.spec, self, source.copy())
        array = buffers.allocate(source.shape, source.dtype, source.nbytes, buffers.LASTING_POOLED_BYTES)
        array[...] = source
        return Value(value.spec, self, array)

    def pick(self, value: Value, key: tuple[Any, ...]) -> Value | None:
        try:
            chosen = value.payload[key]
        except (IndexError, TypeError, ValueError):
            return None
        return self.from_numpy(chosen) if chosen.size else None  # else NumPy may not have checked the indices

    def put(self, value: Value, key: tuple[Any, ...], new: Value) -> Value | None:
        if not value.handler is new.handler is self:
            return None
        result = self.compact(value)
        return result if write_at(result.payload, key, new.payload) else None

    def execute(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> Values:
        given = [value.spec for value in inputs]
        kinds = tuple(map(type, attrs.values()))
        if (op.element or op.loops) and _PLAIN_ATTRS.issuperset(kinds):  # no function or graph must be kept alive
            key = op, *given, *attrs.items(), kinds
            specs, is_large = self._plans.get(key) or self._plans.put(key, self._plan(op, given, attrs))
        else:
            specs, is_large = self._plan(op, given, attrs)
        if is_large:
            return self.call(self._single_ops.get(op, given, attrs), inputs)
        arrays = reference.run_kernel(op, [value.payload for value in inputs], attrs)
        return tuple([Value(spec, self, array) for spec, array in zip(specs, arrays, strict=True)])

    def _plan(self, op: Op, given: list[Spec], attrs: Attrs) -> tuple[list[Spec], bool]:
        specs = [spec.on(self) for spec in op.unpacked(op.infer(*given, **attrs))]
        return specs, dims.estimate(work_of(op, given, specs, attrs)) >= LARGE_WORK

    def overwrite(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> bool:
        array = inputs[0].payload
        if op.overwrite is None or references(array) != ALONE + 1 or not buffers.is_own(array):
            return False
        op.infer(*[value.spec for value in inputs], **attrs)
        reference.quiet().run(op.overwrite, *[value.payload for value in inputs], **attrs)
        return True

    def call(self, graph: Graph, inputs: Sequence[Value]) -> Values:
        if not graph.is_static:
            if family := self._any_size(graph):
                return family.run(*inputs)
            if not can_compile(graph):
                return super().call(graph, inputs)
        derived, cores = graph.derived, current().cores
        if compiled := derived.get((self, Executable, cores)):  # so that the bits are the same
            arrays = compiled.run(*inputs, *[False] * len(compiled.reusable))
        else:
            results = (derived.get((self, cores)) or self.prepare(graph))(*[value.payload for value in inputs])
            arrays = (results,) if len(graph.outputs) == 1 else results
        if not graph.is_static:
            return tuple(map(self.from_numpy, arrays))
        return tuple(map(Value, graph.result_specs(self), repeat(self), arrays))

    def takes_family(self, value: Value) -> bool:
        return True

    def _any_size(self, graph: Graph) -> "AnySize | None":
        if (key := (self, "any size", current().cores)) not in graph.derived:
            from plait.devices.cpu.any_size import AnySize, is_of_family  # most programs never need it

            graph.derived[key] = AnySize(self, graph) if is_of_family(graph) else None
        return graph.derived.get(key)

    def prepare(self, graph: Graph) -> Callable[..., Any]:
        key = self, current().cores
        return graph.derived.get(key) or graph.derived.setdefault(key, self._runner(graph))

    def short_cut(self, graph: Graph) -> Callable[..., Values | None] | None:
        if not graph.is_static:
            return family.run if (family := self._any_size(graph)) else None
        if graph.has_lines or (self, Executable, current().cores) in graph.derived:
            return None  # `call` must see whether it has been compiled since
        source = Source(device=self, run=self.prepare(graph), blank=blank_value)
        inputs, outputs = (
            [f"{letter}{n}" for n in range(len(side))] for letter, side in [("x", graph.inputs), ("y", graph.outputs)]
        )
        source.add(*[f"if {x}.handler is not device: return None" for x in inputs])
        results = outputs[0] if len(outputs) == 1 else tuple_of(outputs)
        source.add(f"{results} = run({', '.join(f'{x}.payload' for x in inputs)})")
        for y, spec in zip(outputs, graph.result_specs(self), strict=True):
            source.add(f"v = blank(); v.spec = {source.name(spec)}; v.handler = device; v.payload = {y}; {y} = v")
        source.add(f"return {tuple_of(outputs)}")
        return source.build(inputs)

    def _runner(self, graph: Graph) -> Callable[..., Any]:
        if not can_compile(graph) or (graph.is_static and dims.estimate(work_of_graph(graph)) < LARGE_WORK):
            return hot.compiled_when_hot(self, graph)
        from plait.compiler.generalize import generalize
        from plait.devices.cpu.layouts import by_layout  # loads the compiler

        general, numbers = generalize(graph)
        native = self.native_of(general)
        if not graph.is_static:
            return lambda *arrays: native.run(*arrays)
        specs = [value.spec for value in graph.inputs]
        return by_layout(len(specs), partial(native.code_for, specs), numbers)

    def native_of(self, general: Graph) -> "OnPayloads":
        """The code that all the eager ops of this general form share."""
        from plait.devices.cpu.layouts import OnPayloads

        native = OnPayloads(self, general)
        return general.derived.setdefault(native.pool, native)

    def trim(self) -> None:
        if self.index == 0:  # the CPUs share code, so the first drops that of all
            forget_derived(lambda part: type(part.device if isinstance(part, Executable) else part) is Cpu)
            gc.collect()

    def compile(self, graph: Graph, reusable: Mapping[int, int]) -> Executable:
        from plait.devices.cpu.native import Native

        if not can_compile(graph):
            return Executable(self, graph, reusable)
        return graph.derived.setdefault((self, Executable, current().cores), Native(self, graph, reusable))

    def lower(self, graph: Graph, reusable: Mapping[int, int], target: str | None) -> Lowered:
        from plait.devices.cpu.native import Native

        if not can_compile(graph):
            raise Unimplemented("a function on strings runs through NumPy, and has no code to show")
        compiled = Native(self, graph, reusable).compile().passes()
        return Lowered(compiled.graph, compiled.kernels, compiled.code)


def discover(context: Context) -> list[Device]:
    return [Cpu(0, context)]


def write_at(array: np.ndarray, key: tuple[Any, ...], new: np.ndarray) -> bool:
    """`array[key] = new`. Says whether the whole key was good; if not, nothing is written."""
    is_ready = new.flags.c_contiguous or np.ndarray not in map(type, key)  # the last write to a place must win
    try:
        array[key] = new if is_ready else np.asarray(new, order="C")
    except (IndexError, TypeError, ValueError):
        return False
    return True


def code_sizes() -> list[int]:
    """The bytes of each program that is loaded."""
    jit = sys.modules.get("plait.compiler.llvm.jit")
    return [library.size for library in jit.loaded if not library.is_shared] if jit else []

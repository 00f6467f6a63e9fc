"""A GPU whose payloads are flat memory with no gaps. Strings stay on the host, as NumPy arrays."""

import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from plait.base import dims, dtypes
from plait.base.cache import Cache, cached_property
from plait.base.errors import Unimplemented
from plait.core.context import LOCAL
from plait.core.graph import Graph
from plait.core.handler import Attrs, Device, Executable, Lowered, Values
from plait.core.op import Op
from plait.core.op_graphs import OpGraphs
from plait.core.spec import Spec
from plait.core.value import Value
from plait.devices.cpu.reference import run_kernel
from plait.devices.cpu.work import can_compile
from plait.devices.gpu import driver, sharing
from plait.devices.gpu.card import Card

_DLPACK_CUDA = 2
_opening = threading.Lock()


class Gpu(Device):
    priority = 1

    def __init__(self, index: int) -> None:
        super().__init__(dataclasses.replace(LOCAL, type="GPU", index=index))
        self._single_ops = OpGraphs(self, 4096)

    @cached_property
    def card(self) -> Card:
        """Opened at the first use, since a context takes time and hundreds of megabytes."""
        with _opening:
            return self.__dict__.get("card") or self.__dict__.setdefault("card", Card(self.index or 0))

    def empty(self, spec: Spec) -> Value:
        with self.card:
            return Value(spec.on(self), self, self.card.allocate(_bytes(spec)))

    def from_numpy(self, array: np.ndarray) -> Value:
        spec = Spec(array.shape, dtypes.from_numpy(array.dtype), self)
        if spec.dtype is dtypes.string:
            return Value(spec, self, array)
        with self.card:
            value = self.empty(spec)
            self.card.upload(value.payload.ptr, array)
        return value

    def to_numpy(self, value: Value) -> np.ndarray:
        if value.dtype is dtypes.string:
            return value.payload
        with self.card:
            return self.card.download(value.payload.ptr, value.shape, value.dtype.dtype)

    def adopt(self, value: Value) -> Value:
        source = value.handler
        if not isinstance(source, Gpu) or value.dtype is dtypes.string or not _bytes(value.spec):
            return super().adopt(value)
        own = self.empty(value.spec)
        self.card.fetch(own.payload.ptr, source.card, value.payload.ptr, _bytes(value.spec))
        return own

    def compact(self, value: Value) -> Value:
        if value.dtype is dtypes.string:
            return value
        with self.card:
            own = self.empty(value.spec)
            driver.copy("cuMemcpyDtoDAsync_v2", own.payload.ptr, value.payload.ptr, _bytes(value.spec))
        return own

    def execute(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> Values:
        graph = self._single_ops.get(op, [value.spec for value in inputs], attrs)
        if can_compile(graph):
            return self.call(graph, inputs)
        return tuple(map(self.from_numpy, run_kernel(op, list(map(self.to_numpy, inputs)), attrs)))

    def overwrite(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> bool:
        graph = self._single_ops.get(op, [value.spec for value in inputs], attrs)
        if op.overwrite is None or not can_compile(graph):
            return False
        if (self, Executable) not in graph.derived:
            graph.derived[self, Executable] = self.compile(graph, {0: 0})
        (inputs[0].payload,) = graph.derived[self, Executable].run(*inputs, True)
        return True

    def call(self, graph: Graph, inputs: Sequence[Value]) -> Values:
        if not graph.is_static:
            graph = self._sized(graph, inputs)
        run = self.prepare(graph)
        if run is None:
            return super().call(graph, inputs)
        results = run(*[value.payload for value in inputs])
        payloads = (results,) if len(graph.outputs) == 1 else results
        return tuple([Value(out.spec.on(self), self, p) for out, p in zip(graph.outputs, payloads, strict=True)])

    def call_together(
        self, members: Sequence[Device], graphs: Sequence[Graph], inputs: Sequence[Sequence[Value]]
    ) -> list[Values] | None:
        from plait.devices.gpu import collectives

        gpus = tuple([member for member in members if isinstance(member, Gpu)])
        return collectives.call(gpus, graphs, inputs) if len({gpu.index for gpu in gpus}) == len(members) else None

    def _sized(self, graph: Graph, inputs: Sequence[Value]) -> Graph:
        from plait.devices.gpu.native import MAX_SHAPES, with_sizes

        known: Cache[tuple[Spec, ...], Graph] = graph.derived.setdefault((self, Spec), Cache(MAX_SHAPES))
        specs = tuple([value.spec for value in inputs])
        return known.get(specs) or known.put(specs, with_sizes(graph, specs))

    def prepare(self, graph: Graph) -> Callable[..., Any] | None:
        if self not in graph.derived:
            from plait.devices.gpu.native import Native  # loads LLVM

            graph.derived[self] = Native(self, graph, {}, True).caller() if can_compile(graph) else None
        return graph.derived[self]

    def compile(self, graph: Graph, reusable: Mapping[int, int]) -> Executable:
        from plait.devices.gpu.native import Native

        return (Native if can_compile(graph) else Executable)(self, graph, reusable)

    def lower(self, graph: Graph, reusable: Mapping[int, int], target: str | None) -> Lowered:
        from plait.compiler.gpu.pipeline import TARGETS
        from plait.devices.gpu.native import Native

        if not can_compile(graph):
            raise Unimplemented("a function on strings runs op by op, and has no code to show")
        specs = [value.spec.with_shape(map(dims.estimate, value.shape)) for value in graph.inputs]
        compiled = Native(self, graph, reusable).compile(specs, target or self.card.target(TARGETS))[0]
        return Lowered(compiled.graph, compiled.kernels, compiled.code)

    def dlpack_device(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self.index or 0

    def to_dlpack(self, value: Value, **options: Any) -> Any:
        if value.dtype is dtypes.string:
            raise BufferError("DLPack has no strings")
        return sharing.lend(self.card, value.payload, value.spec, **options)

    def from_dlpack(self, source: Any, copy: bool | None) -> Value:
        payload, spec = sharing.borrow(self.card, source, copy)
        return Value(spec.on(self), self, payload)

    def wait(self) -> None:
        if "card" in self.__dict__ and not self.card.is_inherited:
            with self.card:
                self.card.wait()

    def trim(self) -> None:
        if "card" in self.__dict__ and not self.card.is_inherited:
            with self.card:
                self.card.trim()


def _bytes(spec: Spec) -> int:
    return dims.estimate(spec.size) * spec.dtype.itemsize


@cache
def present() -> tuple[Gpu, ...]:
    return tuple(map(Gpu, range(driver.count())))

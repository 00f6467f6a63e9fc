"""The parallel device. It is a `pt.Device` like a user's, whose payloads are the members' parts."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from plait.array import tree
from plait.array.arguments import as_axis, located
from plait.array.convert import Operand, as_tensor
from plait.array.tensor import Tensor
from plait.array.variable import Variable
from plait.base import dims
from plait.base.cache import Cache
from plait.base.errors import Error, FailedPrecondition, InvalidArgument
from plait.core import context, dispatch, handler, scope
from plait.core.graph import Graph, Node
from plait.core.handler import Attrs
from plait.core.op import Op
from plait.core.op_graphs import OpGraphs
from plait.core.pieces import with_sizes
from plait.core.value import Value, moved_to
from plait.parallel import packing
from plait.parallel.meeting import Meeting
from plait.parallel.share import Share, has_collectives
from plait.parallel.uneven import joint_shape, symbols_of
from plait.plugins.device import Device
from plait.primitives import views

_THREAD_WORTHY = 1 << 16
"""Below this many additions' worth, waking a thread takes longer than the work."""

_indices = itertools.count()


class ManyValues(InvalidArgument, FailedPrecondition):
    """Both kinds, since control flow stages a predicate that raises the second."""


class ParallelDevice(Device):
    """Runs each op on all of `members` at once, each on its own part of every tensor. A member may repeat."""

    fuses = True

    def __init__(self, members: Iterable[Any]) -> None:
        is_list = isinstance(members, Iterable) and not isinstance(members, str)
        self.members = tuple(map(context.context().find, members)) if is_list else ()
        if not self.members:
            raise InvalidArgument(f"it takes a list of one or more devices, not {members!r}").at("ParallelDevice")
        super().__init__(dataclasses.replace(context.LOCAL, type="PARALLEL", index=next(_indices)))
        self.group = self
        self.depth: int = 1 + max(member.group.depth if member.group else 0 for member in self.members)
        self._single_ops = OpGraphs(self, 1024)
        self._numbers: Cache[None, Tensor] = Cache(1)  # a worker's restart clears the caches, as its tensors are gone

    @located
    def pack(self, parts: Sequence[Operand]) -> Tensor:
        """One tensor of a part for each member. Variables give a variable that is those variables."""
        if not isinstance(parts, list | tuple):
            raise InvalidArgument("the parts must be a list")
        if parts and all(isinstance(part, Variable) for part in parts):
            return Variable._over(packing.PackedCell([x._cell for x in parts], self), parts[0].trainable)
        with scope.changed(device=None):
            return Tensor(packing.pack(*[as_tensor(part)._value for part in parts], group=self))

    @located
    def unpack(self, tensor: Tensor) -> tuple[Tensor, ...]:
        """Each member's part, on that member."""
        return tuple(map(Tensor, packing.unpack(as_tensor(tensor)._value, group=self)))

    def device_ids(self) -> Tensor:
        """A tensor whose part on each member is that member's position."""
        return self.joined([member.from_numpy(np.array(n, np.int64)) for n, member in enumerate(self.members)])

    def replicate(self, values: Any) -> Any:
        """A tree like `values`, with a copy of each tensor on every member. Each variable gives a new variable."""
        made: dict[int, Tensor] = {}

        def copied(leaf: Any) -> Any:
            if isinstance(leaf, Variable) and id(leaf) not in made:
                made[id(leaf)] = type(leaf)(leaf, leaf.trainable, device=self)
            return made[id(leaf)] if id(leaf) in made else Tensor(moved_to(as_tensor(leaf)._value, self))

        with scope.changed(device=None):
            return tree.map(copied, values)

    @located
    def shard(self, values: Any, axis: int = 0) -> Any:
        """A tree like `values`, with each tensor cut along an axis into a run for each member, as evenly as can be."""

        def sharded(leaf: Any) -> Tensor:
            value, count = as_tensor(leaf)._value, len(self.members)
            along = as_axis(axis, value.ndim)
            starts = [dims.ceil_divide(value.shape[along] * n, count) for n in range(count + 1)]
            parts = [views.sliced(value, along, start, stop - start) for start, stop in itertools.pairwise(starts)]
            return Tensor(packing.pack(*parts, group=self))

        with scope.changed(device=None):
            return tree.map(sharded, values)

    @property
    def numbers(self) -> Tensor:
        """Like `device_ids`, but different for each member of a member that is parallel too."""
        if (numbers := self._numbers.get(None)) is not None:
            return numbers
        with scope.changed(trace=None, frame=None, executor=None, device=None, placement="silent"):
            parts = [
                Tensor(member.receive((member.group.numbers * len(self.members) + n)._value)) if member.group else n
                for n, member in enumerate(self.members)
            ]
            return self._numbers.put(None, self.pack(parts))

    def on_each(self, run: Callable[[list[Tensor]], Any], values: Sequence[Value]) -> Any:
        """The packed results of a function of each member's parts, called for one member after another."""
        results = []
        for member, *parts in zip(self.members, *[packing.parts_of(value, self) for value in values], strict=True):
            with scope.changed(device=member, placement="silent"):
                results.append(run(list(map(Tensor, parts))))
        return tree.map(lambda *parts: self.pack(parts), *results)

    def pooled(self, value: Value) -> Value:
        """The sum of the parts, which is the transpose of giving each member a copy."""
        with scope.changed(device=None):
            return functools.reduce(Value.__add__, packing.unpack(value, group=self))

    def joined(self, parts: Sequence[Value]) -> Tensor:
        first = parts[0].spec
        for part in parts:
            if part.spec.shape != first.shape:
                return self.wrap(tuple(parts), joint_shape([part.spec for part in parts], self.depth), first.dtype)
        return self.wrap(tuple(parts), first.shape, first.dtype)

    def copy_in(self, tensor: Tensor) -> Tensor:
        source, parts = tensor.device, [tensor._value] * len(self.members)
        if isinstance(source, ParallelDevice) and (source.depth, len(source.members)) == (self.depth, len(parts)):
            parts = tensor.payload
        return self.joined([member.receive(part) for member, part in zip(self.members, parts, strict=True)])

    def copy_out(self, tensor: Tensor, target: handler.Device) -> Tensor:
        if scope.is_storing() and target.group is None:
            parts = [target.receive(part) for part in tensor.payload]
            if all(_same_bits(parts[0], part) for part in parts[1:]):
                return Tensor(parts[0])
            raise InvalidArgument("its parts differ, so it cannot be stored as one; unpack it, or use pt.all_reduce")
        if target.wraps:
            return tensor
        raise ManyValues(f"a tensor on {self.short_name} has a part on each member; get them with unpack")

    def host_parts(self, value: Value) -> list[np.ndarray]:
        return [array for part in self.payload_of(value) for array in part.handler.host_parts(part)]

    def summarize(self, tensor: Tensor) -> str:
        return f"[{', '.join(repr(Tensor(part)) for part in tensor.payload)}]"

    def execute(self, op: Op, inputs: Sequence[Tensor], attrs: Attrs) -> Sequence[Tensor]:  # type: ignore[override]
        given = [x._value.spec for x in inputs]
        graph = self._single_ops.get(op, given, attrs)
        try:
            return self.call(graph, inputs)
        except Error as error:  # a member's thread does not know the user's line
            raise error.at(dispatch.describe_call(op.name, given), scope.blamed()) from None

    def call(self, graph: Graph, inputs: Sequence[Tensor]) -> Sequence[Tensor]:  # type: ignore[override]
        members, symbols = self.members, symbols_of(graph, self.depth)
        graphs = [with_sizes(graph, {each: each.sizes[n] for each in symbols}) for n in range(len(members))]
        parts = list(zip(*[x._value.payload[0] for x in inputs], strict=True)) or [()] * len(members)
        return [self.joined(each) for each in zip(*self._run(graph, graphs, parts), strict=True)]

    def prepare(self, graph: Graph) -> Callable[..., Any] | None:
        if not self._is_uniform(graph):
            return super().prepare(graph)
        run = _Uniform(self, graph, {}).on_payloads
        return (lambda *payloads: run(payloads)[0]) if len(graph.outputs) == 1 else lambda *payloads: run(payloads)

    def compile(self, graph: Graph, reusable: Mapping[int, int]) -> handler.Executable:
        return _Uniform(self, graph, reusable) if self._is_uniform(graph) else super().compile(graph, reusable)

    def _is_uniform(self, graph: Graph) -> bool:
        """Whether every member runs this very graph, and gives results whose types need no check."""
        is_ours = type(self) is ParallelDevice and not any(member.wraps for member in self.members)
        return is_ours and graph.is_static and not graph.named_sizes and not context.context().soft_placement

    def _run(self, graph: Graph, graphs: Sequence[Graph], parts: Sequence[Sequence[Value]]) -> list[handler.Values]:
        """`graphs` are the graph with each member's own sizes."""
        members = self.members
        results = members[0].call_together(members, graphs, parts)
        if results is None and self._is_brief(graph):
            results = list(map(_BRIEF.run, members, graphs, parts))
        return results or Meeting(members).run(graphs, parts)

    def _is_brief(self, graph: Graph) -> bool:
        if ParallelDevice not in graph.derived:
            is_open_ended = graph.has_effect or has_collectives(graph) or any(node.subgraphs for node in graph.nodes)
            is_known = not is_open_ended and all(node.op.element or node.op.loops for node in graph.nodes)
            graph.derived[ParallelDevice] = is_known and sum(map(_work, graph.nodes)) < _THREAD_WORTHY
        return graph.derived[ParallelDevice] and not any(member.wraps for member in self.members)

    def settle(self, values: Sequence[Value] = ()) -> None:
        for rank, member in enumerate(self.members):
            if type(member).settle is not handler.Device.settle:
                member.settle([value.payload[0][rank] for value in values])

    def wait(self) -> None:
        for member in self.members:
            member.wait()


class _Uniform(handler.Executable):
    """Passes the parts along without making a tensor of each, which a step with many variables would feel."""

    device: ParallelDevice

    def on_payloads(self, payloads: Sequence[Any]) -> tuple[Any, ...]:
        members, graph = self.device.members, self.graph
        parts = list(zip(*[payload[0] for payload in payloads], strict=True)) or [()] * len(members)
        results = self.device._run(graph, [graph] * len(members), parts)
        if self.reusable:
            for member, values in zip(members, results, strict=True):
                member.settle(values)
        return tuple(zip(zip(*results, strict=True)))  # each in the box that `wrap` would give it

    def run(self, *arguments: Any) -> tuple[Any, ...]:
        payloads = [value.payload for value in arguments[: len(self.graph.inputs)]]
        return self.device.handler.inside(self.on_payloads, payloads)


_BRIEF = Share(0, 1, lambda parts: [parts])


def _work(node: Node) -> int:
    if node.op.is_view:
        return 0
    specs = [value.spec for value in node.inputs]
    return dims.estimate(node.op.work(*specs, **node.attrs) if node.op.work else node.outputs[0].spec.size)


def _same_bits(first: Value, second: Value) -> bool:
    a, b = (value.handler.to_numpy(value) for value in (first, second))
    return a.shape == b.shape and (a.tolist() == b.tolist() if a.dtype == object else a.tobytes() == b.tobytes())

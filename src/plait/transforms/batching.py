"""`pt.vmap`: a handler whose values stand for one lane, and hold all the lanes along a leading axis."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plait.array import tree
from plait.array.arguments import as_axis, as_int
from plait.array.convert import as_tensor
from plait.array.promotion import SCALARS
from plait.array.random import Stream
from plait.array.tensor import Tensor
from plait.base.dims import Dim
from plait.base.errors import Error, FailedPrecondition, InvalidArgument, user_line
from plait.core import dispatch, scope
from plait.core.graph import Graph
from plait.core.handler import Attrs, Transform, Values
from plait.core.op import Op
from plait.core.spec import Spec
from plait.core.state import Cell, Frame
from plait.core.trace import Trace
from plait.core.value import Value
from plait.primitives import views
from plait.primitives.families import batch_all
from plait.transforms.rules import Flags, chosen, derived
from plait.transforms.staging import pass_on


class Batch(Transform):
    name = "pt.vmap"

    def __init__(self, size: Dim) -> None:
        super().__init__()
        self.size = size

    def wrap(self, value: Value, is_batched: bool = True) -> Value:
        return Value(value.spec.with_shape(value.shape[1:]), self, value) if is_batched else value

    def unwrap(self, values: Sequence[Value]) -> tuple[list[Value], Flags]:
        self.require_open()
        flags = tuple([value.handler is self for value in values])
        return [value.payload if value.handler is self else value for value in values], flags

    def execute(self, op: Op, inputs: Sequence[Value], attrs: Attrs) -> Values:
        """A rule may leave the batch axis off a result that is the same in every lane."""
        inner, flags = self.unwrap(inputs)
        specs = op.unpacked(op.infer(*[value.spec for value in inputs], **attrs))
        if op.batch is None:
            results = lane_by_lane(lambda *lane: dispatch.execute(op, lane, attrs), inner, flags, self.size)
        else:
            results = op.unpacked(op.batch(inner, flags, self.size, **attrs))
        return tuple([self.wrap(value, value.ndim > spec.ndim) for value, spec in zip(results, specs, strict=True)])

    def call(self, graph: Graph, inputs: Sequence[Value]) -> Values:
        return tuple(map(self.wrap, *over_lanes(graph, *self.unwrap(inputs), self.size)))

    def to_numpy(self, value: Value) -> np.ndarray:
        self.require_open()
        raise FailedPrecondition(
            f"{user_line()}: a tensor under pt.vmap ({value.spec}) has a value for each lane; branch on it with "
            "pt.where or pt.cond, loop with pt.while_loop, or return it and read it outside the function"
        )


def over_lanes(graph: Graph, inputs: Sequence[Value], flags: Flags, size: Dim) -> tuple[Values, Flags]:
    """The graph's results for every lane, from one call, and which of them have a batch axis."""
    mapped, reached = derived(graph, with_batch_axis, flags, size)
    return dispatch.call(mapped, inputs), reached


def with_batch_axis(graph: Graph, flags: Flags, size: Dim) -> tuple[Graph, Flags]:
    """A graph whose flagged inputs have a batch axis, and which of its outputs have one."""
    tracer, batch = Trace(records_lines=False), Batch(size)
    pairs = zip(graph.inputs, flags, strict=True)
    inputs = [tracer.placeholder(x.spec.with_shape((size, *x.shape)) if flag else x.spec) for x, flag in pairs]
    with tracer.active():
        outputs, reached = batch.unwrap(graph.replay(list(map(batch.wrap, inputs, flags))))
        return tracer.finish(inputs, outputs)[0].replace(name=f"vmap({graph.name})"), reached


def lane_by_lane(fn: Callable[..., Sequence[Value]], inputs: Sequence[Value], flags: Flags, size: Dim) -> Values:
    """The stacked results of `fn` on each lane in turn."""
    from plait.transforms.control.build import repeat  # its rules are built on this module

    def step(*items: Value) -> Sequence[Value]:
        rest = iter(items)
        return fn(*[next(rest) if flag else value for value, flag in zip(inputs, flags, strict=True)])

    return repeat(step, [], chosen(inputs, flags), size)


class _Lanes(Frame):
    """Gives each lane a random stream of its own, and keeps batched values out of the variables."""

    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self.batch = batch
        self._newest = Cell(Value(Spec((), bool), batch)).order  # variables made from now on come after it
        self._after_split: dict[Cell, Value] = {}

    def read(self, cell: Cell) -> Value:
        value = super().read(cell)
        if isinstance(cell, Stream) and cell not in self.written:
            if cell.order > self._newest:
                raise _shared_stream()
            lanes, self._after_split[cell] = cell.split(value, self.batch.size)
            value = self.written[cell] = self.batch.wrap(lanes)
        return value

    def commit(self) -> None:
        for cell, value in list(self.written.items()):
            if cell.value is not None and cell.value.handler is self.batch:  # made here, from a batched value
                del self.written[cell]
            elif value.handler is self.batch:
                if cell not in self._after_split:
                    reason = f"a variable ({cell.spec}) was assigned a value that differs between lanes"
                    raise InvalidArgument(f"{reason}; return the value, and assign it outside").at("vmap")
                self.written[cell] = self._after_split[cell]
            elif isinstance(cell, Stream):
                raise _shared_stream()
        pass_on(self, lambda value: value)


def _shared_stream() -> Error:
    return InvalidArgument("every lane would draw the same numbers; make and seed the generator outside").at("vmap")


def _map_with_axes(fn: Callable[[Any, Any], Any], axes: Any, values: Any, what: str) -> Any:
    """Apply `fn(axis, subtree)` wherever `axes`, which may stop short of the leaves, has a number or None."""
    numbers, structure = tree.flatten(axes, lambda node: node is None)
    try:
        subtrees = tree.matching_leaves(structure, values)
        return structure.unflatten(list(map(fn, numbers, subtrees)))
    except Error as error:
        raise error.at(f"vmap({what}={axes!r})"[:200]) from None


def vmap(fn: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """A function that applies `fn` to each slice of its arguments along an axis, all at once, and stacks the results.

    `in_axes` is an axis, or a tuple with an item for each argument: an axis, a tree of them, or None for an argument
    that all lanes share, as they do keyword arguments. `out_axes` says likewise where the results have that axis.
    """
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    @functools.wraps(fn, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        batch, sizes = Batch(0), []

        def enter(axis: Any, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor | np.ndarray | int | float | complex | np.generic):
                return leaf
            value = as_tensor(leaf)._value
            value = views.moved(value, as_axis(axis, value.ndim), 0)
            sizes.append(value.shape[0])
            return Tensor(batch.wrap(value))

        def enter_all(axis: Any, node: Any) -> Any:
            return node if axis is None else tree.map(functools.partial(enter, as_int(axis, "an axis")), node)

        def leave(axis: Any, leaf: Any) -> Any:
            if not isinstance(leaf, (Tensor, np.ndarray, *SCALARS)):
                raise InvalidArgument(f"a result must be a tensor, not {type(leaf).__name__}")
            (value,), flags = batch.unwrap([as_tensor(leaf)._value])
            if axis is not None:
                (value,) = batch_all([value], flags, batch.size)
                return Tensor(views.moved(value, 0, as_axis(axis, value.ndim)))
            if flags[0]:
                raise InvalidArgument("a result differs between lanes, but its axis is None")
            return Tensor(value)

        given = _map_with_axes(enter_all, in_axes, args, "in_axes")
        if len(set(sizes)) != 1:
            reason = f"the mapped axes differ in size: {list(dict.fromkeys(sizes))}" if sizes else "nothing is mapped"
            raise InvalidArgument(reason).at("vmap")
        batch.size, frame = sizes[0], _Lanes(batch)
        try:
            with scope.changed(frame=frame):
                result = fn(*given, **kwargs)
                result = _map_with_axes(
                    lambda axis, node: tree.map(functools.partial(leave, axis), node), out_axes, result, "out_axes"
                )
        finally:
            batch.is_open = False
        frame.commit()
        return result

    return mapped

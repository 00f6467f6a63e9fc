"""From a graph to stages. A value stays a function of its index until something needs it in memory."""

import dataclasses
import itertools
from collections.abc import Hashable, Mapping, Sequence

from plait.base import dims, dtypes, expr
from plait.base.dims import Dim, Quotient, Shape, Symbol
from plait.base.dtypes import DType
from plait.base.loops import Check, Loops, Write, loop_over, neutral
from plait.compiler import control, inlining, sharing
from plait.compiler.lazy import Lazy
from plait.compiler.order import overwrite_inputs
from plait.compiler.program import PASSED, Buffer, LibraryCall, Program, Raise, Stage, Step, extent
from plait.core.graph import Graph, Node
from plait.core.value import Value
from plait.primitives.views import inverse_order, reshape

_MAX_DEPTH = 48  # of ops inlined into one another: bounds Python's recursion and the size of one loop
_INLINED_DEPTH = 12  # what a loop form counts for, since it multiplies the size of what it reads
_MAX_DIVISIONS = 12  # in one index, which each reshape of a view can make several times longer


def lower(
    graph: Graph, reusable: Mapping[int, int] = {}, strides: Mapping[int, Shape] = {}, inlines: bool = False
) -> Program:
    """`reusable` maps outputs to the inputs that they may overwrite; `strides` describes inputs that have gaps.

    If it `inlines`, short reductions and borders fill no buffer.
    """
    inputs = [Buffer(f"in{n}", value.spec.size, value.dtype) for n, value in enumerate(graph.inputs)]
    sources = [Lazy.loading(inputs[n], value.shape, strides.get(n)) for n, value in enumerate(graph.inputs)]
    block = Block(itertools.count(), inlines)
    outputs = [block.claim(result) for result in block.run(graph, sources)]
    pairs = [(outputs[out], inputs[source]) for out, source in reusable.items() if source not in strides]
    sizes = {atom for value in graph.inputs for size in value.shape for atom in dims.unknowns(size)}
    symbols = sorted((atom for atom in sizes if isinstance(atom, Symbol)), key=repr)
    steps = overwrite_inputs(block.steps, pairs, block.new_buffer)
    program = Program(tuple(inputs), steps, tuple(outputs), tuple(symbols))
    program.verify()
    return program


class Block:
    """Collects the steps of one graph, or of the body of a loop or branch."""

    def __init__(self, numbers: "itertools.count[int]", inlines: bool) -> None:
        self.numbers, self.inlines = numbers, inlines
        self.steps: list[Step] = []
        self.line: str | None = None
        self._unclaimed: set[Buffer] = set()
        self._checked: set[Hashable] = set()

    def inner(self) -> "Block":
        return Block(self.numbers, self.inlines)

    def new_buffer(self, size: Dim, dtype: DType) -> Buffer:
        buffer = Buffer(f"b{next(self.numbers)}", size, dtype)
        self._unclaimed.add(buffer)
        return buffer

    def run(self, graph: Graph, sources: Sequence[Lazy]) -> list[Lazy]:
        shared, stored = sharing.find_shared(graph)
        layouts, spent = sharing.find_layouts(graph), sharing.find_spent(graph)
        known = dict(zip(graph.inputs, sources, strict=True))
        for node in graph.nodes:
            self.line = node.line
            order = layouts.get(node.outputs[0]) if node.outputs else None
            results = self._lower(node, [known[value] for value in node.inputs], order, node in spent, stored)
            for value, result in zip(node.outputs, results, strict=True):
                is_deep = result.depth > _MAX_DEPTH or (node.op is reshape and _is_tangled(result))
                if (value in shared and not node.op.is_view) or is_deep:
                    axes, index = loop_over(value.shape)
                    element = result(index)
                    is_needed = value in stored or not sharing.is_cheap(element, value.spec.size)
                    if is_deep or (is_needed and (node.op.element or element.op not in ("load", "guarded"))):
                        result = self._fill(value.shape, Loops(value.dtype, [Write(axes, index, element)]), order)
                known[value] = result
        return [known[value] for value in graph.outputs]

    def store(self, value: Lazy) -> Buffer:
        """A buffer that holds the value in row-major order: a new one, unless it is there already."""
        index = loop_over(value.shape)[1]
        element = value(index)
        if element.op == "load" and element.position == dims.offset(index, dims.row_major(value.shape)):
            buffer: Buffer = element.attr[0]
            if buffer.size == dims.product(value.shape):
                return buffer
        return self.copy(value)

    def copy(self, value: Lazy) -> Buffer:
        axes, index = loop_over(value.shape)
        buffer = self.new_buffer(dims.product(value.shape), value.dtype)
        self._write(buffer, dims.row_major(value.shape), Write(axes, index, value(index)))
        return buffer

    def claim(self, value: Lazy, fresh: bool = False) -> Buffer:
        """Like `store`, but the buffer is this block's own and is given out once, so the caller may say where it is."""
        buffer = self.copy(value) if fresh else self.store(value)
        if buffer not in self._unclaimed:
            buffer = self.copy(value)
        self._unclaimed.remove(buffer)
        return buffer

    def _write(self, buffer: Buffer, strides: Shape, write: Write) -> None:
        if write.combine and extent(write.over) == 0 and buffer.size != 0:
            write = Write(write.axes, write.index, neutral(write.combine, buffer.dtype))
        if extent(write.axes + write.over) != 0:
            offset = dims.offset(write.index, strides)
            combine = write.combine if write.over or write.update else None
            value = write.value + 0 if write.combine == "add" and not combine else write.value  # a sum is never -0.0
            self.steps.append(Stage(buffer, offset, write.axes, value, combine, write.over, write.update, self.line))

    def _fill(self, shape: Shape, loops: Loops, order: Sequence[int] | None, may_take_over: bool = False) -> Lazy:
        """A buffer filled by the loops, with its axes in `order`. It may be the one that they begin by copying."""
        writes = loops.writes
        if order is None or any(write.over or write.update for write in writes):
            order = range(len(shape))
        else:
            writes = [_in_order(write, order) for write in writes]
        steps = dims.row_major(tuple(shape[axis] for axis in order))
        strides = tuple(steps[place] for place in inverse_order(order))
        first = writes[0].value if may_take_over and writes[0].index == loop_over(shape)[1] else None
        if first is not None and first.op == "load" and first.position == dims.offset(writes[0].index, strides):
            buffer, writes = first.attr[0], writes[1:]
        else:
            buffer = self.new_buffer(dims.product(shape), loops.dtype)
        for write in writes:
            self._write(buffer, strides, write)
        return Lazy.loading(buffer, shape, strides)

    def _lower(
        self, node: Node, sources: list[Lazy], order: Sequence[int] | None, is_spent: bool, stored: set[Value]
    ) -> Sequence[Lazy]:
        op, attrs = node.op, node.attrs
        if op.name in control.LOWERINGS:
            return control.LOWERINGS[op.name](self, node, sources)
        for check in op.checks(*sources, **attrs) if op.checks else ():
            self._check(node, check)
        depth = 1 + max((source.depth for source in sources), default=0)
        if element := op.element:
            (out,) = node.outputs
            return [Lazy(out.shape, out.dtype, lambda index: element(index, *sources, **attrs), depth)]
        if op.loops:
            (out,), loops = node.outputs, op.loops(*sources, **attrs)
            if self.inlines and (inlined := inlining.inlined(loops, out.shape, out in stored)):
                return [Lazy(out.shape, out.dtype, inlined, depth + _INLINED_DEPTH)]
            raw, finish = self._fill(out.shape, loops, order, is_spent), loops.finish
            return [Lazy(out.shape, out.dtype, lambda index: finish(raw(index))) if finish else raw]
        if op.checks:
            return []
        inputs = tuple(map(self.store, sources))
        outputs = tuple(self.new_buffer(value.spec.size, value.dtype) for value in node.outputs)
        self.steps.append(LibraryCall(node, inputs, outputs))
        return [Lazy.loading(buffer, value.shape) for buffer, value in zip(outputs, node.outputs, strict=True)]

    def _check(self, node: Node, check: Check) -> None:
        if (check.axes, check.ok) not in self._checked:
            self._checked.add((check.axes, check.ok))
            failure = expr.select(check.witness.eq(PASSED), PASSED + 1, check.witness)
            witness = self.new_buffer(1, dtypes.int64)
            self._write(witness, (), Write((), (), expr.select(check.ok, PASSED, failure), "max", check.axes))
            self.steps.append(Raise(witness, check, node))


def _is_tangled(value: Lazy) -> bool:
    if value.depth < 4:
        return False
    positions = [part.position for part in expr.walk([value(loop_over(value.shape)[1])])]
    divisions = [sum(atom.varies and isinstance(atom, Quotient) for atom in dims.atoms(each)) for each in positions]
    return max(divisions) > _MAX_DIVISIONS


def _in_order(write: Write, order: Sequence[int]) -> Write:
    """The write with its loops nested as the result's axes are laid out."""
    axes = [var for axis in order for var in write.axes if var in dims.unknowns(write.index[axis])]
    return dataclasses.replace(write, axes=tuple(dict.fromkeys(axes)))

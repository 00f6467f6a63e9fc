"""Takes work out of scans: what nothing uses, and products of few rows that one product can do for all the trips."""

from collections import Counter
from typing import Any, NamedTuple

from plait.base import dims
from plait.base.dims import estimate
from plait.compiler.simplify import remove_dead_code
from plait.core.graph import Graph, Node, attr_key
from plait.core.op import Op
from plait.core.value import Value
from plait.primitives import creation, views
from plait.primitives.dot import dot

_FEW_ROWS = 16  # with more, a product is efficient as it is
_FEW_TERMS = 128  # with more, adding the product to a carry costs little beside making it
_LEAST_WEIGHTS = 1024  # elements; a smaller matrix costs nothing to read at every trip
_GROWTH = 4  # new sequences may take this many times the memory of those that the scan had


def lighten_scans(graph: Graph) -> Graph:
    if "algebra" in graph.disabled or not any(node.attrs and node.subgraphs for node in graph.nodes):
        return graph
    live, nodes = set(graph.outputs), list[Node]()
    for node in reversed(graph.nodes):
        if node.has_effect or not live.isdisjoint(node.outputs):
            node = Node(node.op, node.inputs, node.attrs_with(lighten_scans), node.outputs, node.line)
            for each in reversed(_Scan(node, graph, live).nodes() if node.op.name == "scan" else [node]):
                nodes.append(each)
                live.update(each.inputs)
    return graph.replace(nodes=reversed(nodes))


class _Carry(NamedTuple):
    initial: Value
    new: Value
    final: Value


class _Scan:
    """A scan that is being taken apart. The keys of `carries`, `sequences` and `constants` are the body's inputs."""

    def __init__(self, node: Node, outer: Graph, live: set[Value]) -> None:
        self.node, self.outer, body = node, outer, node.attrs["body"]
        first, last = node.attrs["carries"], node.attrs["carries"] + node.attrs["sequences"]
        carries = map(_Carry, node.inputs, body.outputs[:first], node.outputs)
        self.carries = dict(zip(body.inputs[:first], carries, strict=True))
        self.sequences = dict(zip(body.inputs[first:last], node.inputs[first:last], strict=True))
        self.constants = dict(zip(body.inputs[last:], node.inputs[last:], strict=True))
        stacks = zip(node.outputs[first:], body.outputs[first:], strict=True)
        self.stacks = {whole: item for whole, item in stacks if whole in live}
        self.body: Graph = body
        self.before: list[Node] = []
        self.after: list[Node] = []
        self.live = live
        self._prune()
        self.room = _GROWTH * sum(estimate(item.spec.size) for item in [*self.sequences, *self.stacks.values()])

    def nodes(self) -> list[Node]:
        for node in self.body.nodes:
            if node.op is dot and node.outputs[0].ndim == 2:
                self._move(node)
        for whole in [whole for whole, item in self.stacks.items() if item in self.sequences]:
            self._finish(self.before, whole, self.sequences[self.stacks.pop(whole)])
        self._prune()
        carries, line = self.carries.values(), self.node.line
        inputs = *[carry.initial for carry in carries], *self.sequences.values(), *self.constants.values()
        attrs = {**self.node.attrs, "body": self.body, "carries": len(carries), "sequences": len(self.sequences)}
        scan = Node(self.node.op, inputs, attrs, (*[carry.final for carry in carries], *self.stacks), line)
        return [*self.before, scan, *self.after]

    def _prune(self) -> None:
        """Keep the carries that are used after the scan, or that a result of use depends on."""
        needed = {old for old, carry in self.carries.items() if carry.final in self.live}
        nodes = [node for node in self.body.nodes if self.sequences.keys().isdisjoint(node.outputs)]
        while True:
            outputs = [*[carry.new for old, carry in self.carries.items() if old in needed], *self.stacks.values()]
            body = remove_dead_code(self.body.replace(nodes=nodes, outputs=outputs))
            self.uses = Counter([*outputs, *[value for node in body.nodes for value in node.inputs]])
            if needed >= (used := self.carries.keys() & self.uses.keys()):
                break
            needed |= used
        self.carries = {old: carry for old, carry in self.carries.items() if old in needed}
        self.sequences = {item: whole for item, whole in self.sequences.items() if item in self.uses}
        self.body = body.replace(inputs=[*self.carries, *self.sequences, *self.constants])

    def _move(self, node: Node) -> None:
        (a, b), (result,) = node.inputs, node.outputs
        if _suits(a.shape[0], _FEW_TERMS, b) and self._is_invariant(b):
            if _suits(a.shape[0], _FEW_ROWS, b) and self._sequence_of(a) is not None and self._reserve(result):
                self.sequences[result] = self._for_all_trips(self.before, node)
                return
            chain = self._views_of(result)
            whole = self._stack_of(chain[-1])
            if whole is not None and self.uses[chain[-1]] == 1 and all(self._is_reshape(each) for each in chain[1:]):
                if self._reserve(a):
                    del self.stacks[whole]
                    self._finish(self.after, whole, self._for_all_trips(self.after, node))
                return
        if _suits(a.shape[1], _FEW_TERMS, result) and not result.dtype.is_half:  # whose every addition would round
            self._sum_afterwards(node)

    def _for_all_trips(self, nodes: list[Node], node: Node) -> Value:
        (a, b), length = node.inputs, self.node.attrs["length"]
        tall = self._add(nodes, dot, self._rows(nodes, a), self._outside(b))
        return self._add(nodes, views.reshape, tall, shape=(length, *node.outputs[0].shape))

    def _sum_afterwards(self, node: Node) -> None:
        """A carry that starts at zero and only gains the product, as a weight's gradient does, is one long sum."""
        (a, b), chain = node.inputs, self._views_of(node.outputs[0])
        for old, carry in self.carries.items():
            total, start = self.body.makers.get(carry.new), self.outer.makers.get(carry.initial)
            if total and total.op.name == "add" and {*total.inputs} == {old, chain[-1]} and start and _is_zero(start):
                break
        else:
            return
        turn = self.body.makers.get(a)
        if not turn or turn.op is not views.transpose or turn.attrs["axes"] != (1, 0):
            return
        if any(self.uses[each] != 1 for each in (old, carry.new, chain[-1])) or not self._reserve(*turn.inputs, b):
            return
        del self.carries[old]
        first = self._add(self.after, views.transpose, self._rows(self.after, turn.inputs[0]), axes=(1, 0))
        result = self._add(self.after, dot, first, self._rows(self.after, b))
        for view in (self.body.makers[each] for each in chain[1:]):
            result = self._add(self.after, view.op, result, **view.attrs)
        self._finish(self.after, carry.final, result)

    def _reserve(self, *items: Value) -> bool:
        """Whether there is room for these to become sequences."""
        new = [item for item in items if self._whole_of(item) is None]
        if is_room := (size := sum(estimate(item.spec.size) for item in new)) <= self.room:
            self.room -= size
        return is_room

    def _rows(self, nodes: list[Node], item: Value) -> Value:
        """A matrix of the body, with the rows of all the trips."""
        length = self.node.attrs["length"]
        if (whole := self._whole_of(item)) is None:
            whole = Value(item.spec.with_shape((length, *item.shape)), self.node.inputs[0].handler)
            self.stacks[whole] = item
        self.uses[item] += 1
        return self._add(nodes, views.reshape, whole, shape=(length * item.shape[0], item.shape[1]))

    def _whole_of(self, item: Value) -> Value | None:
        return self._stack_of(item) if (whole := self._sequence_of(item)) is None else whole

    def _stack_of(self, item: Value) -> Value | None:
        return next((whole for whole, each in self.stacks.items() if each is item), None)

    def _sequence_of(self, item: Value) -> Value | None:
        while item not in self.sequences and self._is_reshape(item):
            item = self.body.makers[item].inputs[0]
        return self.sequences.get(item)

    def _is_reshape(self, value: Value) -> bool:
        return value in self.body.makers and self.body.makers[value].op is views.reshape

    def _views_of(self, value: Value) -> list[Value]:
        """The value, and each rearrangement that is the only use of the one before."""
        chain = [value]
        for node in self.body.nodes:
            if node.op in (views.reshape, views.transpose) and node.inputs[0] is chain[-1]:
                chain += node.outputs * (self.uses[chain[-1]] == 1)
        return chain

    def _is_invariant(self, value: Value) -> bool:
        while (maker := self.body.makers.get(value)) and maker.op.is_view and maker.inputs:
            value = maker.inputs[0]
        return value in self.constants

    def _outside(self, value: Value) -> Value:
        if value in self.constants:
            return self.constants[value]
        view = self.body.makers[value]
        return self._add(self.before, view.op, self._outside(view.inputs[0]), **view.attrs)

    def _add(self, nodes: list[Node], op: Op, *inputs: Value, **attrs: Any) -> Value:
        spec = op.infer(*[value.spec for value in inputs], **attrs)
        nodes.append(Node(op, inputs, attrs, (Value(spec, inputs[0].handler),), self.node.line))
        return nodes[-1].outputs[0]

    def _finish(self, nodes: list[Node], result: Value, value: Value) -> None:
        """Give one of the scan's old results."""
        nodes.append(Node(views.reshape, (value,), {"shape": result.shape}, (result,), self.node.line))


def _suits(rows: dims.Dim, most: int, weights: Value) -> bool:
    return dims.small_estimate(rows, 1) <= most and estimate(weights.spec.size) >= _LEAST_WEIGHTS


def _is_zero(node: Node) -> bool:
    return node.op is creation.full and attr_key(node.attrs["fill"]) in (0, attr_key(0.0))

"""Cuts a graph's derivative into a forward and a backward graph, and chooses what is saved between them."""

from collections.abc import Sequence
from typing import Any

from plait.array.families import HUGE_PRODUCT
from plait.base import dims
from plait.base.cache import Cache
from plait.base.errors import Unimplemented
from plait.core import dispatch, scope
from plait.core.graph import Graph, Node
from plait.core.trace import Trace
from plait.core.value import Value
from plait.primitives.dot import dot
from plait.transforms.rules import Flags, Tangents, chosen, derived, is_seen, placed, present
from plait.transforms.sums import accumulating

_SHALLOW = 256


class _Joint:
    """One trace of a graph under a tape, and then of the way back from some of its outputs."""

    def __init__(self, graph: Graph, wanted: Flags, arriving: Flags | None) -> None:
        from plait.transforms.tape import Tape  # which records a graph by splitting it

        tracer = Trace(records_lines=False)
        self.inputs = [tracer.placeholder(value.spec) for value in graph.inputs]
        self.is_stuck = False
        with tracer.active():
            tape = Tape()
            watched = [tape.watch(value) if flag else value for value, flag in zip(self.inputs, wanted, strict=True)]
            results = graph.replay(watched)
            self.outputs, self.forward = [tracer.own(tape.unwrap(value)) for value in results], list(tracer.nodes)
            self.arriving = arriving or tuple(value.handler is tape for value in results)
            self.cotangents = [tracer.placeholder(value.spec) for value in chosen(results, self.arriving)]
            try:
                found = tape.pull_back(tape.close(), chosen(results, self.arriving), self.cotangents, watched)
            except Unimplemented:
                if arriving:
                    raise
                found, self.is_stuck = [None] * len(watched), True  # no cotangent may ever come that way
            self.used = present(found)
            self.graph = tracer.finish(self.inputs, [value for value in found if value is not None])[0]
        self.values = [*self.inputs, *[value for node in self.forward for value in node.outputs]]

    def way_back(self, at_hand: set[Value]) -> tuple[list[Node], set[Value]]:
        """The nodes that give the cotangents from the values at hand, and all that they use."""
        needed, nodes = set(self.graph.outputs), []
        for number, node in reversed(list(enumerate(self.graph.nodes))):
            if (number >= len(self.forward) and node.has_effect) or not (needed & set(node.outputs)) <= at_hand:
                nodes.append(node)
                needed.update(node.inputs)
        return nodes[::-1], needed


def _is_excerpt(node: Node) -> bool:
    """Whether it picks so little from its operand that saving the result is far cheaper than saving that."""
    sizes = [dims.estimate(value.spec.size) for value in (*node.inputs[:1], *node.outputs)]
    return len(sizes) == 2 and sizes[0] >= 16 * sizes[1]


def _is_wide(node: Node) -> bool:
    """Whether it is a shallow product with a huge result, such as attention's scores, which is cheaper made again."""
    if node.op is not dot or dims.estimate(node.inputs[0].shape[-1]) > _SHALLOW:
        return False
    size, *operands = (dims.estimate(value.spec.size) for value in (*node.outputs, *node.inputs))
    return size >= max(HUGE_PRODUCT, 4 * sum(operands))


class Split:
    """A graph as a `forward` graph with more outputs at the end, and backward graphs that take the `kept` values.

    Only results that fill a buffer anyway are saved. Views, elementwise work and wide products are done again. In a
    loop's body, so is all that depends on none of the first `varying` inputs, which would be saved at each trip.
    """

    def __init__(self, graph: Graph, wanted: Flags, varying: int | None = None) -> None:
        joint = _Joint(graph, wanted, None)
        inputs, outputs, changing = joint.inputs, joint.outputs, set(joint.inputs[:varying])
        stored: list[Value] = []
        for node in joint.forward:
            if varying is None or not changing.isdisjoint(node.inputs) or is_seen([node]):
                changing.update(node.outputs)
                is_excerpt = varying is not None and _is_excerpt(node)
                stored += () if (node.op.element and not is_excerpt) or _is_wide(node) else node.outputs
        at_hand = {*inputs, *stored, *changing.intersection(outputs)}
        needed = at_hand if joint.is_stuck else at_hand & joint.way_back(at_hand)[1]
        if varying is None:  # called by itself, a backward graph reads its symbols off its inputs
            needed.update(value for value in inputs if not value.spec.is_static)
        outputs = [*outputs, *[value for value in stored if value in needed and value not in outputs]]
        places = {value: n for n, value in reversed(list(enumerate(inputs + outputs))) if value in needed}
        self.forward = Graph(tuple(inputs), tuple(joint.forward), tuple(outputs), graph.name)
        self.kept = list(places.values())
        """Positions among the inputs and then the outputs of `forward`."""
        self.reached = joint.arriving if joint.is_stuck or any(joint.used) else (False,) * len(graph.outputs)
        """Which of the graph's outputs depend on the wanted inputs."""
        self.places = [n for n, flag in enumerate(self.reached) if flag]
        numbers = {value: n for n, value in enumerate(joint.values)}
        # A copy of the graph, which holds this object and must not be kept alive by it.
        self._graph, self._wanted, self._numbers = graph.replace(), wanted, [numbers[value] for value in places]
        self._backward: Cache[Flags, tuple[Graph, Flags]] = Cache(64)
        self._usual: Graph | None = None
        """From the cotangents of all the reached outputs to those of all the wanted inputs."""
        if not joint.is_stuck:
            back, used = self._backward.put(joint.arriving, self._cut(joint))
            self._usual = back if used == wanted else None

    def _cut(self, joint: _Joint) -> tuple[Graph, Flags]:
        saved = [joint.values[number] for number in self._numbers]
        nodes, name = joint.way_back(set(saved))[0], f"backward({self._graph.name})"
        return Graph((*saved, *joint.cotangents), tuple(nodes), joint.graph.outputs, name), joint.used

    def backward(self, arriving: Flags) -> tuple[Graph, Flags]:
        """For cotangents of these outputs alone: the graph, and the inputs whose cotangents it gives.

        Zeros would not do for the others, since a product makes NaN of a zero and an infinity.
        """
        arriving = tuple([a and b for a, b in zip(arriving, self.reached, strict=True)])
        if (found := self._backward.get(arriving)) is None:
            with scope.changed(device=None):
                found = self._backward.put(arriving, self._cut(_Joint(self._graph, self._wanted, arriving)))
        return found

    def step_back(self, saved: list[Value], cotangents: list[Any]) -> Tangents:
        """`pull`, from the reached outputs alone to the wanted inputs alone."""
        if self._usual is not None and None not in cotangents:
            return dispatch.call(self._usual, saved + cotangents)
        return chosen(self.pull(saved, placed(cotangents, self.reached)), self._wanted)

    def pull(self, saved: Sequence[Value], cotangents: Tangents, totals: Tangents = ()) -> Tangents:
        """The inputs' cotangents, each added to its total if it has one."""
        graph, used = self.backward(present(cotangents))
        given = [ct for ct, flag in zip(cotangents, self.reached, strict=True) if flag and ct is not None]
        totals = totals or [None] * len(used)
        if sums := [total for total in chosen(totals, used) if total is not None]:
            graph = derived(graph, accumulating, present(chosen(totals, used)))
        found = iter(dispatch.call(graph, [*saved, *given, *sums]))
        return [next(found) if flag else total for total, flag in zip(totals, used, strict=True)]

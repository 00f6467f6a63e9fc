"""Walks a graph, and the graphs inside its branches and loops."""

from collections.abc import Sequence
from typing import Any

from plait.array.promotion import broadcast_shapes
from plait.base import dtypes
from plait.base.dims import Dim, Poly, Shape
from plait.base.errors import Unimplemented
from plait.core.graph import Graph, Node
from plait.core.spec import Spec
from plait.core.value import Value
from plait.formats.onnx.export import elementwise, structure
from plait.formats.onnx.export.builder import Builder, Wire, carrier
from plait.primitives.creation import scalar_array

_TRIP, _FLAG = Spec((), dtypes.int64), Spec((), dtypes.bool_)


class Writer:
    """Gathers what it cannot write, so that one error can list it."""

    def __init__(self, builder: Builder) -> None:
        self.b, self.missing = builder, dict[str, None]()

    def write(self, graph: Graph, inputs: Sequence[Wire]) -> list[Wire]:
        # ONNX's operators broadcast, so a value may be held in a smaller shape until something needs all of it.
        held: dict[Value, tuple[Wire, Shape]] = {
            x: (wire, x.shape) for x, wire in zip(graph.inputs, inputs, strict=True)
        }

        def whole(value: Value) -> Wire:
            wire, shape = held[value]
            return wire if shape == value.shape else self.b.expand(wire, value.shape)

        for node in graph.nodes:
            try:
                results = self._small(node, [held[x] for x in node.inputs])
                if results is None:
                    wires = self._whole(node, list(map(whole, node.inputs)))
                    results = [(wire, out.shape) for wire, out in zip(wires, node.outputs, strict=True)]
            except Unimplemented as error:
                self.missing[str(error)] = None
                results = [(self.b.fresh(out.dtype), out.shape) for out in node.outputs]
            held.update(zip(node.outputs, results, strict=True))
        return list(map(whole, graph.outputs))

    def _small(self, node: Node, inputs: list[tuple[Wire, Shape]]) -> list[tuple[Wire, Shape]] | None:
        b, name, wires = self.b, node.op.name, [wire for wire, _ in inputs]
        if name == "broadcast":
            return inputs
        if name == "full":
            fill, dtype = node.attrs["fill"], node.attrs["dtype"]
            if isinstance(fill, Poly):
                return [(b.carried(b.number(fill, dtypes.int64), dtype), ())]
            return [(b.number(scalar_array(fill, dtype).item(), carrier(dtype)), ())]
        if result := elementwise.written(b, node, wires):
            return [(b.carried(result, node.outputs[0].dtype), broadcast_shapes(*[shape for _, shape in inputs]))]
        if name == "place" and not inputs[0][1] and set(node.attrs["steps"]) == {1}:
            part = wires[1] if inputs[1][1] == node.inputs[1].shape else b.expand(wires[1], node.inputs[1].shape)
            return [(structure.pad(b, node, wires[0], part), node.outputs[0].shape)]
        return None

    def _whole(self, node: Node, wires: list[Wire]) -> Sequence[Wire]:
        match name := node.op.name:
            case "cond":
                return self._branch(node, *wires)
            case "while_loop":
                return self._while(wires, **node.attrs)
            case "scan":
                return self._scan(node, wires, **node.attrs)
            case "custom_vjp":
                return self.write(node.attrs["primal"], wires)
        if name not in structure.RULES:
            raise Unimplemented(name)
        result = structure.RULES[name](self.b, node, *wires, **node.attrs)
        is_computed = name.startswith(("reduce", "cumulative")) or name in ("dot", "fold", "scatter")
        return [] if result is None else [self.b.carried(result, node.outputs[0].dtype) if is_computed else result]

    def _results(self, graph: Graph, inputs: Sequence[Wire]) -> list[tuple[Wire, Spec]]:
        return list(zip(self.write(graph, inputs), [value.spec for value in graph.outputs], strict=True))

    def _branch(self, node: Node, flag: Wire, *operands: Wire) -> list[Wire]:
        def arm(graph: Graph) -> Any:
            return self.b.graph([], lambda: [*self._results(graph, operands), (flag, _FLAG)])  # ONNX wants a result

        if_false, if_true = map(arm, node.attrs["branches"])
        kinds = [*[carrier(out.dtype) for out in node.outputs], dtypes.bool_]
        return self.b.several("If", [flag], kinds, then_branch=if_true, else_branch=if_false)[:-1]

    def _while(self, wires: list[Wire], body: Graph) -> list[Wire]:
        count = len(body.outputs)

        def trip(number: Wire, flag: Wire, *carries: Wire) -> list[tuple[Wire, Spec]]:
            results = self._results(body, [*carries, *wires[count:]])
            return [results[0], *results]

        inner = self.b.graph([_TRIP, _FLAG, *[value.spec for value in body.outputs]], trip)
        return self.b.several("Loop", [None, wires[0], *wires[:count]], [x.dtype for x in wires[:count]], body=inner)

    def _scan(
        self, node: Node, wires: list[Wire], body: Graph, carries: int, sequences: int, length: Dim, reverse: bool
    ) -> list[Wire]:
        b, end = self.b, carries + sequences

        def trip(number: Wire, flag: Wire, *state: Wire) -> list[tuple[Wire, Spec]]:
            place = b("Sub", length - 1, number) if reverse else number
            items = [b("Gather", x, place) for x in wires[carries:end]]
            return [(flag, _FLAG), (state[0], _FLAG), *self._results(body, [*state[1:], *items, *wires[end:]])]

        # The first carry is there because ONNX wants a result, and a body may only check.
        inner, true = (
            b.graph([_TRIP, _FLAG, _FLAG, *[x.spec for x in body.outputs[:carries]]], trip),
            b.number(True, dtypes.bool_),
        )
        kinds = [dtypes.bool_, *[carrier(out.dtype) for out in node.outputs]]
        results = b.several("Loop", [length, true, true, *wires[:carries]], kinds, body=inner)[1:]
        for n, out in list(enumerate(node.outputs))[carries:]:
            results[n] = b.reshape(results[n], out.shape)  # with no trips, a runtime cannot know it
            if reverse:
                results[n] = structure.sliced(b, results[n], (length,), (length - 1,), (-1,), (length,))
        return results

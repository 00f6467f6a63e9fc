"""From the nodes of a GraphDef and its library of functions to routines, with all that is unsupported found at once."""

import graphlib
import heapq
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from plait.base.errors import DataLoss, ResourceExhausted, Unimplemented
from plait.formats.tensorflow import tensors
from plait.formats.tensorflow.ops import OPERATORS
from plait.formats.tensorflow.ops.registry import Operator, is_ignored
from plait.formats.tensorflow.routine import Ref, Routine, Step

MAX_NODES = 1_000_000
MAX_DEPTH = 32
VARIABLES = frozenset({"VarHandleOp", "VariableV2", "Variable"})

_HINTS = dict.fromkeys(["Switch", "Merge"], "of TensorFlow 1's control flow; freeze with lower_control_flow=False")
_HINTS |= dict.fromkeys(VARIABLES, "a variable with no saved value; load the SavedModel, or freeze the graph")
_HINTS |= {"Placeholder": "one that is not among the inputs"}


class Nodes(dict[str, Any]):
    """The NodeDefs of a graph or a function, by name."""

    def __init__(self, nodes: Sequence[Any]) -> None:
        if len(nodes) > MAX_NODES:
            raise ResourceExhausted(f"it has {len(nodes):,} nodes, and the limit is {MAX_NODES:,}")
        super().__init__((node.name, node) for node in nodes)
        if len(self) < len(nodes):
            raise DataLoss("two of its nodes have one name")

    def __missing__(self, name: str) -> Any:
        raise DataLoss(f"it refers to a node {name!r:.200}, but has none by that name")

    def ref(self, text: str) -> Ref:
        """From `node` or `node:1`, or in a function `node:values:0`."""
        name, *parts = text.split(":")
        if len(parts) > 2 or (parts and not (parts[-1].isdecimal() and len(parts[-1]) < 10)):
            raise DataLoss(f"{text!r:.200} is not the name of a tensor")
        names = OPERATORS[self[name].op].outputs if len(parts) == 2 and self[name].op in OPERATORS else ()
        if names and parts[0] not in names:
            raise DataLoss(f"there is no tensor {text!r:.200}")
        return Ref(name, (names.index(parts[0]) if names else 0) + (int(parts[-1]) if parts else 0))

    def inputs(self, name: str) -> list[Ref]:
        return [self.ref(text) for text in self[name].input if not text.startswith("^")]

    def upstream(self, roots: Iterable[str], given: Iterable[str] = ()) -> dict[str, list[str]]:
        """The roots and all that they wait for, short of the given nodes, each with those that it waits for."""
        found: dict[str, list[str]] = {}
        pending, stops = list(roots), set(given)
        while pending:
            if (name := pending.pop()) not in found and name not in stops:
                found[name] = [text.removeprefix("^").partition(":")[0] for text in self[name].input]
                pending += found[name]
        return found

    def in_order(self, waits: Mapping[str, Sequence[str]]) -> list[str]:
        """As near to the file's order as can run, since that is the order in which the model was written."""
        places = {name: n for n, name in enumerate(self)}
        sorter = graphlib.TopologicalSorter(waits)
        try:
            sorter.prepare()
        except graphlib.CycleError as error:
            raise DataLoss(f"its nodes form a cycle, through {error.args[1][0]!r:.200}") from None
        order: list[str] = []
        ready: list[tuple[int, str]] = []
        while sorter.is_active():
            for name in sorter.get_ready():
                heapq.heappush(ready, (places.get(name, -1), name))
            order.append(heapq.heappop(ready)[1])
            sorter.done(order[-1])
        return order


class Library:
    """Builds routines. None may run until `require_supported` has passed."""

    def __init__(self, graph: Any) -> None:
        self.functions = {function.signature.name: function for function in graph.library.function}
        self._routines: dict[str, Routine] = {}
        self._active: list[str] = []
        self._unsupported: set[str] = set()

    def require_supported(self) -> None:
        if self._unsupported:
            raise Unimplemented(f"Plait does not support {'; '.join(sorted(self._unsupported))}")

    def routine(self, nodes: Nodes, arguments: Sequence[Ref], results: Sequence[Ref], roots: Iterable[str]) -> Routine:
        waits = nodes.upstream([*[ref.node for ref in results if ref not in arguments], *roots], _names(arguments))
        steps = {name: step for name in waits if (step := self._step(nodes, name))}
        order = [] if self._unsupported else nodes.in_order(waits)
        routine = Routine(arguments, [steps[name] for name in order if name in steps], results)
        if routine.size > MAX_NODES:
            raise ResourceExhausted(f"with its functions inlined, it has more than the limit of {MAX_NODES:,} nodes")
        return routine

    def _function(self, name: str) -> Routine:
        if name in self._active:
            raise Unimplemented(f"the function {name!r:.200} calls itself")
        if name not in self._routines and len(self._active) < MAX_DEPTH:
            self._active.append(name)
            try:
                self._routines[name] = self._build_function(name)
            finally:
                self._active.pop()
        if name not in self._routines or len(self._active) + self._routines[name].depth >= MAX_DEPTH:
            raise ResourceExhausted(f"its functions are nested deeper than the limit of {MAX_DEPTH}")
        return self._routines[name]

    def _build_function(self, name: str) -> Routine:
        if (function := self.functions.get(name)) is None:
            raise DataLoss(f"it calls a function {name!r:.200}, but has none by that name")
        signature, nodes = function.signature, Nodes(function.node_def)
        if any(arg.number_attr or arg.type_list_attr for arg in [*signature.input_arg, *signature.output_arg]):
            raise Unimplemented(f"the function {name!r:.200} takes or gives lists")
        results = [nodes.ref(function.ret.get(arg.name, "")) for arg in signature.output_arg]
        effects = [node.name for node in nodes.values() if node.op in OPERATORS and OPERATORS[node.op].has_effect]
        roots = [*sorted(function.control_ret.values()), *effects]
        return self.routine(nodes, [Ref(arg.name) for arg in signature.input_arg], results, roots)

    def _step(self, nodes: Nodes, name: str) -> Step | None:
        node, attributes = nodes[name], {}
        if node.op in self.functions:
            operator, attributes["f"] = OPERATORS["PartitionedCall"], self._function(node.op)
        elif node.op in OPERATORS:
            operator = OPERATORS[node.op]
            attributes = self._attributes(node, operator)
        else:
            hint = f" ({_HINTS[node.op]})" if node.op in _HINTS else ""
            self._unsupported.add(f"the op {node.op!r:.100}{hint}")
            return None
        if not operator.takes(len(inputs := nodes.inputs(name))):
            raise DataLoss(f"the {node.op!r:.100} node {name!r:.200} cannot have {len(inputs)} inputs")
        held = [item for value in attributes.values() for item in (value if isinstance(value, tuple) else [value])]
        calls = [item for item in held if isinstance(item, Routine)]
        has_effect = operator.has_effect or any(routine.has_effect for routine in calls)
        return Step(name, node.op, inputs, attributes, operator, calls, has_effect)

    def _attributes(self, node: Any, operator: Operator) -> dict[str, Any]:
        if missing := operator.required - set(node.attr):
            raise DataLoss(f"the {node.op} node {node.name!r:.200} lacks the attribute {min(missing)}")
        attributes = {}
        for key in sorted(node.attr):
            try:
                if key in operator.attributes:
                    attributes[key] = operator.checked(key, self._decoded(node.attr[key]))
                elif not is_ignored(key):
                    raise Unimplemented("Plait does not know it")
            except Unimplemented as error:
                self._unsupported.add(f"the attribute {key!r:.100} of {node.op} ({error})")
        try:
            operator.vet(**attributes)
        except Unimplemented as error:
            self._unsupported.add(f"{node.op} with {error}")
        return attributes

    def _decoded(self, value: Any) -> Any:
        kind = value.WhichOneof("value")
        if kind == "list":
            return [self._item(field.name, item) for field, items in value.list.ListFields() for item in items]
        return self._item(kind, getattr(value, kind)) if kind else []

    def _item(self, kind: str, item: Any) -> Any:
        match kind:
            case "s":
                return item.decode(errors="replace")
            case "type":
                return tensors.dtype_of(item)
            case "shape":
                return tensors.partial_shape(item)
            case "tensor":
                return tensors.constant(item)
            case "func":
                return self._function(item.name)
            case "placeholder":
                raise Unimplemented("its value is left to the function's caller")
        return item


def _names(refs: Iterable[Ref]) -> list[str]:
    return [ref.node for ref in refs]

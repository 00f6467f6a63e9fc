"""A GraphDef whose weights are constants."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from plait.array.variable import Variable
from plait.base.errors import DataLoss, InvalidArgument
from plait.formats.model import Model
from plait.formats.tensorflow import signature, tensors
from plait.formats.tensorflow.graphs import Nodes
from plait.formats.tensorflow.ops.creation import materialized
from plait.formats.tensorflow.routine import Ref

Names = str | Sequence[str] | None


def load(graph: Any, inputs: Names = None, outputs: Names = None, variables: Names = ()) -> Model:
    nodes = Nodes(graph.node)
    if not nodes:
        raise DataLoss("it has no nodes")
    results = _refs(nodes, _ends(nodes) if outputs is None else outputs)
    if inputs is None:
        needed = nodes.upstream(ref.node for ref in results.values())
        inputs = [name for name, node in nodes.items() if node.op == "Placeholder" and name in needed]
    fed = _refs(nodes, inputs)
    specs = signature.input_specs({name: _type_of(nodes[ref.node]) for name, ref in fed.items()})

    def variable(name: str) -> Variable:
        return Variable(materialized(tensors.constant(nodes[name].attr["value"].tensor)))

    return signature.model(graph, nodes, fed, specs, results, _constants(nodes, variables), variable)


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _refs(nodes: Nodes, names: Names) -> dict[str, Ref]:
    for name in (listed := _listed(names)):
        if not isinstance(name, str) or name.partition(":")[0] not in nodes:
            raise InvalidArgument(f"the graph has no tensor {name!r:.200}")
    return {name.removesuffix(":0"): nodes.ref(name) for name in listed}


def _ends(nodes: Nodes) -> list[str]:
    """The nodes that compute something which nothing else uses."""
    used = {text.removeprefix("^").partition(":")[0] for node in nodes.values() for text in node.input}
    ends = [name for name, node in nodes.items() if name not in used and nodes.inputs(name) and node.op != "Assert"]
    if not ends:
        raise InvalidArgument("its nodes form a cycle, or compute nothing, so it has no outputs")
    return ends


def _type_of(node: Any) -> tuple[int, Any]:
    if node.op.startswith("Placeholder"):
        return node.attr["dtype"].type, node.attr["shape"].shape if "shape" in node.attr else None
    raise InvalidArgument(f"an input must be a placeholder, but {node.name!r:.200} is a {node.op!r:.100}")


def _constants(nodes: Nodes, patterns: Names) -> list[str]:
    names = [name for name, node in nodes.items() if node.op == "Const"]
    found = {pattern: [name for name in names if fnmatchcase(name, pattern)] for pattern in _listed(patterns)}
    if unmatched := [pattern for pattern, matches in found.items() if not matches]:
        raise InvalidArgument(f"no constant's name matches {unmatched[0]!r}")
    return list(dict.fromkeys(name for matches in found.values() for name in matches))

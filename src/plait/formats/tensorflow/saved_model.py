"""A SavedModel: a graph, signatures that name its inputs and outputs, and a checkpoint of its variables."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from plait.array.variable import Variable
from plait.base.errors import DataLoss, InvalidArgument, NotFound, ResourceExhausted, Unimplemented
from plait.core import context, scope
from plait.formats.model import Model, variable_of
from plait.formats.tensorflow import messages, signature, tensors
from plait.formats.tensorflow.bundle import OBJECT_GRAPH, Bundle
from plait.formats.tensorflow.graphs import MAX_DEPTH, MAX_NODES, VARIABLES, Nodes
from plait.formats.tensorflow.routine import Ref

FILES = ("saved_model.pb", "saved_model.pbtxt")

_INITIALIZER = "__saved_model_init_op"


def load(path: str, name: str | None, tags: str | Sequence[str] | None) -> Model:
    """`path` is that of the protobuf file."""
    meta = _meta_graph(messages.read(messages.SavedModel, path), tags)
    chosen, nodes = _signature(meta, name), Nodes(meta.graph_def.node)
    inputs, outputs = _refs(nodes, chosen.inputs), _refs(nodes, chosen.outputs)
    specs = signature.input_specs({key: (chosen.inputs[key].dtype, chosen.inputs[key].tensor_shape) for key in inputs})
    keys = dict(_Assignments(meta.graph_def).below(nodes, [meta.saver_def.restore_op_name]))
    keys |= dict.fromkeys(dict(_Assignments(meta.graph_def).below(nodes, _initializers(meta))))
    prefix = os.path.join(os.path.dirname(path), "variables", "variables")

    @cache
    def opened() -> tuple[Bundle, set[str]]:
        bundle = Bundle(prefix, beside=path)
        return bundle, _trainable(meta, bundle, keys)

    def variable(node: str) -> Variable:
        if (key := keys.get(node)) is None:
            raise Unimplemented(f"the variable {node!r:.200} does not take its value, whole, from the checkpoint")
        bundle, trainable = opened()
        if key not in bundle:
            raise DataLoss(f"its checkpoint lacks {key!r:.200}")
        value = variable_of(scope.current().device or context.default_device(), bundle.read(key), key in trainable)
        if value.dtype is not tensors.dtype_of(nodes[node].attr["dtype"].type):
            raise DataLoss(f"its checkpoint has {node!r:.200} in another dtype")
        return value

    stored = [name for name, node in nodes.items() if node.op in VARIABLES]
    return signature.model(meta.graph_def, nodes, inputs, specs, outputs, stored, variable)


def _meta_graph(saved: Any, tags: str | Sequence[str] | None) -> Any:
    if not saved.meta_graphs:
        raise DataLoss("it has no graph")
    wanted = {"serve"} if tags is None else {tags} if isinstance(tags, str) else set(tags)
    for meta in saved.meta_graphs:
        if set(meta.meta_info_def.tags) == wanted or (tags is None and len(saved.meta_graphs) == 1):
            return meta
    offered = [list(meta.meta_info_def.tags) for meta in saved.meta_graphs]
    raise NotFound(f"it has no graph with the tags {sorted(wanted)}; pass tags= with one of {offered!r:.500}")


def _signature(meta: Any, name: str | None) -> Any:
    offered = sorted(key for key in meta.signature_def if not key.startswith("__saved_model_"))
    if not offered:
        raise InvalidArgument("it was saved with no signature; export it again with one")
    name = name or (offered[0] if len(offered) == 1 else "serving_default")
    if name not in offered:
        raise NotFound(f"it has no signature {name!r}; pass signature= with one of {offered!r:.500}")
    return meta.signature_def[name]


def _refs(nodes: Nodes, infos: Mapping[str, Any]) -> dict[str, Ref]:
    if others := sorted(key for key, info in infos.items() if info.WhichOneof("encoding") != "name"):
        raise Unimplemented(f"Plait does not support sparse or ragged tensors, as in {others!r:.500}")
    return {key: nodes.ref(infos[key].name) for key in sorted(infos)}


def _initializers(meta: Any) -> list[str]:
    """The nodes that TensorFlow runs once it has restored the variables."""
    names = [info.name for info in meta.signature_def[_INITIALIZER].outputs.values()]
    for collection in ("saved_model_main_op", "legacy_init_op"):
        names += meta.collection_def[collection].node_list.value
    return names


def _trainable(meta: Any, bundle: Bundle, keys: Mapping[str, str | None]) -> set[str]:
    """By key in the checkpoint. TensorFlow 2 marks them in its graph of objects, and TensorFlow 1 lists them."""
    listed = meta.collection_def["trainable_variables"].bytes_list.value
    found = {keys.get(messages.parse(messages.VariableDef, each).variable_name.partition(":")[0]) for each in listed}
    if OBJECT_GRAPH in bundle:
        text = bundle.read(OBJECT_GRAPH)
        if text.dtype != object or text.shape:
            raise DataLoss("its checkpoint's graph of objects is not a string")
        objects = messages.parse(messages.ObjectGraph, text.item()).nodes
        for saved, tracked in zip(meta.object_graph_def.nodes, objects, strict=False):
            found.update(attribute.checkpoint_key for attribute in tracked.attributes if saved.variable.trainable)
    return set(filter(None, found))


class _Assignments:
    """Reads, without running them, which variables some nodes assign, and from which key of the checkpoint."""

    def __init__(self, graph: Any) -> None:
        self._functions = {function.signature.name: function for function in graph.library.function}
        self._budget = 4 * MAX_NODES

    def below(
        self, nodes: Nodes, roots: Sequence[str], handles: Mapping[str, str] | None = None, depth: int = 0
    ) -> Iterator[tuple[str, str | None]]:
        """`handles` gives the variable that each argument of a function stands for."""
        handles = handles or {}
        for name in nodes.upstream([root.partition(":")[0] for root in roots if root], handles):
            self._spend(1)
            node, inputs = nodes[name], nodes.inputs(name)
            if node.op.startswith("Assign") and len(inputs) == 2:
                target, value = (self._source(nodes, ref) for ref in inputs)
                yield handles.get(target.node, target.node), self._key(nodes, value)
            elif node.op.endswith("PartitionedCall") and (function := self._functions.get(node.attr["f"].func.name)):
                if depth >= MAX_DEPTH:
                    raise ResourceExhausted(f"its functions are nested deeper than the limit of {MAX_DEPTH}")
                outer = [self._source(nodes, ref).node for ref in inputs]
                pairs = zip(function.signature.input_arg, outer, strict=False)
                inner = Nodes(function.node_def)
                yield from self.below(inner, list(inner), {a.name: handles.get(b, b) for a, b in pairs}, depth + 1)

    def _spend(self, steps: int) -> None:
        self._budget -= steps
        if self._budget < 0:
            raise ResourceExhausted("the nodes that restore its variables form a cycle, or are too many")

    def _source(self, nodes: Nodes, ref: Ref) -> Ref:
        seen = set()
        while ref.node in nodes and nodes[ref.node].op == "Identity" and (inputs := nodes.inputs(ref.node)):
            if ref in seen:
                raise DataLoss(f"its nodes form a cycle, through {ref.node!r:.200}")
            self._spend(1)
            seen.add(ref)
            ref = inputs[0]
        return ref

    def _key(self, nodes: Nodes, value: Ref) -> str | None:
        if value.node not in nodes or nodes[value.node].op != "RestoreV2":
            return None
        lists = [
            nodes[self._source(nodes, ref).node].attr["value"].tensor.string_val for ref in nodes.inputs(value.node)[1:]
        ]
        found = [texts[min(value.output, len(texts) - 1)] if texts else b"" for texts in lists]
        is_whole = len(found) == 2 and not found[1]
        return found[0].decode(errors="surrogateescape") if is_whole else None

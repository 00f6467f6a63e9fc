"""From protobuf messages to bodies, with every check that needs no tensors."""

import graphlib
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, defs, helper

from plait.base.cache import Cache
from plait.base.dtypes import DType
from plait.base.errors import DataLoss, InvalidArgument, ResourceExhausted, Unimplemented
from plait.core.graph import MAX_NODES
from plait.formats.onnx import schemas, tensors
from plait.formats.onnx.body import Action, Body, Node, in_order
from plait.formats.onnx.operators import NEWEST_OPSET, OPERATORS, Operator, without_none
from plait.formats.symbolic.values import Known, Value, tensor
from plait.transforms.control.public import MAX_DEPTH

Attributes = Mapping[str, AttributeProto]
FunctionKey = tuple[str, str, str]


def opsets_of(proto: onnx.ModelProto | FunctionProto) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in proto.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _key(node: NodeProto) -> FunctionKey:
    return _domain(node.domain), node.op_type, node.overload


def _nested(nodes: Iterable[NodeProto], depth: int = 1) -> Iterator[tuple[NodeProto, int]]:
    for node in nodes:
        yield node, depth
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from _nested(attribute.g.node, depth + 1)


@dataclass(frozen=True)
class _Place:
    """What surrounds a node: the opsets in force, and the attributes of the function that it is in."""

    opsets: dict[str, int]
    attributes: Attributes = field(default_factory=dict)
    depth: int = 0

    def inner(self, opsets: Mapping[str, int] = {}, attributes: Attributes | None = None) -> "_Place":
        if self.depth >= MAX_DEPTH:
            raise ResourceExhausted(f"graphs and functions may be nested {MAX_DEPTH} deep")
        return _Place({**self.opsets, **opsets}, self.attributes if attributes is None else attributes, self.depth + 1)


class Parser:
    """Gathers all that is unsupported, so that one error can list it."""

    def __init__(self, reader: tensors.Reader, functions: Sequence[FunctionProto] = ()) -> None:
        self.reader, self.missing, self.count = reader, dict[str, None](), 0
        self.functions = {(_domain(f.domain), f.name, f.overload): f for f in functions}

    def model(self, model: onnx.ModelProto) -> Body:
        self._require_bounded(model.graph)
        body = self._graph(model.graph, _Place(opsets_of(model)))
        if body.free and not self.missing:
            raise InvalidArgument(f"the graph uses {body.free[0]!r}, which nothing defines")
        return body

    def require_support(self) -> None:
        if self.missing:
            raise Unimplemented(f"Plait does not support {'; '.join(self.missing)}")

    def lacks(self, what: object) -> None:
        self.missing[str(what)] = None

    def _require_bounded(self, graph: GraphProto) -> None:
        """Calls are expanded, so a few small functions could stand for any number of nodes."""
        calls = {key: [_key(node) for node, _ in _nested(f.node)] for key, f in self.functions.items()}
        counts: dict[FunctionKey, int] = {}
        try:
            for key in graphlib.TopologicalSorter(calls).static_order() if calls else ():
                counts[key] = min(MAX_NODES, 1 + sum(counts[called] for called in calls.get(key, ())))
        except graphlib.CycleError as error:
            raise InvalidArgument(f"the function {error.args[1][0][1]!r} calls itself") from None
        if (
            sum(counts.get(_key(node), 1) for node, _ in _nested(graph.node)) if calls else len(graph.node)
        ) >= MAX_NODES:
            raise ResourceExhausted(f"a graph may hold {MAX_NODES:,} nodes, with those of the functions that it calls")

    def _graph(self, graph: GraphProto, place: _Place) -> Body:
        stored: dict[str, Known] = {}
        # A narrow weight that is only dequantized may as well be kept in a wider type.
        exact = {name for node in graph.node if node.op_type != "DequantizeLinear" for name in node.input}
        widened = {name for node in graph.node for name in node.input} - exact - {out.name for out in graph.output}
        for proto in graph.initializer:
            try:
                is_widened = proto.name in widened
                stored[proto.name] = (
                    Known(self.reader.dense(proto, is_widened))
                    if place.depth
                    else self.reader.deferred(proto, is_widened)
                )
            except Unimplemented as error:
                self.lacks(error)
        for sparse in graph.sparse_initializer:
            stored[sparse.values.name] = Known(self.reader.sparse(sparse))
        inputs = [value.name for value in graph.input if place.depth or value.name not in stored]
        return self._body(inputs, graph.node, [value.name for value in graph.output], place, stored)

    def _body(
        self,
        inputs: list[str],
        protos: Iterable[NodeProto],
        outputs: list[str],
        place: _Place,
        stored: dict[str, Known],
    ) -> Body:
        nodes = []
        _require_text([*inputs, *outputs, *stored])
        for proto in protos:
            _require_text(
                [proto.op_type, proto.domain, *proto.input, *proto.output, *[a.name for a in proto.attribute]]
            )
            self.count += 1
            if self.count > MAX_NODES:
                raise ResourceExhausted(f"a graph may hold {MAX_NODES:,} nodes")
            try:
                nodes.append(self._node(proto, place))
            except Unimplemented as error:
                self.lacks(error)
        return Body(inputs, in_order(nodes, {*inputs, *stored}), outputs, stored)

    def _node(self, proto: NodeProto, place: _Place) -> Node:
        given = {}
        for attribute in proto.attribute:
            if found := place.attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
                given[attribute.name] = found
        kind, inputs, outputs = proto.op_type, _trimmed(proto.input), _trimmed(proto.output)

        def node(action: Action, attrs: dict[str, Any]) -> Node:
            return Node(kind, proto.name, inputs, outputs, attrs, action)

        if function := self.functions.get(_key(proto)):
            return node(self._function(function, given, outputs, place), {})
        domain = _domain(proto.domain)
        if domain not in place.opsets:
            raise InvalidArgument(f"the operator {kind!r} is of the domain {domain!r}, which the file does not import")
        schema = schemas.find(domain, kind, opset := place.opsets[domain])
        if (
            not schema.min_input <= len(proto.input)
            or len(inputs) > schema.max_input
            or len(outputs) > schema.max_output
        ):
            raise InvalidArgument(f"a {kind} node cannot have {len(inputs)} inputs and {len(outputs)} outputs")
        given = self._complete(schema, given)
        if not domain and kind in OPERATORS and schema.since_version <= NEWEST_OPSET:
            operator = OPERATORS[kind]
            extras = {"version": schema.since_version, "outputs": len(outputs)}
            attrs = {key: extra for key, extra in extras.items() if key in operator.parameters}
            for name, attribute in given.items():
                try:
                    attrs[name] = self._attribute(operator, name, attribute, place)
                except Unimplemented as error:
                    self.lacks(f"{kind} with {error}")
            return node(operator, attrs)
        if version := schemas.nearest(schema.function_opset_versions, opset):
            function = FunctionProto.FromString(schema.get_function_with_opset_version(version))
            return node(self._function(function, given, outputs, place), {})
        if version := schemas.nearest(schema.context_dependent_function_opset_versions, opset):
            whole = NodeProto(op_type=kind, domain=domain, input=inputs, output=outputs)
            for name, attribute in given.items():
                whole.attribute.append(attribute)
                whole.attribute[-1].name = name
            return node(_TypedCall(schema, version, whole, _Place(place.opsets, depth=place.depth), self.reader), {})
        raise Unimplemented(f"the operator {schemas.full_name(domain, kind)}")

    def _complete(self, schema: defs.OpSchema, given: Attributes) -> dict[str, AttributeProto]:
        declared, result = schemas.declared(schema), {}
        for name in given.keys() - declared.keys():
            self.lacks(f"{schema.name} with the attribute {name!r}")
        for name, (kind, is_required, default) in declared.items():
            if name in given and given[name].type != kind:
                raise InvalidArgument(f"the attribute {name} of a {schema.name} node has the wrong type")
            if name in given or default.type:
                result[name] = given.get(name, default)
            elif is_required:
                raise InvalidArgument(f"a {schema.name} node lacks its attribute {name}")
        return result

    def _attribute(self, operator: Operator, name: str, proto: AttributeProto, place: _Place) -> Any:
        if name not in operator.parameters:
            raise Unimplemented(f"the attribute {name!r}")
        form = without_none(operator.parameters[name].annotation)
        match proto.type:
            case AttributeProto.GRAPH:
                return self._graph(proto.g, place.inner())
            case AttributeProto.TENSOR:
                return Known(self.reader.dense(proto.t))
            case AttributeProto.SPARSE_TENSOR:
                return Known(self.reader.sparse(proto.sparse_tensor))
            case AttributeProto.TYPE_PROTO:
                return None
        value = helper.get_attribute_value(proto)
        if form is DType:
            if (dtype := tensors.dtype_of(value) if value or name == "to" else None) and dtype.kind == "string":
                raise Unimplemented("the element type string")
            return dtype
        is_list = typing.get_origin(form) is list
        choices = typing.get_args(form)[0] if is_list else form
        if choices is str or typing.get_origin(choices) is Literal:
            items = [x.decode(errors="replace") if type(x) is bytes else x for x in (value if is_list else [value])]
            if choices is not str and (others := [item for item in items if item not in typing.get_args(choices)]):
                raise Unimplemented(f"{name}={others[0]!r}")
            return items if is_list else items[0]
        return value

    def _function(self, function: FunctionProto, given: Attributes, asked: Sequence[str], place: _Place) -> "Call":
        attributes = {**{default.name: default for default in function.attribute_proto}, **given}
        inner = place.inner(opsets_of(function), attributes)
        outputs = [own if name else "" for own, name in zip(function.output, asked, strict=False)]
        body = self._body(list(function.input), function.node, outputs, inner, {})
        if body.free and not self.missing:
            raise InvalidArgument(f"the function {function.name!r} uses {body.free[0]!r}, which nothing defines")
        return Call(body)


@dataclass
class Call:
    body: Body

    def __call__(self, inputs: list[Value], attrs: dict[str, Any]) -> Sequence[Value]:
        return self.body.run([*inputs, *[None] * (len(self.body.inputs) - len(inputs))])


@dataclass
class _TypedCall:
    """An operator whose function body ONNX writes to suit its attributes and the types of its inputs."""

    schema: Any
    version: int
    node: NodeProto
    place: _Place
    reader: tensors.Reader
    calls: Cache[tuple[bytes, ...], Call] = field(default_factory=lambda: Cache(16))

    def __call__(self, inputs: list[Value], attrs: dict[str, Any]) -> Sequence[Value]:
        types = tuple(b"" if x is None else _type_of(x if isinstance(x, Known) else tensor(x)) for x in inputs)
        return (self.calls.get(types) or self.calls.put(types, self._written_for(types)))(inputs, attrs)

    def _written_for(self, types: tuple[bytes, ...]) -> Call:
        write = self.schema.get_context_dependent_function_with_opset_version
        try:
            text = write(self.version, self.node.SerializeToString(), list(types))
        except (RuntimeError, onnx.shape_inference.InferenceError) as error:
            raise InvalidArgument(str(error)) from None
        if not text:
            raise Unimplemented("ONNX defines no function for these attributes and types")
        parser, given = Parser(self.reader), {attribute.name: attribute for attribute in self.node.attribute}
        call = parser._function(FunctionProto.FromString(text), given, self.node.output, self.place)
        parser.require_support()
        return call


def _type_of(x: Any) -> bytes:
    shape = [size if isinstance(size, int) else None for size in x.shape]
    return helper.make_tensor_type_proto(tensors.CODES[x.dtype], shape).SerializeToString()


def _require_text(names: Iterable[object]) -> None:
    for name in names:
        if not isinstance(name, str):  # protobuf gives bytes for what is not UTF-8
            raise DataLoss(f"the name {name!r:.60} is garbled")


def _trimmed(names: Iterable[str]) -> list[str]:
    result = list(names)
    while result and not result[-1]:
        result.pop()
    return result

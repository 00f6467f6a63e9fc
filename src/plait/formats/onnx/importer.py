"""Parses an ONNX model into code that Plait can trace."""

import re
from collections.abc import Mapping, Sequence

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

import plait as pt
from plait.array.tensor import Tensor
from plait.base.dtypes import DType
from plait.base.errors import DataLoss, InvalidArgument, Unimplemented
from plait.core.spec import Spec
from plait.formats.onnx.body import Body
from plait.formats.onnx.files import Files
from plait.formats.onnx.memo import Weight
from plait.formats.onnx.parser import Parser
from plait.formats.onnx.tensors import Reader, dtype_of
from plait.formats.onnx.weights import take_weights
from plait.formats.onnx.wire import garbled
from plait.formats.symbolic.values import tensor, untraced
from plait.primitives.views import inverse_order


class Parsed:
    def __init__(self, files: Files, outline: bytes) -> None:
        with untraced():
            self._body, self.inputs = _parse(Reader(files), outline)
            self._weights = take_weights(self._body)
        self._orders = {weight.name: inverse_order(weight.order) for weight in self._weights}
        self.outputs = list(dict.fromkeys(self._body.outputs))

    def take_weights(self) -> list[Weight]:
        """They are given out once, since some hold their bytes."""
        weights, self._weights = self._weights, []
        return weights

    def run(self, inputs: Mapping[str, Tensor], variables: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The body sees the variables with their axes in the file's order. Its own transposes cancel these."""
        views = {name: pt.permute_dims(variables[name], order) for name, order in self._orders.items()}
        results = self._body.run([inputs[name] for name in self._body.inputs], views)
        return {name: tensor(value) for name, value in zip(self._body.outputs, results, strict=True)}


def _parse(reader: Reader, outline: bytes) -> tuple[Body, dict[str, Spec | DType]]:
    try:
        proto = onnx.ModelProto.FromString(outline)
    except DecodeError as error:
        raise garbled(error) from None
    if not proto.graph.output or not proto.opset_import:
        lacking = "names no opset" if proto.graph.output else "has no graph with outputs"
        raise DataLoss(f"the file {lacking}, so it is cut short or no ONNX model")
    parser = Parser(reader, proto.functions)
    body = parser.model(proto)
    fed = set(body.inputs)
    specs = _input_specs([value for value in proto.graph.input if value.name in fed], parser)
    for value in proto.graph.output:
        if value.type.WhichOneof("value") not in (None, "tensor_type"):
            parser.lacks(f"the output {value.name!r}, which is no tensor")
    parser.require_support()
    return body, specs


def _input_specs(inputs: Sequence[onnx.ValueInfoProto], parser: Parser) -> dict[str, Spec | DType]:
    symbols: dict[object, str] = {}

    def size(dim: onnx.TensorShapeProto.Dimension) -> int | str:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        key = dim.dim_param if re.search(r"\w", str(dim.dim_param)) else object()  # "?" twice is not one size
        if key not in symbols:
            name = re.sub(r"\W+", "_", key, flags=re.ASCII)[:60] if isinstance(key, str) else f"size{len(symbols)}"
            is_free = name.isidentifier() and name not in symbols.values()
            symbols[key] = name if is_free else f"size{len(symbols)}_{name}"
        return symbols[key]

    specs: dict[str, Spec | DType] = {}
    for value in inputs:
        kind = value.type.tensor_type
        if value.name in specs:
            raise InvalidArgument(f"the input name {value.name!r} is used twice")
        try:
            if not value.type.HasField("tensor_type"):
                raise Unimplemented(f"the input {value.name!r}, which is no tensor")
            dtype = dtype_of(kind.elem_type)
            specs[value.name] = Spec(map(size, kind.shape.dim), dtype) if kind.HasField("shape") else dtype
        except Unimplemented as error:
            parser.lacks(error)
    return specs

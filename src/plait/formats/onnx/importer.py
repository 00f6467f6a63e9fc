"""Makes a model of an ONNX file."""

import os
import re
from collections.abc import Sequence

import onnx

from plait.array.tensor import Tensor
from plait.base.dtypes import DType
from plait.base.errors import DataLoss, InvalidArgument, ResourceExhausted, Unimplemented
from plait.core.spec import Spec
from plait.formats.model import Model
from plait.formats.onnx.body import Body
from plait.formats.onnx.parser import Parser
from plait.formats.onnx.tensors import Reader, dtype_of
from plait.formats.onnx.weights import Weights
from plait.formats.onnx.wire import read_model
from plait.formats.storage import Location
from plait.formats.symbolic.values import tensor, untraced


def load(path: Location) -> Model:
    """The model in an ONNX file, with its float weights as variables."""
    with Reader(path) as reader, untraced():
        body, specs = _parse(reader)
        weights = Weights(body)

    def run(**inputs: Tensor) -> dict[str, Tensor]:
        results = body.run([inputs[name] for name in body.inputs], weights.views())
        return {name: tensor(value) for name, value in zip(body.outputs, results, strict=True)}

    return Model(run, specs, list(dict.fromkeys(body.outputs)), weights.variables)


def _parse(reader: Reader) -> tuple[Body, dict[str, Spec | DType]]:
    file = reader.file(reader.path)
    if (size := file.seek(0, os.SEEK_END)) > onnx.checker.MAXIMUM_PROTOBUF:
        raise ResourceExhausted(f"an ONNX file may have 2 GiB, not {size:,} bytes; keep its weights as external data")
    proto = read_model(file, size)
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

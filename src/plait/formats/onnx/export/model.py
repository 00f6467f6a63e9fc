"""Puts a model's graph, inputs and weights into one file."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import plait as pt
from plait.base import storage
from plait.base.dims import Symbol, terms, total
from plait.base.errors import InvalidArgument, ResourceExhausted, Unimplemented
from plait.base.storage import Location
from plait.compiler.simplify import simplify
from plait.core.state import for_file
from plait.formats.model import Model
from plait.formats.onnx.export.builder import IR_VERSION, OPSET, Builder, Wire, carrier, described
from plait.formats.onnx.export.graphs import Writer

_MOST_BYTES = onnx.checker.MAXIMUM_PROTOBUF - (1 << 26)  # which leaves room for the nodes


def save(path: Location, model: Model) -> None:
    try:
        proto = _proto(model)
    except Unimplemented as error:
        raise Unimplemented(f"an ONNX file cannot hold {error}; save it in Plait's own format") from None
    storage.write(path, [proto.SerializeToString()])


def _proto(model: Model) -> onnx.ModelProto:
    program, names = model.program(), list(model.inputs)
    if program.writes:
        raise Unimplemented(
            "a function that assigns to variables or draws random numbers, as a module may until .eval() is called"
        )
    graph, b = simplify(program.graph), Builder([*model.inputs, *model.outputs])
    if total(value.spec.size * value.dtype.itemsize for value in graph.inputs[len(names) :]) > _MOST_BYTES:
        raise ResourceExhausted("an ONNX file may have 2 GiB, and the weights take more; use Plait's own format")
    wires = [Wire(name, value.dtype) for name, value in zip(names, graph.inputs, strict=False)]
    for wire, value in zip(wires, graph.inputs, strict=False):
        for axis, size in enumerate(value.shape):
            match list(terms(size).items()):
                case [((Symbol() as symbol,), 1)]:
                    b.symbols.setdefault(symbol, (wire, axis))
    # Only what is trained becomes an initializer, so that loading the file gives the same parameters.
    trained: dict[str, np.ndarray] = {}
    for name, variable in map(model.variable, program.reads):
        array = for_file(name or "a variable", variable._value)
        if getattr(variable, "trainable", True):
            wires.append(b.fresh(variable.dtype, name or ""))
            trained[wires[-1].name] = array
        else:
            wires.append(b.constant(array))
    wires += [b.constant(for_file("a constant", value)) for value in program.constants]
    writer = Writer(b)
    results = writer.write(graph, [b.cast(wire, carrier(wire.dtype)) for wire in wires])
    if writer.missing:
        raise Unimplemented(", ".join(writer.missing))
    for name, wire, value in zip(model.outputs, results, graph.outputs, strict=True):
        if name not in names:
            source = b.cast(wire, value.dtype)
            b.nodes.append(helper.make_node("Identity", [source.name], [name]))
        elif value is not graph.inputs[names.index(name)]:
            raise InvalidArgument(f"in an ONNX file, an input and an output cannot both be named {name!r}")
    inputs = [described(name, value.spec) for name, value in zip(names, graph.inputs, strict=False)]
    outputs = [described(name, value.spec) for name, value in zip(model.outputs, graph.outputs, strict=True)]
    proto = helper.make_model(
        helper.make_graph([*b.prelude, *b.nodes], "model", inputs, outputs),
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="Plait",
        producer_version=pt.__version__,
    )
    for name, array in trained.items():
        proto.graph.initializer.append(numpy_helper.from_array(array, name))
    return proto

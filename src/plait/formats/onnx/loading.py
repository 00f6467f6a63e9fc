"""Makes a model of an ONNX file: from what an earlier run kept of it if possible, and else by parsing it."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

from plait.array.tensor import Tensor
from plait.array.variable import Variable
from plait.base.storage import Location
from plait.core import context
from plait.formats.model import Model, variable_of
from plait.formats.models import format_module
from plait.formats.onnx.files import Files
from plait.formats.onnx.memo import Memo, Weight, onnx_version


def load(path: Location) -> Model:
    """The model in an ONNX file, with its float weights as variables."""
    if (version := onnx_version()) is None:
        format_module("onnx.importer")  # which says what to install
    with Files(path) as files:
        memo = Memo(files, outline := files.outline(), version)
        if (entry := memo.recall()) is None:
            parsed = _parse(files, outline)
            inputs, outputs, weights = parsed.inputs, parsed.outputs, parsed.take_weights()
            source = lambda: parsed  # noqa: E731
        else:
            inputs, outputs, weights = entry.specs(), entry.outputs, entry.weights
            source = cache(partial(_parse, files, outline))  # only for a call that the graph for all sizes cannot serve
        variables = _read(files, weights)

    def run(**tensors: Tensor) -> Mapping[str, Tensor]:
        return source().run(tensors, variables)

    model = Model(run, inputs, outputs, variables)
    if entry is not None:
        model._code.adopt(partial(memo.program, entry, variables))
    elif memo.is_usable:
        model._code.adopt(partial(memo.keep, model._code, weights, variables))
    return model


def _parse(files: Files, outline: bytes) -> Any:
    return format_module("onnx.importer").Parsed(files, outline)


def _read(files: Files, weights: list[Weight]) -> dict[str, Variable]:
    device = context.default_device()
    return {each.name: variable_of(device, files.weight(each.stored, each.order), each.trainable) for each in weights}

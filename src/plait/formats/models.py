"""`pt.load` and `pt.save`, which choose among the formats of models."""

import importlib
import os
from collections.abc import Callable
from typing import Any

from plait.base.errors import FailedPrecondition, InvalidArgument, Unimplemented
from plait.base.storage import Location
from plait.formats.calls import FileCall
from plait.formats.model import Model

_BY_SUFFIX = {".onnx": "onnx", ".pb": "tensorflow", ".pbtxt": "tensorflow"}


def load(path: Location, **options: Any) -> Model:
    """The model in a file of Plait's, an ONNX file, a SavedModel folder or a frozen GraphDef (`.pb`, `.pbtxt`).

    The `options` are those of TensorFlow's formats.
    """
    with FileCall("load", path):
        if (name := format_of(path)) != "tensorflow" and options:
            raise InvalidArgument(f"this format takes no options, such as {next(iter(options))}")
        return format_module(name).load(path, **options)


def save(path: Location, fn: Callable[..., Any], /, *examples: Any) -> None:
    """Write a function, module or model with its variables: in Plait's format, or as ONNX if the name says so.

    It is traced for arguments like the `examples`, in which a `pt.Spec` may stand for a tensor. A model, or a function
    with a signature, needs none. An interrupted save keeps the old file.
    """
    from plait.formats.capture import as_model  # loading a model should not wait for it

    with FileCall("save", path):
        if (name := format_of(path)) == "tensorflow":
            raise Unimplemented("Plait writes no folder, .pb or .pbtxt; give a name that ends in .plait or .onnx")
        format_module(name).save(path, as_model(fn, examples))


def format_of(path: Location) -> str:
    """The name of the module that reads such a path."""
    is_folder = os.path.isdir(os.path.expanduser(path))
    return "tensorflow" if is_folder else _BY_SUFFIX.get(os.path.splitext(path)[1].lower(), "saved")


def format_module(name: str) -> Any:
    try:
        return importlib.import_module(f"plait.formats.{name}")
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("plait"):
            raise
        extra = name.partition(".")[0]
        advice = f'install it with `pip install ".[{extra}]"` in Plait\'s folder'
        raise FailedPrecondition(f"this format needs the {extra} extra ({error}); {advice}") from None

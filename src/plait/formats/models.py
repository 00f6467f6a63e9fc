"""`pt.load` and `pt.save`, which choose among the formats of models."""

import importlib
import os
from typing import Any

from plait.base.errors import FailedPrecondition, InvalidArgument
from plait.formats.model import Model
from plait.formats.storage import Location

_BY_SUFFIX = {".onnx": "onnx", ".pb": "tensorflow", ".pbtxt": "tensorflow"}


def load(path: Location, **options: Any) -> Model:
    """The model in a file of Plait's, an ONNX file, a SavedModel folder or a frozen GraphDef (`.pb`, `.pbtxt`)."""
    return _module(format_of(path)).load(path, **options)


def format_of(path: Location) -> str:
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgument(f"{repr(path)[:100]} is neither a path nor a URL")
    return "tensorflow" if os.path.isdir(path) else _BY_SUFFIX.get(os.path.splitext(path)[1].lower(), "saved")


def _module(name: str) -> Any:
    try:
        return importlib.import_module(f"plait.formats.{name}")
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("plait"):
            raise
        advice = f'install it with `pip install ".[{name}]"` in Plait\'s folder'
        raise FailedPrecondition(f"this format needs the {name} extra, as {error.name} is missing; {advice}") from None

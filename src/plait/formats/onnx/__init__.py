"""ONNX files: `load` makes one an ordinary Plait model, and `save` writes a model's graph as one."""

from plait.base.storage import Location
from plait.formats.model import Model
from plait.formats.models import format_module
from plait.formats.onnx.loading import load

__all__ = ["load", "save"]


def save(path: Location, model: Model) -> None:
    """Write a model, with its variables' present values, as an ONNX file."""
    format_module("onnx.export").save(path, model)

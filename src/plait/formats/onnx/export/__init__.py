"""Writes a graph of primitives as an ONNX model."""

from plait.formats.onnx.export.model import save

__all__ = ["save"]

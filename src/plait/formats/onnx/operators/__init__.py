"""ONNX's operators as compositions of Plait's, a file to a family. One that is not here runs its own function body."""

from plait.formats.onnx.operators import (  # noqa: F401
    control,
    convolution,
    creation,
    elementwise,
    indexing,
    normalization,
    pooling,
    products,
    quantization,
    recurrent,
    reductions,
    resampling,
    selection,
    sequences,
    shapes,
    signal,
)
from plait.formats.onnx.operators.registry import NEWEST_OPSET, OPERATORS, Operator, without_none

__all__ = ["NEWEST_OPSET", "OPERATORS", "Operator", "without_none"]

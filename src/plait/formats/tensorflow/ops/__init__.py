"""TensorFlow's ops, as compositions of Plait's. Importing a family adds its ops to the table."""

from plait.formats.tensorflow.ops import (  # noqa: F401
    control,
    creation,
    elementwise,
    images,
    indexing,
    lists,
    loops,
    neural,
    random,
    reductions,
    shapes,
    state,
    windows,
)
from plait.formats.tensorflow.ops.registry import OPERATORS

__all__ = ["OPERATORS"]

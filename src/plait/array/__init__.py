"""Tensors, variables and the array functions. Importing this package gives tensors their operators."""

import plait.devices
import plait.primitives
from plait.array import operators

__all__ = ["operators", "plait"]

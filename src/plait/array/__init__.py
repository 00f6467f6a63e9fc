"""Tensors, variables and the array functions. Importing this package gives tensors their operators."""

import plait.devices
import plait.primitives
from plait.array import operators

vars(plait).pop("devices", None)  # importing that package took the name of the function `pt.devices`

__all__ = ["operators", "plait"]

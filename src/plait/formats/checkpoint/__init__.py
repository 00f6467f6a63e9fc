"""Trees of tensors in safetensors files, at a local path or any fsspec URL."""

from plait.base.storage import find
from plait.formats.checkpoint.trees import load, restore, save

__all__ = ["find", "load", "restore", "save"]

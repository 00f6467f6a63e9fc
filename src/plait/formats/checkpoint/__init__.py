"""Trees of tensors in safetensors files, at a local path or any fsspec URL."""

from plait.formats.checkpoint.trees import load, restore, save
from plait.formats.storage import find

__all__ = ["find", "load", "restore", "save"]

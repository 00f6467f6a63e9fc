"""`pt.function`: trace a Python function once, then call the compiled graph for as long as that is the same."""

from plait.transforms.function.cache import Function, function

__all__ = ["Function", "function"]

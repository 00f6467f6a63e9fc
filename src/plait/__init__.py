"""Plait: write a tensor program once, and run it op by op or as one compiled native call."""

import functools
import importlib
import os
import re
import sys
import time
from typing import Any

from plait.base import collector as _collector
from plait.base import watching as _watching

__version__ = "0.1.0"
_IMPORTED_NS = time.time_ns()

with open(os.path.join(os.path.dirname(__file__), "__init__.pyi"), encoding="utf-8") as _stub:
    _IMPORTS = re.findall(r"^from (\S+) import (\*|\w+)", _stub.read(), re.MULTILINE)


@functools.cache
def _homes() -> dict[str, str]:
    """The module of each public name."""
    return {
        each: module
        for module, name in _IMPORTS
        for each in (importlib.import_module(module).__all__ if name == "*" else [name])
    }


def __getattr__(name: str) -> Any:
    with _collector.paused():
        found = globals()[name] = _watching.unwatched(_load, name)
    return found


def _load(name: str) -> Any:
    is_first = "plait.array" not in sys.modules
    import numpy  # noqa: F401, since deep in our own imports it would make Python's stack grow and shrink all the time

    importlib.import_module("plait.array")  # registers the devices and primitives that everything else expects
    if is_first:
        _collector.take_as_lasting()
    if name == "__all__":
        return __dir__()
    if name not in _homes():
        raise AttributeError(f"module 'plait' has no attribute {name!r}")
    home = importlib.import_module(_homes()[name])
    return vars(home)[name] if name in vars(home) else importlib.import_module(f"{home.__name__}.{name}")


def __dir__() -> list[str]:
    return sorted(_homes())

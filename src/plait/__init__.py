"""Plait: write a tensor program once, and run it op by op or as one compiled native call."""

import importlib
import os
import re
import time
from typing import Any

from plait.base import collector as _collector
from plait.base import watching as _watching

__version__ = "0.1.0"
_IMPORTED_NS = time.time_ns()

with open(os.path.join(os.path.dirname(__file__), "__init__.pyi"), encoding="utf-8") as _stub:
    _HOMES = {
        name: module
        for module, names in re.findall(r"^from (\S+) import (\([^)]*\)|.*)", _stub.read(), re.MULTILINE)
        for name in re.findall(r"(\w+) as ", names)
    }

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'plait' has no attribute {name!r}")
    with _collector.paused():
        found = globals()[name] = _watching.unwatched(_load, name)
    return found


def _load(name: str) -> Any:
    importlib.import_module("plait.array")  # registers the devices and primitives that everything else expects
    home = importlib.import_module(_HOMES[name])
    return vars(home)[name] if name in vars(home) else importlib.import_module(f"{home.__name__}.{name}")


def __dir__() -> list[str]:
    return __all__

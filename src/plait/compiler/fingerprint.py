"""Text that is equal for two compilations only if they give the same code, so that code can be kept by it."""

import hashlib
import os
import struct
import sys
from collections.abc import Hashable
from functools import cache
from typing import Any

import numpy as np

import plait
from plait.base.dims import Poly, Symbol
from plait.base.dtypes import DType
from plait.core.graph import Graph, attr_key
from plait.core.op import Op
from plait.core.spec import Spec

_COMPILING = ("base", "core", "primitives", "compiler")
"""The layers whose source decides the code. None of them imports from another."""

_SETTLED_NS = 2_000_000_000  # some file systems round times down by this much
_PLAIN = frozenset({int, bool, str, bytes, type(None)})


class _Indescribable(Exception):
    pass


def of_graph(graph: Graph) -> str | None:
    """It leaves out names, lines and devices. None if the code depends on a user's Python, which may have changed."""
    try:
        return _Describer().graph(graph)
    except _Indescribable:
        return None


def of_source(layers: tuple[str, ...] = _COMPILING) -> str | None:
    """Of Plait's own Python. None if that has been edited since the import, when the files may not be what runs."""
    try:
        files = [_files(layer) for layer in layers]
        settled = vars(plait)["_IMPORTED_NS"] - _SETTLED_NS
        if not all(files) or any(_changed_at(file) > settled for each in files for file in each):
            return None
        return " ".join(map(_digest, files))
    except OSError:
        return None


def _changed_at(file: str) -> int:
    status = os.stat(file)
    return max(status.st_mtime_ns, status.st_ctime_ns)


@cache
def _files(layer: str) -> tuple[str, ...]:
    folders = os.walk(os.path.join(plait.__path__[0], layer))
    return tuple(sorted(os.path.join(at, name) for at, _, names in folders for name in names if name.endswith(".py")))


@cache
def _digest(files: tuple[str, ...]) -> str:
    digest = hashlib.sha256(f"{sys.version} {np.__version__}".encode())  # NumPy folds the constants
    for name in files:
        with open(name, "rb", buffering=0) as file:
            digest.update(file.read() + b"\0")
    return digest.hexdigest()


class _Describer:
    def __init__(self) -> None:
        self._texts: dict[Spec | Poly | Op, str] = {}
        self._symbols: dict[str, Any] = {}
        self._objects: dict[Hashable, int] = {}

    def graph(self, graph: Graph) -> str:
        numbers = {value: n for n, value in enumerate(graph.inputs)}
        lines = [self._attr((tuple(sorted(graph.disabled)), *[value.spec for value in graph.inputs]))]
        for node in graph.nodes:
            parts = [self._once(op := node.op), str([*map(numbers.__getitem__, node.inputs)])]
            for name, attr in node.attrs.items():
                parts += name, self._attr(attr, is_read=bool(op.element or op.loops or op.checks))
            for value in node.outputs:
                numbers[value] = len(numbers)
                parts.append(self._once(value.spec))
            lines.append(" ".join(parts))
        return "{" + "\n".join([*lines, str([numbers[value] for value in graph.outputs])]) + "}"

    def _attr(self, attr: Any, is_read: bool = True) -> str:
        """Of an object that no loop form reads, such as a callback, it matters only which others it equals."""
        kind = type(attr)
        if kind in _PLAIN or kind is DType or (kind is tuple and _PLAIN.issuperset(map(type, attr))):
            return repr(attr)
        if kind is tuple or kind is list:
            return f"({','.join([str(item) if type(item) is int else self._attr(item, is_read) for item in attr])})"
        if kind is float or kind is complex:
            return f"{kind.__name__}:{struct.pack('dd', attr.real, attr.imag).hex()}"
        if kind is Spec or kind is Poly:
            return self._once(attr)
        if kind is Graph:
            return self.graph(attr)
        if isinstance(attr, np.number | np.bool_):
            return f"{attr.dtype}:{attr.tobytes().hex()}"
        if is_read:
            raise _Indescribable
        try:
            return f"#{self._objects.setdefault(attr_key(attr), len(self._objects))}"
        except TypeError:  # it has no hash
            raise _Indescribable from None

    def _once(self, thing: Spec | Poly | Op) -> str:
        return self._texts.get(thing) or self._texts.setdefault(thing, self._describe(thing))

    def _describe(self, thing: Spec | Poly | Op) -> str:
        if isinstance(thing, Spec):
            return f"{thing.dtype}{self._attr(thing.shape)}"
        if isinstance(thing, Poly):
            symbols = [atom for atom in sorted(thing.unknowns, key=repr) if isinstance(atom, Symbol)]
            if any(self._symbols.setdefault(symbol.text, symbol) is not symbol for symbol in symbols):
                raise _Indescribable  # two have one name
            return f"<{thing} {[symbol.likely for symbol in symbols]}>"
        if not all(getattr(rule, "__module__", "").startswith("plait.primitives.") for rule in _loop_forms(thing)):
            raise _Indescribable
        return f"{thing.name!r}:{thing.has_effect:d}{thing.many_results:d}{bool(_loop_forms(thing)):d}"


def _loop_forms(op: Op) -> list[Any]:
    return [rule for rule in (op.element, op.loops, op.checks) if rule]

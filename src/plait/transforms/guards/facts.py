"""Snapshots of the objects that existed before a trace, and the facts that were read from them."""

import array
import dataclasses
import marshal
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum, auto
from types import FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from plait.transforms.guards.keys import is_a, is_frozen
from plait.transforms.guards.origin import is_constant

MISSING: Any = object()
BUFFERS = (np.ndarray, bytearray, array.array)
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_SEQUENCES = (list, tuple, set, frozenset, deque, *_VIEWS)
_BY_TYPE = (dict, SimpleNamespace, MethodType, slice, *_SEQUENCES, *BUFFERS)


class Match(Enum):
    """What a later value must share with the one that was read."""

    VALUE = auto()
    IDENTITY = auto()
    VARIABLE = auto()  # by identity too, and only its public fields are read
    TYPE = auto()  # containers and records: a fresh one with the same contents will do
    LEAF = auto()


class Node:
    """An object and a shallow copy of it, taken before the traced code could reach it."""

    def __init__(self, value: Any, match: Match, inspect: bool) -> None:
        self.value = value
        self.match = match
        self.inspect = inspect
        self.label: str | None = None  # set for a root, which the guard holds instead of reading it
        self.children: dict[tuple[str, Any], Node] = {}
        self.items: Any = contents(value) if inspect else None
        self.attributes = attributes_of(value) if inspect else {}
        if match is Match.VARIABLE:
            self.attributes = {name: held for name, held in self.attributes.items() if not name.startswith("_")}
        self.cells: dict[int, object] = {}
        if inspect and type(value) is FunctionType:
            for index, cell in enumerate(value.__closure__ or ()):
                with suppress(ValueError):  # the cell is empty
                    self.cells[index] = cell.cell_contents


class Fact(NamedTuple):
    owner: Node
    read: str  # a key of guard.READS
    key: Any
    found: Node


class Facts:
    """Facts in an order in which each owner is a root or was found by an earlier fact."""

    def __init__(self, leaf_type: type, opaque_types: tuple[type, ...]) -> None:
        self.leaf_type = leaf_type
        self.opaque_types = opaque_types
        self.weak_roots: set[int] = set()  # by id, the roots that a guard must not keep alive
        self.log: list[Fact] = []
        self.known: dict[int, Node] = {}
        self.compares_identity = False  # whether it matters that two containers are distinct

    def root(self, value: object, label: str) -> Node:
        if id(value) in self.known and self.known[id(value)].match is not Match.TYPE:
            return self.known[id(value)]
        node = self._node(value)
        node.label = node.label or label
        return node

    def add(self, owner: Node, read: str, key: Any, value: object) -> Node:
        found = owner.children.get((read, key))
        if found is None:
            found = owner.children[read, key] = self._node(value)
            self.log.append(Fact(owner, read, key, found))
        return found

    def _node(self, value: object) -> Node:
        if id(value) in self.known:
            return self.known[id(value)]
        kind = type(value)
        if is_frozen(value):
            return Node(value, Match.VALUE, inspect=False)
        if issubclass(kind, self.leaf_type):
            if not issubclass(kind, self.opaque_types):
                return Node(value, Match.LEAF, inspect=False)
            match = Match.VARIABLE
        elif issubclass(kind, self.opaque_types) or is_constant(value):
            return Node(value, Match.IDENTITY, inspect=False)
        else:
            is_record = dataclasses.is_dataclass(kind) and kind.__eq__ is not object.__eq__
            match = Match.TYPE if is_record or issubclass(kind, _BY_TYPE) else Match.IDENTITY
        node = self.known[id(value)] = Node(value, match, inspect=True)
        return node

    def dump_if_plain(self, items: Any) -> bytes | None:
        """The bytes of nested builtin data, if none of it is known by another path."""
        pending, seen = [items], set()
        while pending:
            container = pending.pop()
            for item in (*container, *container.values()) if type(container) is dict else container:
                if type(item) in (list, tuple, dict) and id(item) not in seen and id(item) not in self.known:
                    seen.add(id(item))
                    pending.append(item)
                elif type(item) not in (int, float, str, bytes, bool, type(None)):
                    return None
        try:
            return dump(items)
        except ValueError:  # nested too deeply
            return None


def dump(items: Any) -> bytes:
    return marshal.dumps(items, 2)  # later versions also record which objects are shared


def contents(value: Any) -> Any:
    """A container's items as a new list or dict; None for other objects."""
    copy = copier(type(value))
    return copy and copy(value)


def copier(kind: type) -> Callable[[Any], Any] | None:
    """What gives the `contents` of such a container, without running a subclass's code."""
    if issubclass(kind, list):
        return list.copy
    if kind is MappingProxyType:
        return dict
    if issubclass(kind, dict):
        items: Any = OrderedDict.items if issubclass(kind, OrderedDict) else dict.items
        return lambda value: dict(items(value))
    if issubclass(kind, _SEQUENCES):
        base: Any = next(base for base in _SEQUENCES if issubclass(kind, base))
        return list if kind is base or base in _VIEWS else lambda value: list(base.__iter__(value))
    return None


def class_member(cls: type, name: str) -> Any:
    """What `cls` or a base holds under `name`, without calling a descriptor."""
    for base in cls.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def has_dict(value: object) -> bool:
    return type(value).__dictoffset__ != 0 or is_a(value, threading.local)


def intercepts_attributes(value: object) -> bool:
    return type(class_member(type(value), "__getattribute__")) is FunctionType and not is_a(value, type)


def raw_dict(value: object) -> dict[str, Any]:
    return object.__getattribute__(value, "__dict__") if intercepts_attributes(value) else value.__dict__


def holds_bytes(values: np.ndarray, data: bytes) -> bool:
    """Compare an array of the right size with `data`, without copying a contiguous one."""
    return data.startswith(values.ravel().view(np.uint8).data)


def attributes_of(value: object) -> dict[str, Any]:
    found = dict(raw_dict(value)) if has_dict(value) else {}
    if not is_a(value, (type, ModuleType)):
        found.update(_slots(value))
    return found


def _slots(value: object) -> Iterator[tuple[str, Any]]:
    for base in type(value).__mro__:
        if "__slots__" in base.__dict__:
            for name, member in base.__dict__.items():
                if type(member) is MemberDescriptorType:
                    with suppress(AttributeError):  # the slot is empty
                        yield name, member.__get__(value)

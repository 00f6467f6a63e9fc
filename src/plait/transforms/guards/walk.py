"""Follow access paths from known objects, and note a fact for each step.

A path with a known start is followed exactly. Any other use of a value lets it *escape*: all the items of a container
may then be read, and any *floating* path, whose start is unknown, may start at it.
"""

import operator
import os
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property, partial, partialmethod
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from plait.transforms.guards.bytecode import ANY, Path, reads_of
from plait.transforms.guards.facts import (
    BUFFERS,
    MISSING,
    Facts,
    Match,
    Node,
    class_member,
    contents,
    copier,
    has_dict,
    intercepts_attributes,
    raw_dict,
)
from plait.transforms.guards.keys import is_a, is_frozen, is_immutable_type
from plait.transforms.guards.origin import is_ours, is_user_defined

VARIABLES: Path = (("variables", None),)
_BULK = 32  # a longer container of plain data is compared as bytes
_LARGE_ARRAY = 1 << 14  # bytes; a smaller one is quicker to copy than to view
_WRITERS = frozenset({"append", "appendleft", "extend", "add", "update", "clear"})
_ARRAY_METADATA = frozenset({"shape", "dtype", "ndim", "size", "itemsize", "nbytes"})
_WRAPPED: dict[Any, tuple[str, ...]] = {
    (MethodType,): ("__func__", "__self__"),
    (BuiltinMethodType, MethodWrapperType): ("__self__",),
    (partial, partialmethod): ("func", "args", "keywords"),
    (staticmethod, classmethod): ("__func__",),
    (property,): ("fget", "fset"),
    (cached_property,): ("func",),
    (slice,): ("start", "stop", "step"),
}


class Walk:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._pending: deque[tuple[Node, Path, bool]] = deque()
        self._followed: set[tuple[Node, Path, bool]] = set()
        self._escaped: dict[Node, None] = {}
        self._floating: dict[Path, None] = {}
        self._stored: set[str] = set()
        self._paths_after: defaultdict[str, list[Path]] = defaultdict(list)
        self._functions: defaultdict[int, list[Node]] = defaultdict(list)  # by the id of their code
        self._has_run: set[int] = set()

    def follow(self, node: Node, path: Path = (), certain: bool = True) -> None:
        """Queue a path. It is not `certain` when it floats, and so may belong to another object."""
        if node.match is Match.VARIABLE and path and path[0][1] not in node.attributes:
            return
        task = node, path, certain
        if node.inspect and task not in self._followed:
            self._followed.add(task)
            self._pending.append(task)

    def finish(self) -> None:
        while self._pending:
            node, path, certain = self._pending.popleft()
            if path:
                self._step(node, path, certain)
            else:
                if node.match is not Match.VARIABLE:
                    self._read_whole(node)
                self._escape(node)

    def float(self, path: Path) -> None:
        for start, (kind, _) in enumerate(path):
            if kind not in ("item", "get", "len", "write") and path[start:] not in self._floating:
                self._floating[path[start:]] = None
                for node in self._escaped:
                    self.follow(node, path[start:], certain=False)

    def read_name(self, name: str, found: Node | None, rest: Path) -> None:
        """Continue from a variable or attribute, which the trace may itself point at another object."""
        if found is not None:
            self.follow(found, rest)
        if found is None or found.value is None or name in self._stored:
            self.float(rest)
        else:
            self._paths_after[name].append(rest)

    def store(self, name: str) -> None:
        self._stored.add(name)
        for path in self._paths_after.pop(name, ()):
            self.float(path)

    def run(self, code: CodeType) -> None:
        self._has_run.add(id(code))
        for function in self._functions.pop(id(code), ()):
            self._call(function)

    def item(self, node: Node, key: Any) -> Node | None:
        """Read an item of a list, tuple or dict."""
        if type(node.items) is dict and key not in node.items:
            self.facts.add(node, "has", key, False)
            return None
        if type(node.items) is list and not (type(key) is int and -len(node.items) <= key < len(node.items)):
            self.follow(node)
            return None
        return self.facts.add(node, "item", key, node.items[key])

    def _step(self, node: Node, path: Path, certain: bool) -> None:
        (kind, key), rest = path[0], path[1:]
        value = node.value
        if kind in ("attr", "probe"):
            self._attribute(node, key, rest, certain, absence_counts=certain or kind == "probe")
        elif kind in ("item", "get"):
            self.float(rest)  # the trace may have put another object there
            if type(value) in (np.ndarray, np.memmap) and kind == "item":
                with suppress(IndexError, ValueError):
                    return self.follow(self.facts.add(node, "item", key, value[key]), rest)
            if type(value) in (dict, list, tuple):
                if found := self.item(node, key):
                    self.follow(found, rest)
            elif node.items is not None and not is_user_defined(value) and hasattr(value, "__getitem__"):
                self.follow(self._contents(node), path)
            else:
                self.follow(node, (("attr", "get"),) if kind == "get" else ())
        elif kind == "len" and is_a(value, np.ndarray):
            self.facts.add(node, "attr", "shape", value.shape)
        elif kind == "len" and node.items is not None and not is_user_defined(value):
            self.facts.add(node, "len", None, len(node.items))
        elif kind == "super":
            for base in (value if is_a(value, type) else type(value)).__mro__:
                if key in vars(base) and is_user_defined(base):
                    self.follow(self._class(base), (("attr", key),))
        elif kind == "any":
            self._any_attribute(node, key)
        elif kind == "variables":
            self._variables(node)
        elif kind == "len" or is_a(value, BUFFERS) or is_user_defined(value):
            self.follow(node)

    def _attribute(self, node: Node, name: str, rest: Path, certain: bool, absence_counts: bool) -> None:
        value, cls = node.value, type(node.value)
        if is_a(value, np.ndarray) and name in _ARRAY_METADATA:
            self.facts.add(node, "attr", name, getattr(value, name))
            return
        if name == "__dict__":
            return self._dict(node, rest, certain)
        if has_dict(value) and intercepts_attributes(value):  # its own code does the reading, from any attribute
            self.follow(self.facts.add(node, "raw", None, raw_dict(value)))
            self.follow(node)
            return self.float(rest)
        member = class_member(cls, name)
        if name == "__call__" and type(member) is MemberDescriptorType and is_ours(value):
            return self.follow(node)  # a compiled function keeps its latest caller there
        if is_a(value, type) and (own := class_member(value, name)) is not MISSING:
            found = self._member(node, name, own)
            if hasattr(type(own), "__get__"):
                self.follow(node)  # a class method receives the class
                self.follow(found)
                return self.float(rest)
            return self.read_name(name, found, rest)
        own = node.attributes.get(name, MISSING)
        if own is MISSING and is_a(value, ModuleType) and certain and not is_user_defined(value):
            with suppress(Exception):  # libraries load some names on first use
                own = getattr(value, name)
        if own is MISSING and name in getattr(cls, "_fields", ()) and is_a(value, tuple):
            own = getattr(value, name)
        if own is MISSING and type(member) in (GetSetDescriptorType, MemberDescriptorType) and certain:
            if name == "__class__":
                return self.follow(self._class(cls), rest)
            if "__slots__" not in vars(member.__objclass__) and node.match is Match.IDENTITY:
                with suppress(Exception):  # a field of a builtin object, which can be guarded if it is stable
                    own = first if (first := getattr(value, name)) is getattr(value, name) else MISSING
        is_computed = hasattr(type(member), "__set__") and not is_a(value, tuple)
        if own is not MISSING and (not is_computed or type(member) in (GetSetDescriptorType, MemberDescriptorType)):
            return self.read_name(name, self.facts.add(node, "attr", name, own), rest)
        if member is MISSING and not absence_counts:
            return
        if name in _WRITERS and cls in (list, dict, set, deque):
            return
        is_instance = not is_immutable_type(cls) and not is_a(value, (type, ModuleType))
        if is_instance and member is not MISSING and not hasattr(type(member), "__get__"):  # the class holds a default
            default = self._class(cls).attributes.get(name, member)
            return self.read_name(name, self.facts.add(node, "attr", name, default), rest)
        if is_instance and member is MISSING and class_member(cls, "__getattr__") is MISSING:
            self.facts.add(node, "hasattr", name, False)
            return self.float(rest)
        if type(member) is MemberDescriptorType and "__slots__" in vars(member.__objclass__):
            self.facts.add(node, "hasattr", name, False)
        elif has_dict(value) and not is_computed and not is_a(value, type):
            self.facts.add(node, "own", name, False)
        elif is_a(value, type) and member is MISSING:
            self._member(node, name, MISSING)
        if not is_immutable_type(cls):
            found = self._member(self._class(cls), name, member)
            if member is not MISSING and not hasattr(type(member), "__get__"):
                return self.read_name(name, found, rest)
            self.follow(found)
        if member is not MISSING or class_member(cls, "__getattr__") is not MISSING:
            self.follow(node)  # a method or a property receives the object
        self.float(rest)

    def _dict(self, node: Node, rest: Path, certain: bool) -> None:
        if rest and rest[0][0] in ("item", "get") and is_a(rest[0][1], str):
            self.follow(node, (("probe", rest[0][1]), *rest[1:]), certain)
        else:
            self.follow(node, ANY)
            self.float(rest)

    def _class(self, cls: type) -> Node:
        return self.facts.root(cls, cls.__name__)

    def _member(self, cls: Node, name: str, member: object) -> Node:
        member = cls.attributes.get(name, member)
        is_plain = type(member) in (FunctionType, property) or not hasattr(type(member), "__get__")
        if is_plain and member is not MISSING:
            return self.facts.add(cls, "attr", name, member)
        return self.facts.add(cls, "declared" if name in cls.attributes else "member", name, member)

    def _any_attribute(self, node: Node, prefix: str) -> None:
        value = node.value
        is_namespace = is_a(value, (SimpleNamespace, threading.local)) or type(value).__module__ == "argparse"
        if not is_namespace and not is_user_defined(value):
            return self.follow(node)
        names = list(node.attributes)
        if has_dict(value) and not intercepts_attributes(value):
            self.facts.add(node, "names", None, tuple(name for name in names if name in value.__dict__))
        for base in (value if is_a(value, type) else type(value)).__mro__:
            names += vars(base) if is_user_defined(base) else ()
        for name in names:
            if is_a(name, str) and name.startswith(prefix) and not name.startswith("__"):
                self.follow(node, (("attr", name),))

    def _variables(self, node: Node) -> None:
        """Guard the attributes that put variables into a tree, and leave the rest (a log, a counter) alone."""
        if node.items is None and has_dict(node.value) and not is_a(node.value, (type, ModuleType, FunctionType)):
            self.facts.add(node, "names", None, tuple(name for name in node.attributes if name in node.value.__dict__))
            for name, held in node.attributes.items():
                if self._holds_variable(held):
                    self.follow(node, (("attr", name),))

    def _holds_variable(self, value: object) -> bool:
        pending, seen = [value], set()
        while pending:
            value = pending.pop()
            if is_a(value, self.facts.opaque_types):
                if is_a(value, self.facts.leaf_type):
                    return True
            elif id(value) not in seen and not is_a(value, (type, ModuleType)):
                seen.add(id(value))
                if (items := contents(value)) is not None:
                    pending += items.values() if type(items) is dict else items
                elif has_dict(value) and (is_user_defined(value) or is_ours(value)):
                    pending += raw_dict(value).values()
        return False

    def _escape(self, node: Node) -> None:
        if has_dict(node.value) or node.attributes:
            self._escaped[node] = None
            for path in self._floating:
                self.follow(node, path, certain=False)

    def _read_whole(self, node: Node) -> None:
        """What code can learn of a value without naming an attribute."""
        value = node.value
        if node.items is not None:
            self._all_items(node)
        elif is_a(value, BUFFERS):
            self._buffer(node)
        elif is_a(value, ContextVar):
            self.follow(self.facts.add(node, "context", None, value.get(MISSING)))
        elif is_a(value, weakref.ref):
            self.follow(self.facts.add(node, "referent", None, value()))
        elif is_a(value, (operator.attrgetter, operator.methodcaller)):
            self.float(ANY)
        elif not is_user_defined(value):
            self._library_object(node)
        elif type(value) is FunctionType:
            if id(value.__code__) in self._has_run:
                self._call(node)
            else:
                self._functions[id(value.__code__)].append(node)
        elif is_a(value, type):
            self._special_methods(node)
        if is_user_defined(type(value)):
            self.follow(self._class(type(value)))
        for kinds, names in _WRAPPED.items():
            if is_a(value, kinds) and not is_a(getattr(value, "__self__", None), ModuleType):
                for name in names:
                    self.follow(self.facts.add(node, "attr", name, getattr(value, name)))
        if node.items is None and is_a(value, Collection) and value is not os.environ:
            for base in type(value).__mro__:  # UserDict, ChainMap and their kin read their attributes unseen
                if base.__module__ in ("collections", "weakref", "configparser"):
                    for name in node.attributes:
                        self.follow(node, (("attr", name),))

    def _contents(self, node: Node) -> Node:
        return self.facts.add(node, "contents", copier(type(node.value)), node.items)

    def _all_items(self, node: Node) -> None:
        items, kind = node.items, type(node.value)
        if kind not in (dict, list, tuple):
            return self.follow(self._contents(node))
        if len(items) > _BULK and (data := self.facts.dump_if_plain(tuple(items) if kind is tuple else items)):
            self.facts.add(node, "dump", None, data)
            return
        if kind is dict:
            self.follow(self.facts.add(node, "keys", None, tuple(items)))
        else:
            self.facts.add(node, "len", None, len(items))
        for key in items if kind is dict else range(len(items)):
            self.follow(self.facts.add(node, "item", key, items[key]))

    def _buffer(self, node: Node) -> None:
        value = node.value
        if is_a(value, np.ndarray):
            self.facts.add(node, "attr", "shape", value.shape)
            self.facts.add(node, "attr", "dtype", value.dtype)
            if value.dtype.hasobject:
                self.follow(self.facts.add(node, "tolist", None, value.tolist()))
            elif value.nbytes > _LARGE_ARRAY and type(value) in (np.ndarray, np.memmap):
                self.facts.add(node, "holds", value.tobytes(), True)
            else:
                self.facts.add(node, "tobytes", None, value.tobytes())
        else:
            self.facts.add(node, "bytes", None, bytes(value))

    def _library_object(self, node: Node) -> None:
        """Libraries' own state is left alone, but their wrappers hold users' functions."""
        value = node.value
        if is_a(value, Iterator) and not has_dict(value):  # a generator or its kin, but not a file
            self.facts.add(node, "position", None, False)
        for index, held in node.cells.items():
            if callable(held) and not is_a(held, type):
                self.follow(self.facts.add(node, "cell", index, held))
        if not is_a(value, (type, ModuleType)):
            for name, held in node.attributes.items():
                if name == "__wrapped__" or (_may_call_users(held) and is_ours(value)):
                    self.follow(node, (("attr", name),))

    def _special_methods(self, cls: Node) -> None:
        """Syntax such as a call or an operator uses these without naming them."""
        for base in cls.value.__mro__:
            for name, member in vars(base).items() if is_user_defined(base) else ():
                if name.startswith("__") and name.endswith("__") and callable(member) and name != "__class__":
                    self.follow(self._member(cls, name, class_member(cls.value, name)))

    def _call(self, node: Node) -> None:
        function = node.value
        code = function.__code__
        if not (is_fixed := is_ours(function)):
            self.facts.add(node, "attr", "__code__", code)
        for name in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(function, name):
                self.follow(self.facts.add(node, "attr", name, defaults))
        for index, held in node.cells.items():
            if is_fixed and is_frozen(held):
                continue
            name = code.co_freevars[index]
            for path in reads_of(code).locals.get(name, ()):
                self.read_name(name, self.facts.add(node, "cell", index, held), path)


def _may_call_users(value: Any) -> bool:
    """Whether `value` is such a function, or a tuple with one, as the rules of a custom gradient are."""
    return any(
        is_a(item, (partial, FunctionType, MethodType)) or (callable(item) and (is_ours(item) or is_user_defined(item)))
        for item in (value if type(value) is tuple else (value,))
    )

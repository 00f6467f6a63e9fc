"""Watch the frames that a trace enters, and walk the paths that their code reads."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.util import resolve_name
from types import BuiltinFunctionType, CodeType, FrameType, ModuleType
from typing import Any, Self

from plait.base.watching import let_pause
from plait.transforms.guards.bytecode import ANY, Path, Reads, reads_of
from plait.transforms.guards.draws import Draws
from plait.transforms.guards.facts import Facts
from plait.transforms.guards.guard import Guard, Leaves
from plait.transforms.guards.keys import is_a
from plait.transforms.guards.origin import is_user_defined, is_user_namespace, package_of
from plait.transforms.guards.restoring import restore
from plait.transforms.guards.walk import VARIABLES, Walk

_Handler = Callable[[FrameType, Any, Any], object]
_ENVIRON: Any = os.environ
_ENVIRON_READS = {type(_ENVIRON).__dict__[name].__code__ for name in ("__getitem__", "__iter__", "__len__")}
_COPIERS = {"copy", "dataclasses"}  # standard modules that read every attribute of their argument


class Recorder:
    """Records what the code that runs inside the `with` block, on this thread, reads of older Python state.

    Objects of `leaf_type` are collected instead of compared. Those of `opaque_types` are compared by identity.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        static_args: Mapping[str, object],
        leaf_type: type,
        opaque_types: tuple[type, ...] = (),
        weak_types: tuple[type, ...] = (),
    ) -> None:
        self._facts = Facts(leaf_type, opaque_types)
        self._roots = [*static_args.items(), (getattr(fn, "__name__", "the function"), fn)]
        self._leaves = Leaves()
        self._facts.weak_roots = {id(value) for value in static_args.values() if isinstance(value, weak_types)}

    def __enter__(self) -> Self:
        self._walk = Walk(self._facts)
        self._draws = Draws(self._facts)
        self._entered: dict[tuple[int, int], object] = {}
        self._import: FrameType | None = None
        self._failure: Exception | None = None
        self._environ = self._facts.root(_ENVIRON._data, "os.environ")
        for label, value in self._roots:
            self._walk.follow(self._facts.root(value, label))
        self._settle()
        self._previous: Any = sys.getprofile()
        sys.setprofile(self._hook(self._previous if callable(self._previous) else None))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._previous is None or callable(self._previous):
            sys.setprofile(self._previous)
        else:  # cProfile on Python 3.11, which only its own method can put back
            sys.setprofile(None)
            self._previous.enable()
        if kind is None:
            if self._failure:
                raise self._failure
            self._draws.raise_if_any()

    def guard(self) -> Guard:
        return Guard(self._facts, self._leaves)

    def restore(self, is_lost: Callable[[Any], bool]) -> list[str]:
        """Put back each older tensor that the trace replaced by one that `is_lost`, and name the places."""
        return [name for node in list(self._facts.known.values()) for name in restore(node, self._facts, is_lost)]

    def _hook(self, previous: _Handler | None) -> _Handler:
        handlers: dict[int, _Handler | None] = {}  # by id, as hashing a code object is slow
        keep: list[CodeType] = []

        def hook(frame: FrameType, event: str, arg: Any) -> None:
            if previous:
                previous(frame, event, arg)
            if event == "call" or event == "c_call":
                try:
                    handler = handlers[id(frame.f_code)]
                except KeyError:
                    keep.append(frame.f_code)
                    handler = handlers[id(frame.f_code)] = self._handler_for(frame)
                if handler is None or self._import:
                    return
            elif frame is self._import:
                handler = self._in_import
            else:
                return
            try:
                handler(frame, event, arg)
            except Exception as error:  # raised here, it would remove the hook and could be caught by the function
                self._failure = self._failure or error

        if previous is None:
            let_pause(hook)
        return hook

    def _handler_for(self, frame: FrameType) -> _Handler | None:
        code, package = frame.f_code, package_of(frame.f_globals)
        if code.co_filename.startswith(("<plait", os.path.dirname(__file__))):
            return None
        if is_user_namespace(frame.f_globals):
            return self._in_user_code
        if code in _ENVIRON_READS:
            return self._in_environ
        if code.co_name == "_find_and_load":
            return self._in_import
        if package == "random":
            return self._in_random
        if package in _COPIERS or (
            package in ("plait", "optree") and {"vars", "__dict__", "getattr"} & {*code.co_names}
        ):
            return self._in_reflection
        return None

    def _in_user_code(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "c_call":
            self._draws.builtin_called(frame, arg)
            if arg is getattr or arg is hasattr:
                for holder in reads_of(frame.f_code).name_holders:
                    for name in (frame.f_locals.get(holder), frame.f_globals.get(holder)):
                        if isinstance(name, str):
                            self._walk.float((("probe", str.__str__(name)),))
                self._settle()
        elif event == "call":
            code, walk = frame.f_code, self._walk
            if (id(code), id(frame.f_globals)) not in self._entered:
                self._entered[id(code), id(frame.f_globals)] = frame.f_globals
                self._first_entry(frame)
            variables = frame.f_locals
            for name, paths in reads_of(code).locals.items():
                value = variables.get(name)
                node = self._facts.known.get(id(value))
                if (node or not is_a(value, self._facts.leaf_type)) and (id(paths), id(node)) not in self._entered:
                    self._entered[id(paths), id(node)] = paths
                    for path in paths:
                        walk.read_name(name, node, _as_meant(path, frame))
            self._settle()

    def _first_entry(self, frame: FrameType) -> None:
        reads = reads_of(frame.f_code)
        for name in reads.stored:
            self._walk.store(name)
        if package_of(frame.f_globals) != "plait":  # whose globals are constants
            self._read_globals(frame, reads)
            self._facts.compares_identity |= reads.compares_identity
        for path in reads.floating:
            self._walk.float(_as_meant(path, frame))
        self._walk.run(frame.f_code)

    def _read_globals(self, frame: FrameType, reads: Reads) -> None:
        facts, walk = self._facts, self._walk
        namespace = facts.root(frame.f_globals, "globals()")
        for name, paths in reads.globals.items():
            found = walk.item(namespace, name)
            builtin = frame.f_builtins.get(name)
            if found is None and builtin is not None and not is_a(builtin, (type, BuiltinFunctionType)):
                found = walk.item(facts.root(frame.f_builtins, "builtins"), name)
            for path in paths:
                walk.read_name(name, found, _as_meant(path, frame))
        if {"globals", "eval", "exec"} & reads.globals.keys():
            for name in namespace.items:
                if not name.startswith("_") and (found := walk.item(namespace, name)):
                    walk.follow(found)
        for name in reads.imports:
            with suppress(ImportError):  # the import itself will report it
                name = resolve_name(name, frame.f_globals.get("__package__"))
                self._imported(sys.modules.get(name))
                self._imported(sys.modules.get(name.partition(".")[0]))

    def _in_import(self, frame: FrameType, event: str, arg: Any) -> None:
        """Code that runs on import runs once, so what it reads is of no account."""
        if event == "call":
            self._import = frame
        elif event == "return":
            self._import = None
            if arg is not None and (is_user_defined(arg) or package_of(vars(arg)) == "numpy"):
                self._imported(arg)
                self._settle()

    def _imported(self, module: Any) -> None:
        if is_a(module, ModuleType):
            self._walk.follow(self._facts.root(module, module.__name__))

    def _in_random(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "c_call":
            self._draws.builtin_called(frame, arg)

    def _in_environ(self, frame: FrameType, event: str, arg: Any) -> None:
        caller = frame
        while caller.f_back and package_of(caller.f_globals) in ("os", "collections"):
            caller = caller.f_back
        if event == "call" and is_user_namespace(caller.f_globals):
            if is_a(key := frame.f_locals.get("key"), str):
                self._walk.item(self._environ, _ENVIRON.encodekey(key))
            else:
                self._walk.follow(self._environ)
                self._settle()

    def _in_reflection(self, frame: FrameType, event: str, arg: Any) -> None:
        """A library that takes an object apart reads attributes that no code names."""
        if event == "call":
            names = frame.f_code.co_names
            for value in frame.f_locals.values():
                if (node := self._facts.known.get(id(value))) and not is_a(value, type):
                    if hasattr(type(value), "__dataclass_fields__"):
                        self._walk.follow(node, ANY)
                    elif "vars" in names or "__dict__" in names:
                        self._walk.follow(node, VARIABLES)
            self._settle()

    def _settle(self) -> None:
        self._walk.finish()
        self._draws.watch_new_objects()


def _as_meant(path: Path, frame: FrameType) -> Path:
    """Correct the last step of a path for the module that it is in."""
    if path[-1:] == (("len", None),) and "len" in frame.f_globals:
        return path[:-1]
    if ("attr", "__dict__") in path and package_of(frame.f_globals) == "plait":  # a Module listing its variables
        return path[: path.index(("attr", "__dict__"))] + VARIABLES
    return path

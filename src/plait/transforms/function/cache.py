"""The traces of one function, and the choice among them."""

import copy
import dataclasses
import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, Literal, overload

from plait.base.cache import Cache
from plait.base.errors import Error, user_line
from plait.base.forking import ProcessLock
from plait.compiler.simplify import simplify
from plait.core import context, scope
from plait.core.context import STATISTICS
from plait.core.graph import Graph
from plait.core.handler import Lowered
from plait.core.spec import Spec
from plait.transforms.function.arguments import OWNERS, Arguments, Interface
from plait.transforms.function.caller import MISS, counts, write_caller
from plait.transforms.function.direct import direct_caller
from plait.transforms.function.traced import Traced

MAX_TRACES = 64
_TRACES_BEFORE_WARNING = 8

_functions: "weakref.WeakSet[Function]" = weakref.WeakSet()


class RetraceWarning(UserWarning):
    """A function is traced again and again, so that compiling it costs more than it saves."""


class _Entry:
    def __init__(self, traced: Traced, key: Hashable) -> None:
        self.traced, self.key, self.context = traced, key, scope.current().context
        self.caller: Callable[..., Any] | None = None
        self.direct: Callable[..., Any] | Literal[False] | None = None
        self.owners: list[weakref.ref[Any]] = []


class _Traces(Cache[int, _Entry]):
    """The entries by age."""

    def __init__(self, owner: "Function") -> None:
        super().__init__(MAX_TRACES)
        self.owner = weakref.ref(owner)
        self.general = functools.partial(Function._find_and_call, weakref.proxy(owner))  # type: ignore[arg-type]
        self.by_key: dict[Hashable, list[_Entry]] = {}
        self.numbers = itertools.count(1)
        self.forgotten, self.adding = 0, ProcessLock()

    def add(self, entry: _Entry, leaves: Sequence[Any]) -> int:
        """Gives the number of traces made so far."""
        drop = functools.partial(_forget_dead, self.owner)
        entry.owners = [weakref.ref(leaf, drop) for leaf in leaves if isinstance(leaf, OWNERS)]
        self.put(number := next(self.numbers), entry)
        self._index()
        return number - self.forgotten

    def forget(self, is_stale: Callable[[_Entry], bool]) -> None:
        """These traces end through no fault of the function, so they do not count towards the warning."""
        for number, entry in list(self.items()):
            if is_stale(entry):
                with suppress(KeyError):  # another thread cleared it
                    del self[number]
                self.forgotten += 1
                self._index()
                self._unlink()

    def _index(self) -> None:
        by_key: dict[Hashable, list[_Entry]] = {}
        for each in list(self.values())[::-1]:
            by_key.setdefault(each.key, []).append(each)
        self.by_key = by_key

    def clear(self) -> None:
        self.forgotten += len(self)
        super().clear()
        self.by_key = {}
        self._unlink()

    def _unlink(self) -> None:
        if owner := self.owner():
            owner.__call__ = lambda *args, **kwargs: self.general(args, kwargs)


class Function:
    """A Python function that runs as compiled code. See `pt.function`."""

    __slots__ = ("__call__", "__dict__", "__weakref__", "_interface", "_traces")
    __call__: Callable[..., Any]
    """A slot, so that a call goes straight to the generated code of the last trace that has such code."""

    def __init__(self, interface: Interface) -> None:
        functools.update_wrapper(self, interface.fn, updated=())
        self._interface, self._traces = interface, _Traces(self)
        self._traces.clear()
        _functions.add(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Function":
        """A function with no traces yet, of a copy of the module or method that this one wraps."""
        memo[id(self)] = twin = Function(copy.copy(self._interface))  # the module may hold this very function
        twin.__wrapped__ = twin._interface.fn = copy.deepcopy(self._interface.fn, memo)  # type: ignore[attr-defined]
        return twin

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def lower(self, *args: Any, target: str | None = None, **kwargs: Any) -> Lowered:
        """The `graph`, `kernels` and `code` for such a call, without running it."""
        traced = Traced(self._arguments(args, kwargs))
        lowered = context.lowering_device(traced.device, target).lower(traced.graph, traced.reusable, target)
        return dataclasses.replace(lowered, graph=simplify(traced.graph))  # a device drops outputs that need no work

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        try:
            return Arguments(args, kwargs, self._interface)
        except Error as error:
            raise error.at(self._name) from None

    @property
    def _name(self) -> str:
        return self._interface.name

    def _find_and_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if scope.current().trace is not None:  # the outer trace must see what this one reads
            if self._interface.signature:
                args, kwargs = self._arguments(args, kwargs).as_tensors(args, kwargs)
            return self._interface.fn(*args, **kwargs)
        arguments = self._arguments(args, kwargs)
        for entry in (known := self._traces.by_key.get(arguments.key, ())):
            is_alive = all(owner() is not None for owner in entry.owners)  # or another object may have its id
            if is_alive and (result := self._try(entry, arguments)) is not MISS:
                return result
        counts.misses += 1
        previous = next(reversed(self._traces.values()), None)
        reason = previous and _what_changed(previous, arguments)
        traced = Traced(arguments)
        if traced.aliases not in (None, tuple(range(len(traced.aliases or ())))):
            traced = Traced(arguments, keeps_aliases=True)
        traced.require_own(arguments)
        entry, handles = _Entry(traced, arguments.key), traced.take_handles()
        # A value of a transform that the guard cannot find again is good for this call only.
        is_lasting = not any(value.handler.level for value in traced.constants)
        if (owner := scope.current().context) and not any(e.context is owner for e in list(self._traces.values())):
            owner.on_close(functools.partial(_forget_context, self._traces.owner, owner))
        with self._traces.adding():  # threads that traced at once take one entry, and so compile once
            newer = [each for each in self._traces.by_key.get(arguments.key, ()) if each not in known]
            twin = next((each for each in newer if each.traced.handles(arguments.leaves) is not None), None)
            entry, count = twin or entry, self._traces.add(entry, arguments.leaves) if is_lasting and not twin else 0
        if count == _TRACES_BEFORE_WARNING:
            message = f"{self._name} has been traced {_TRACES_BEFORE_WARNING} times, most lately because {reason}"
            file, _, line = user_line().rpartition(":")
            warnings.warn_explicit(message, RetraceWarning, file, int(line or 0))
        result = self._try(entry, arguments) if is_lasting else MISS
        if result is MISS:  # the function changed what it read
            return traced.call(handles)
        counts.hits -= 1
        return result

    def _try(self, entry: _Entry, arguments: Arguments) -> Any:
        active = scope.current()
        if arguments.copied:
            entry.traced.require_own(arguments)
        if active.frame is active.observer is active.executor is None and entry.traced.has_caller:
            entry.caller = entry.caller or write_caller(entry.traced, arguments.leaves, active)
            if (result := entry.caller(*arguments.leaves)) is not MISS:
                if entry.direct is None:
                    entry.direct = direct_caller(entry.caller, arguments, self._traces.general)
                self.__call__ = entry.direct or self.__call__
                return result
        handles = entry.traced.handles(arguments.leaves)
        counts.hits += handles is not None
        if active.frame is None and entry.traced.has_caller:
            entry.traced.executable  # noqa: B018, the device then uses this code for the graph
        return MISS if handles is None else entry.traced.call(handles)


class _Method(functools.partial[Any]):
    def lower(self, *args: Any, **kwargs: Any) -> Lowered:
        return self.func.lower(*self.args, *args, **kwargs)  # type: ignore[attr-defined]


def _what_changed(previous: _Entry, arguments: Arguments) -> str:
    old, new = previous.key, arguments.key
    assert isinstance(old, tuple) and isinstance(new, tuple)
    if old[0] != new[0]:
        return "the structure of its arguments changed"
    for position, name in enumerate(arguments.names()):
        if (was := old[position + 1]) != (now := new[position + 1]):
            if isinstance(was, Spec) and isinstance(now, Spec):
                return f"{name} went from {was} to {now}; name the sizes that vary with signature="
            return f"{name} changed; pass a value that varies as a tensor"
    if previous.traced.guard.check() is None:
        return f"of a change to {previous.traced.guard.explain()}"
    return "the device changed, or the shape of a captured tensor, or one that it reads as a Python value"


@overload
def function(
    fn: Callable[..., Any] | Graph,
    *,
    signature: Sequence[Spec] | None = None,
    output_names: Sequence[str] | None = None,
) -> Function: ...
@overload
def function(
    *, signature: Sequence[Spec] | None = None, output_names: Sequence[str] | None = None
) -> Callable[[Callable[..., Any]], Function]: ...
def function(fn: Any = None, *, signature: Any = None, output_names: Any = None) -> Any:
    """Compile `fn`, a function or a graph, to one native call. Also a decorator, of methods too.

    It is traced for each new kind of call: the shapes and dtypes of tensors, the values of other arguments, and the
    globals and attributes that it reads. With a `signature`, one trace serves all the sizes that it names.
    `output_names` names the resulting tensors in its graph, which otherwise go by dict key or number.
    """
    if fn is None:
        return functools.partial(function, signature=signature, output_names=output_names)
    try:
        return Function(Interface(fn, signature, output_names))
    except Error as error:
        raise error.at("function") from None


def _forget_dead(function: "weakref.ref[Function]", dead: object) -> None:
    if owner := function():
        owner._traces.forget(lambda entry: any(each is dead for each in entry.owners))


def _forget_context(function: "weakref.ref[Function]", closed: context.Context) -> None:
    if found := function():
        found._traces.forget(lambda entry: entry.context is closed)


def forget_traces(device_type: str) -> None:
    """Make every function that runs on that type of device compile again."""
    for each in list(_functions):
        each._traces.forget(lambda entry: device_type in entry.traced.device_types)


def _traces_by_function() -> dict[str, int]:
    result: dict[str, int] = {}
    for each in list(_functions):
        if each._traces:
            result[each._name] = result.get(each._name, 0) + len(each._traces)
    return result


STATISTICS.update(hits=lambda: counts.hits, misses=lambda: counts.misses, traces=_traces_by_function)

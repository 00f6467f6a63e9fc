"""The traces of one function, and the choice among them."""

import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, overload

from plait.base.cache import Cache
from plait.base.errors import Error, InvalidArgument, user_line
from plait.core import context, scope
from plait.core.context import STATISTICS
from plait.core.handler import Lowered
from plait.core.spec import Spec
from plait.transforms.function.arguments import Arguments
from plait.transforms.function.caller import MISS, write_caller
from plait.transforms.function.traced import Traced

MAX_TRACES = 64
_TRACES_BEFORE_WARNING = 8

_functions: "weakref.WeakSet[Function]" = weakref.WeakSet()
_counts = {"hits": 0, "misses": 0}


class RetraceWarning(UserWarning):
    """A function is traced again and again, so that compiling it costs more than it saves."""


class _Entry:
    def __init__(self, traced: Traced, key: Hashable) -> None:
        self.traced, self.key = traced, key
        self.caller: Callable[[Sequence[Any]], Any] | None = None


def _no_trace(leaves: Sequence[Any]) -> Any:
    return MISS


class _Traces(Cache[int, _Entry]):
    """The entries by age. `recent` is the caller of the last one used, if its arguments were all leaves."""

    def __init__(self) -> None:
        super().__init__(MAX_TRACES)
        self.recent: Callable[[Sequence[Any]], Any] = _no_trace
        self.by_key: dict[Hashable, list[_Entry]] = {}
        self.numbers = itertools.count(1)

    def add(self, entry: _Entry) -> int:
        """Gives the number of traces made so far."""
        self.put(number := next(self.numbers), entry)
        by_key: dict[Hashable, list[_Entry]] = {}
        for each in list(self.values())[::-1]:
            by_key.setdefault(each.key, []).append(each)
        self.by_key = by_key
        return number

    def clear(self) -> None:
        super().clear()
        self.recent, self.by_key = _no_trace, {}


class Function:
    """A Python function that runs as compiled code. See `pt.function`."""

    __slots__ = ("__dict__", "__weakref__", "_fn", "_signature", "_traces")

    def __init__(self, fn: Callable[..., Any], signature: Sequence[Spec] | None) -> None:
        if not callable(fn):
            raise InvalidArgument(f"it takes a function, not {type(fn).__name__}").at("function")
        if signature is not None and not all(isinstance(spec, Spec) for spec in signature):
            raise InvalidArgument("a signature is a list of pt.Spec").at("function")
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._signature, self._traces = fn, signature and tuple(signature), _Traces()
        _functions.add(self)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = MISS if kwargs else self._traces.recent(args)
        if result is MISS:
            return self._find_and_call(args, kwargs)
        _counts["hits"] += 1
        return result

    def lower(self, *args: Any, target: str | None = None, **kwargs: Any) -> Lowered:
        """The `graph`, `kernels` and `code` for such a call, without running it."""
        traced = Traced(self._fn, self._arguments(args, kwargs))
        return context.lowering_device(traced.device, target).lower(traced.graph, traced.reusable, target)

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        try:
            return Arguments(args, kwargs, self._signature)
        except Error as error:
            raise error.at(self._name) from None

    @property
    def _name(self) -> str:
        return getattr(self, "__qualname__", type(self._fn).__name__)

    def _find_and_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if scope.current().trace is not None:  # the outer trace must see what this one reads
            return self._fn(*args, **kwargs)
        arguments = self._arguments(args, kwargs)
        for entry in self._traces.by_key.get(arguments.key, ()):
            if (result := self._try(entry, arguments)) is not MISS:
                _counts["hits"] += 1
                return result
        _counts["misses"] += 1
        previous = next(reversed(self._traces.values()), None)
        reason = previous and _what_changed(previous, arguments, self._fn)
        traced = Traced(self._fn, arguments)
        entry, handles = _Entry(traced, arguments.key), traced.take_handles()
        # A value of a transform that the guard cannot find again is good for this call only.
        is_lasting = not any(value.handler.level for value in traced.constants)
        if is_lasting and self._traces.add(entry) == _TRACES_BEFORE_WARNING:
            message = f"{self._name} has been traced {_TRACES_BEFORE_WARNING} times, most lately because {reason}"
            file, _, line = user_line().rpartition(":")
            warnings.warn_explicit(message, RetraceWarning, file, int(line or 0))
        result = self._try(entry, arguments) if is_lasting else MISS
        return traced.call(handles) if result is MISS else result  # the function may have changed what it read

    def _try(self, entry: _Entry, arguments: Arguments) -> Any:
        active = scope.current()
        if active.frame is None:
            entry.caller = entry.caller or write_caller(entry.traced, arguments.leaves, active)
            if (result := entry.caller(arguments.leaves)) is not MISS:
                if arguments.is_flat:
                    self._traces.recent = entry.caller
                return result
        handles = entry.traced.handles(arguments.leaves)
        return MISS if handles is None else entry.traced.call(handles)


class _Method(functools.partial[Any]):
    def lower(self, *args: Any, **kwargs: Any) -> Lowered:
        return self.func.lower(*self.args, *args, **kwargs)  # type: ignore[attr-defined]


def _what_changed(previous: _Entry, arguments: Arguments, fn: Callable[..., Any]) -> str:
    old, new = previous.key, arguments.key
    assert isinstance(old, tuple) and isinstance(new, tuple)
    if old[0] != new[0]:
        return "the structure of its arguments changed"
    for position, name in enumerate(arguments.names(fn)):
        if (was := old[position + 1]) != (now := new[position + 1]):
            if isinstance(was, Spec) and isinstance(now, Spec):
                return f"{name} went from {was} to {now}; name the sizes that vary with signature="
            return f"{name} changed; pass a value that varies as a tensor"
    if previous.traced.guard.check() is None:
        return f"of a change to {previous.traced.guard.explain()}"
    return "the device, or the shape of a captured tensor, changed"


@overload
def function(fn: Callable[..., Any], *, signature: Sequence[Spec] | None = None) -> Function: ...
@overload
def function(*, signature: Sequence[Spec] | None = None) -> Callable[[Callable[..., Any]], Function]: ...
def function(fn: Callable[..., Any] | None = None, *, signature: Sequence[Spec] | None = None) -> Any:
    """Compile `fn` to one native call. Also a decorator, of methods too.

    It is traced for each new kind of call: the shapes and dtypes of tensors, the values of other arguments, and the
    globals and attributes that it reads. With a `signature`, one trace serves all the sizes that it names.
    """
    return functools.partial(function, signature=signature) if fn is None else Function(fn, signature)


def _traces_by_function() -> dict[str, int]:
    result: dict[str, int] = {}
    for each in list(_functions):
        if each._traces:
            result[each._name] = result.get(each._name, 0) + len(each._traces)
    return result


STATISTICS.update(hits=lambda: _counts["hits"], misses=lambda: _counts["misses"], traces=_traces_by_function)

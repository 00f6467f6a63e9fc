"""What surrounds the running code: the active trace, variable bindings, device, context and executor."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from plait.base.errors import Cancelled

if TYPE_CHECKING:
    from plait.core.cancellation import Cancellation
    from plait.core.context import Context
    from plait.core.executor import Executor
    from plait.core.handler import Device, Handler
    from plait.core.state import Frame
    from plait.core.trace import Trace


class Scope(NamedTuple):
    frame: "Frame | None" = None
    trace: "Trace | None" = None
    observer: "Callable[[Device], Handler] | None" = None
    """Gives the handler that stands in front of a device, for debugging and profiling."""
    executor: "Executor | None" = None
    """Set only if it is asynchronous."""
    cancellations: "tuple[Cancellation, ...]" = ()
    device: "Device | None" = None
    context: "Context | None" = None
    placement: str = "silent"
    cores: tuple[int, int] = (0, 1)
    """Which of how many equal shares of the cores this thread has, as a member of a parallel device."""

    def is_direct(self) -> bool:
        """Whether it puts nothing between an op and its device."""
        return not (self.trace or self.observer or self.executor or self.cancellations)


ROUTE = slice(1, None)
"""The fields that an op's way to its handler depends on. A frame matters only to variables."""
SITE = slice(Scope._fields.index("device"), None)
"""The fields that say where ops run. A short cut is good wherever they are the same and nothing stands in between."""

PLAIN = Scope()
_PLACES = {name: place for place, name in enumerate(Scope._fields)}
_scope = ContextVar("plait_scope", default=PLAIN)
current, enter, leave = _scope.get, _scope.set, _scope.reset


class setting(AbstractContextManager[None]):
    """Gives a context variable a value until the block ends."""

    __slots__ = ("token", "value", "variable")

    def __init__(self, variable: ContextVar[Any], value: Any) -> None:
        self.variable, self.value = variable, value

    def __enter__(self) -> None:
        self.token = self.variable.set(self.value)

    def __exit__(self, *error: object) -> None:
        self.variable.reset(self.token)


class changed(AbstractContextManager[None]):
    """Change some fields for this thread or task, until the block ends."""

    __slots__ = ("fields", "token")

    def __init__(self, **fields: Any) -> None:
        self.fields = fields

    def __enter__(self) -> None:
        self.token = enter(_with(self.fields))

    def __exit__(self, *error: object) -> None:
        leave(self.token)


def _with(fields: dict[str, Any]) -> Scope:
    values = list(current())  # several times as quick as `_replace`
    for name in fields:
        values[_PLACES[name]] = fields[name]
    new = tuple.__new__(Scope, values)
    return PLAIN if new == PLAIN else new


_pushed: ContextVar[tuple[Scope, ...]] = ContextVar("plait_pushed", default=())


def push(**fields: Any) -> None:
    """`changed`, for an object that several threads may enter at once. `pop` undoes it."""
    _pushed.set((*_pushed.get(), current()))
    enter(_with(fields))


def pop() -> None:
    *outer, last = _pushed.get()
    _pushed.set(tuple(outer))
    enter(last)


def require_uncancelled() -> None:
    """Whatever waits or loops for long calls this several times a second."""
    for cancellation in current().cancellations:
        if cancellation.cancelled:
            raise Cancelled("the work was cancelled")


_line: ContextVar[str | None] = ContextVar("plait_line", default=None)
blamed = _line.get
"""The user's line on whose behalf ops are issued, where that is not on the stack: in a replay or a backward pass."""


def blaming(line: str | None) -> AbstractContextManager[None]:
    return setting(_line, line)


_is_storing = ContextVar("plait_storing", default=False)
is_storing = _is_storing.get
"""Whether a value is on its way into a variable or a file. A device with copies may then give one, if they agree."""


def storing() -> AbstractContextManager[None]:
    return setting(_is_storing, True)

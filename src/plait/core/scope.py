"""What surrounds the running code: the active trace, variable bindings, device and context."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from plait.core.context import Context
    from plait.core.handler import Device, Handler
    from plait.core.state import Frame
    from plait.core.trace import Trace


class Scope(NamedTuple):
    trace: "Trace | None" = None
    frame: "Frame | None" = None
    device: "Device | None" = None
    context: "Context | None" = None
    observer: "Callable[[Device], Handler] | None" = None
    """Gives the handler that stands in front of a device, for debugging and profiling."""


PLAIN = Scope()
_scope = ContextVar("plait_scope", default=PLAIN)
current = _scope.get


@contextmanager
def changed(**fields: Any) -> Iterator[None]:
    """Change some fields for this thread or task, until the block ends."""
    token = _scope.set(current()._replace(**fields))
    try:
        yield
    finally:
        _scope.reset(token)


_line: ContextVar[str | None] = ContextVar("plait_line", default=None)
blamed = _line.get
"""The user's line on whose behalf ops are issued, where that is not on the stack: in a replay or a backward pass."""


@contextmanager
def blaming(line: str | None) -> Iterator[None]:
    token = _line.set(line)
    try:
        yield
    finally:
        _line.reset(token)

"""What surrounds the running code: the active trace, variable bindings, device and context."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from plait.core.context import Context
    from plait.core.handler import Device
    from plait.core.state import Frame
    from plait.core.trace import Trace


class Scope(NamedTuple):
    trace: "Trace | None" = None
    frame: "Frame | None" = None
    device: "Device | None" = None
    context: "Context | None" = None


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

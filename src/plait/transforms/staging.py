"""Tracing a user's function, with the variables that it touches turned into inputs and outputs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from plait.core import scope
from plait.core.handler import Transform
from plait.core.state import Cell, Frame, write_all
from plait.core.trace import Trace
from plait.core.value import Value


class Staging(Frame):
    """`bound` has a placeholder for each variable from outside that was read, and `written` each one's last value."""

    def __init__(self) -> None:
        super().__init__()
        self.trace = Trace()

    def _is_local(self, cell: Cell) -> bool:
        """Whether the variable was made in this trace, and so lives and dies with one call."""
        return cell.value is not None and cell.value.handler.level >= self.trace.level

    def read_outside(self, cell: Cell) -> Value:
        if self._is_local(cell):
            return cell.stored()
        if cell.value is not None and isinstance(cell.value.handler, Transform):
            cell.value.handler.require_open()
        return self.bound.setdefault(cell, self.trace.placeholder(cell.spec))

    @contextmanager
    def active(self) -> Iterator[None]:
        with scope.changed(frame=self), self.trace.active():
            yield
        self.written = {cell: value for cell, value in self.written.items() if not self._is_local(cell)}
        for cell in self.written:  # so that its memory can be reused, and a branch can leave it as it is
            self.read_outside(cell)


def pass_on(frame: Frame, unwrap: Callable[[Value], Value]) -> None:
    """Repeat outside a transform the assignments, and the changes in place, that were made inside it."""
    if frame.written:
        write_all({cell: unwrap(value) for cell, value in frame.written.items()})
    for tensor, old in frame.rebound.values():
        new, tensor._value = tensor._value, old
        tensor._rebind(unwrap(new))

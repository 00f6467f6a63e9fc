"""Plait's errors. Each is also the built-in that a Python programmer would catch."""

import os
import sys
from types import FrameType
from typing import Self

__all__ = [
    "AlreadyExists",
    "Cancelled",
    "DataLoss",
    "DeadlineExceeded",
    "Error",
    "FailedPrecondition",
    "Internal",
    "InvalidArgument",
    "NotFound",
    "OutOfRange",
    "ResourceExhausted",
    "Unauthenticated",
    "Unavailable",
    "Unimplemented",
]

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MAX_FILES = 4096


class _Ours(dict[str, bool]):
    """By file name. A look-up is no call, so the hook that watches a trace does not run for it."""

    def __missing__(self, name: str) -> bool:
        if len(self) > _MAX_FILES:
            self.clear()
        self[name] = found = name.startswith((_PACKAGE, "<plait"))
        return found


_ours = _Ours()


def is_ours(frame: FrameType) -> bool:
    return _ours[frame.f_code.co_filename]


def user_line() -> str:
    """The `file:line` of the innermost caller outside Plait."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _ours[frame.f_code.co_filename]:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "<unknown>"


class Error(Exception):
    """The base of every error that Plait raises."""

    reason: str | None = None
    is_placed = False
    """It comes from a queued op, and names the line that issued it, wherever it is raised."""

    def at(self, call: str, line: str | None = None) -> Self:
        """Put the user's line and the failed call before the reason, in place of any inner call named so far."""
        if self.is_placed:
            return self
        if self.reason is None:
            self.reason = str(self)
        self.args = (f"{line or user_line()}: {call}: {self.reason}",)
        return self


class InvalidArgument(Error, ValueError, TypeError):
    """A shape, dtype, attribute or other argument is wrong."""


class OutOfRange(Error, IndexError):
    """An index lies outside its axis."""


class NotFound(Error, FileNotFoundError, LookupError):
    """No device, op, resource or file has that name."""


class AlreadyExists(Error, FileExistsError):
    """That name is in use."""


class FailedPrecondition(Error, RuntimeError):
    """The call is not possible in the present state, such as reading a tensor while it is traced."""


class Unimplemented(Error, NotImplementedError):
    """The op has no kernel or rule for this case."""


class Unavailable(Error, ConnectionError):
    """A peer is dead or cannot be reached."""


class DeadlineExceeded(Error, TimeoutError):
    """A wait ran out of time."""


class Cancelled(Error, InterruptedError):
    """The work was cancelled."""


class Unauthenticated(Error, PermissionError):
    """A key or token was refused."""


class ResourceExhausted(Error, MemoryError):
    """Memory, or a stated limit, ran out."""


class DataLoss(Error, OSError):
    """Stored data is damaged."""


class Internal(Error, RuntimeError):
    """Plait, or a plug-in, broke one of its own rules."""

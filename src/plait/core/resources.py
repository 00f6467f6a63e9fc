"""Named objects that a device keeps, such as shared variables and plug-ins' state."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

from plait.base.errors import AlreadyExists, InvalidArgument, NotFound

T = TypeVar("T")
Close = Callable[[Any], object] | None


class Resources:
    """Objects by container and name. `close(obj)` is called once, when the object is deleted or its context closes."""

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._kept: dict[tuple[str, str], tuple[Any, Close]] = {}
        self._making: dict[tuple[str, str], threading.RLock] = {}

    def create(self, name: str, obj: T, container: str = "", close: Close = None) -> T:
        """Keep an object under a name that is not in use in that container."""
        if close is not None and not callable(close):
            raise InvalidArgument(f"close must be a function, not {type(close).__name__}")
        if self._kept.setdefault(_key(name, container), entry := (obj, close)) is not entry:
            raise AlreadyExists(f"{self._owner} already has {_described(name, container)}")
        return obj

    def get(self, name: str, container: str = "") -> Any:
        try:
            return self._kept[_key(name, container)][0]
        except KeyError:
            raise NotFound(f"{self._owner} does not have {_described(name, container)}") from None

    def get_or_create(self, name: str, factory: Callable[[], T], container: str = "", close: Close = None) -> T:
        """The object of that name, which `factory()` makes if there is none. Threads that race get the same one."""
        key = _key(name, container)
        while (entry := self._kept.get(key)) is None:
            with (lock := self._making.setdefault(key, threading.RLock())):
                if self._making.get(key) is lock:  # else its holder has finished, or failed
                    try:
                        if key not in self._kept:
                            return self.create(name, factory(), container, close)
                    finally:
                        self._making.pop(key, None)
        return entry[0]

    def delete(self, name: str, container: str = "") -> None:
        if not self._drop(_key(name, container)):
            raise NotFound(f"{self._owner} does not have {_described(name, container)}")

    def clear(self, container: str | None = "") -> None:
        """Delete all that is in a container, or with None in every one, the newest first, even if a `close` raises."""
        with ExitStack() as stack:
            for key in list(self._kept):
                if container in (None, key[0]):
                    stack.callback(self._drop, key)

    def _drop(self, key: tuple[str, str]) -> bool:
        obj, close = entry = self._kept.pop(key, _ABSENT)
        if close is not None:
            close(obj)
        return entry is not _ABSENT


_ABSENT = (None, None)


def _key(name: str, container: str) -> tuple[str, str]:
    if not isinstance(name, str) or not name or not isinstance(container, str):
        raise InvalidArgument(f"a resource has a name and a container that are strings, not {name!r} and {container!r}")
    return container, name


def _described(name: str, container: str) -> str:
    return f"a resource named {name!r}" + f" in the container {container!r}" * bool(container)

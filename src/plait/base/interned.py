"""Objects of which there is one for each value, so that comparing and hashing them costs nothing."""

import threading
from typing import Any, Self
from weakref import WeakValueDictionary

from plait.base.forking import hold_during_fork

_instances: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_lock = threading.RLock()
hold_during_fork(lambda: _lock)


class Interned:
    """Calling a subclass with equal arguments gives the same object, built once by `_build`."""

    __slots__ = ("__weakref__",)

    def __new__(cls, *fields: Any) -> Self:
        found = _instances.get(key := (cls, *fields))
        return cls._by_key(key, fields) if found is None else found

    @classmethod
    def _by_key(cls, key: tuple[Any, ...], fields: tuple[Any, ...]) -> Self:
        """The key lives as long as the object does, so it must hold nothing that holds the object."""
        found = _instances.get(key)
        if found is None:
            made = object.__new__(cls)
            made._build(*fields)
            with _lock:
                found = _instances.setdefault(key, made)
        return found

    def _build(self, *fields: Any, **named: Any) -> None:
        raise NotImplementedError

    def __deepcopy__(self, memo: object) -> Self:
        return self

"""Objects of which there is one for each value, so that comparing and hashing them costs nothing."""

import os
import threading
from collections.abc import Hashable
from typing import Any, Self
from weakref import WeakValueDictionary

_instances: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


class Interned:
    """Calling a subclass with equal arguments gives the same object, built once by `_build`."""

    __slots__ = ("__weakref__",)

    def __new__(cls, *fields: Any) -> Self:
        key = (cls, *fields)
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

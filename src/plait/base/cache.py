"""Bounded caches that can be counted and cleared together."""

from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakValueDictionary

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_all: WeakValueDictionary[int, "Cache[Any, Any]"] = WeakValueDictionary()


class Cache(OrderedDict[K, V]):
    """A dict that drops its oldest entry when full. Reading costs what a dict's does, and needs no lock."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit
        _all[id(self)] = self

    def put(self, key: K, value: V) -> V:
        self[key] = value
        with suppress(KeyError):  # another thread cleared it
            while len(self) > self.limit:
                self.popitem(last=False)
        return value


def all_caches() -> list[Cache[Any, Any]]:
    return [cache for ref in _all.valuerefs() if (cache := ref()) is not None]

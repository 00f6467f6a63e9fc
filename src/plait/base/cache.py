"""Bounded caches that can be counted and cleared together."""

import functools
import sys
from collections import OrderedDict
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

__all__ = ["Cache", "all_caches", "cached_property", "clear_all"]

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
        try:
            while len(self) > self.limit:
                self.popitem(last=False)
        except KeyError:  # another thread cleared it
            pass
        return value


if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """Without Python 3.11's lock, which all instances share and a forked child may inherit held."""

        def __get__(self, instance, owner=None):
            return self if instance is None else instance.__dict__.setdefault(self.attrname, self.func(instance))


def clear_all() -> None:
    """A function of its own, so that no variable holds the last cache, and its owner, during a later collection."""
    for each in all_caches():
        each.clear()


def all_caches() -> list[Cache[Any, Any]]:
    return [cache for ref in _all.valuerefs() if (cache := ref()) is not None]

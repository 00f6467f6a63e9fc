"""Finds what has been made from graphs, so that a graph which outlives a device does not keep it or its code."""

from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakValueDictionary


class Derived(dict[Hashable, Any]):
    """What handlers have made from one graph."""

    def __init__(self) -> None:
        _all[id(self)] = self


_all: WeakValueDictionary[int, Derived] = WeakValueDictionary()


def forget_derived(is_stale: Callable[[Any], bool]) -> None:
    """Drop every entry whose value, key, or a part of whose key is stale."""
    for ref in _all.valuerefs():
        derived: dict[Hashable, Any] = ref() or {}
        for key, made in derived.copy().items():
            if any(map(is_stale, (made, *key) if type(key) is tuple else (made, key))):
                derived.pop(key, None)

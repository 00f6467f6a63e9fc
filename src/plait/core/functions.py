"""A context's functions by name, which `pt.execute` can call."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from plait.base.errors import AlreadyExists, InvalidArgument, NotFound


class Functions(Mapping[str, Callable[..., Any]]):
    def __init__(self) -> None:
        self._known: dict[str, Callable[..., Any]] = {}

    def add(self, name: str, fn: Callable[..., Any]) -> None:
        """Adding a function again under its name does nothing."""
        if not isinstance(name, str) or not name or not callable(fn):
            raise InvalidArgument(f"it takes a name and a function, not {name!r} and {fn!r}").at("functions.add")
        if name in importlib.import_module("plait").list_ops():
            raise AlreadyExists(f"there is already an op named {name!r}").at("functions.add")
        if self._known.setdefault(name, fn) != fn:
            raise AlreadyExists(f"there is already another function named {name!r}").at("functions.add")

    def __getitem__(self, name: str) -> Callable[..., Any]:
        try:
            return self._known[name]
        except KeyError:
            raise _NoFunction(f"there is no function named {name!r}; the functions are {list(self)}") from None

    def __contains__(self, name: object) -> bool:
        return name in self._known

    def __delitem__(self, name: str) -> None:
        self[name]
        self._known.pop(name, None)

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._known))

    def __len__(self) -> int:
        return len(self._known)


class _NoFunction(NotFound, KeyError):
    """Both kinds, since a mapping's `get` expects `KeyError`."""

"""Notice draws from Python's and NumPy's random generators, which a trace would freeze into constants."""

import _random
import random
import sys
from itertools import islice
from types import FrameType
from typing import Any

from plait.base.errors import FailedPrecondition
from plait.transforms.guards.facts import Facts, dump
from plait.transforms.guards.origin import is_user_namespace, package_of

_GLOBAL = random.random.__self__  # type: ignore[attr-defined]


class Draws:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._examined = 0
        self._states: list[tuple[Any, bytes]] = []
        self._seeded: list[object] = []
        self._first: str | None = None

    def watch_new_objects(self) -> None:
        """NumPy's draws raise no profile event, so keep the state of each generator that the trace can reach."""
        known = self._facts.known
        if len(known) == self._examined:
            return
        if (module := sys.modules.get("numpy.random")) and hasattr(module, "RandomState"):
            for node in islice(reversed(known.values()), len(known) - self._examined):
                if issubclass(type(node.value), (module.Generator, module.RandomState, module.BitGenerator)):
                    self._states.append((node.value, _state(node.value)))
        self._examined = len(known)

    def builtin_called(self, frame: FrameType, builtin: Any) -> None:
        owner = getattr(builtin, "__self__", None)
        if isinstance(owner, _random.Random):
            if builtin.__name__ == "seed":
                is_older = owner is _GLOBAL or id(owner) in self._facts.known
                if not is_older and frame.f_locals.get("a") is not None:  # the argument of Random.seed
                    self._seeded.append(owner)
            elif builtin.__name__ in ("random", "getrandbits") and owner not in self._seeded:
                self._drew(frame)
        elif getattr(builtin, "__name__", None) == "urandom":
            self._drew(frame, entropy=True)

    def _drew(self, frame: FrameType, entropy: bool = False) -> None:
        while frame.f_back and package_of(frame.f_globals) in ("random", "secrets"):
            frame = frame.f_back
        if entropy and "RandomState" in frame.f_code.co_names:
            return  # RandomState(seed) takes entropy, then discards it
        if self._first is None and is_user_namespace(frame.f_globals):
            self._first = f"{frame.f_code.co_filename}:{frame.f_lineno}: the function drew random numbers in Python"

    def raise_if_any(self) -> None:
        for generator, state in self._states:
            if self._first is None and _state(generator) != state:
                self._first = f"the function drew from a NumPy {type(generator).__name__}"
        if self._first:
            raise FailedPrecondition(
                f"{self._first} while it was traced, so every call would repeat that draw; "
                "use pt.random, or draw outside the function and pass the result in"
            )


def _state(generator: Any) -> bytes:
    if hasattr(generator, "get_state"):
        return dump(generator.get_state(legacy=False))
    return dump(getattr(generator, "bit_generator", generator).state)

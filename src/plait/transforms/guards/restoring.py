"""Undo `self.h = self.h + x`, which would leave a tensor of an ended trace where a real one was."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

from plait.transforms.guards.facts import MISSING, Facts, Node, attributes_of, contents
from plait.transforms.guards.keys import is_a


def restore(node: Node, facts: Facts, is_lost: Callable[[Any], bool]) -> Iterator[str]:
    """Return to the node's snapshot wherever it had a tensor and now has a lost one. Gives the names of the places."""
    value = node.value

    def replaced(before: dict[Any, Any], now: dict[Any, Any]) -> list[Any]:
        changed = [key for key, old in before.items() if now.get(key, MISSING) is not old]
        held = [key for key in changed if any(is_a(x, facts.leaf_type) for x in _inside(before[key]))]
        return [key for key in held if any(is_a(x, facts.leaf_type) and is_lost(x) for x in _inside(now.get(key)))]

    for name in replaced(node.attributes, attributes_of(value) if node.attributes else {}):
        (setattr if is_a(value, (type, ModuleType)) else object.__setattr__)(value, name, node.attributes[name])
        yield f"the attribute {name}"
    if is_a(value, dict):
        for key in replaced(node.items, contents(value)):
            value[key] = node.items[key]
            yield key if node.label == "globals()" else f"the item {key!r}"
    elif is_a(value, (list, deque)) and replaced(dict(enumerate(node.items)), dict(enumerate(contents(value)))):
        value.clear()
        value.extend(node.items)
        yield f"an item of a {type(value).__name__}"
    for index, old in node.cells.items():
        cell = value.__closure__[index]
        with suppress(ValueError):  # the cell has been emptied
            if replaced({index: old}, {index: cell.cell_contents}):
                cell.cell_contents = old
                yield value.__code__.co_freevars[index]


def _inside(value: Any) -> Iterator[Any]:
    """The value, and all that it holds through containers and dataclasses."""
    pending, seen = [value], set()
    while pending:
        if id(value := pending.pop()) not in seen:
            seen.add(id(value))
            yield value
            items = attributes_of(value) if hasattr(type(value), "__dataclass_fields__") else contents(value)
            pending += items.values() if type(items) is dict else items or ()

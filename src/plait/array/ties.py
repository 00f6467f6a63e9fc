"""Which places of a module's copy stand for one variable.

A tied weight's gradient is at each of its places. Arithmetic on the tree makes those separate tensors, so the modules
in it carry a note, as part of their structure, that tells the places apart from those of unrelated weights.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import optree

from plait.array.containers import Container
from plait.array.tensor import Tensor
from plait.array.variable import Variable

NAMESPACE = "plait"
NOTE = "_ties"
"""An attribute with, for each of a module's own leaves, None or a variable's id and which of its places this is."""

_BLANK = Tensor.__new__(Tensor)


def noted(structure: optree.PyTreeSpec, leaves: Sequence[Any]) -> optree.PyTreeSpec:
    """The structure with new notes, on the leaves that are one variable."""
    counts, seen = Counter(id(leaf) for leaf in leaves if isinstance(leaf, Variable)), Counter[int]()
    copy = structure.unflatten([_BLANK if isinstance(leaf, Variable) else leaf for leaf in leaves])
    for (holder, position), owner in zip(list(_places(copy, None)), map(id, leaves), strict=True):
        if holder is not None:
            notes = (*vars(holder).pop(NOTE, ())[:position], (owner, seen[owner]) if counts[owner] > 1 else None)
            vars(holder).update({NOTE: notes} if len(counts) < counts.total() else {})
        seen[owner] += 1
    return optree.tree_structure(copy, namespace=NAMESPACE)


def has_ties(leaves: Sequence[Any]) -> bool:
    variables = [id(leaf) for leaf in leaves if isinstance(leaf, Variable)]
    return len(set(variables)) < len(variables)


def is_noted(node: Any) -> bool:
    return isinstance(node, Container) and NOTE in vars(node)


def repeats(tree: Any) -> list[bool]:
    """For each leaf, whether it is a later place of a tied weight. Two copies of a module in one tree both count."""
    first: dict[int, int] = {}
    notes = [getattr(holder, NOTE, ())[position : position + 1] for holder, position in _places(tree, None)]
    return [any(first.setdefault(owner, turn) != turn for owner, turn in filter(None, note)) for note in notes]


def _places(node: Any, holder: Container | None) -> Iterator[tuple[Container | None, int]]:
    """For each leaf, the innermost module that holds it, and its position among that module's own leaves."""
    position = 0
    for child in optree.tree_leaves(node, lambda x: x is not holder and isinstance(x, Container), namespace=NAMESPACE):
        if isinstance(child, Container):
            yield from _places(child, child)
        else:
            yield holder, position
            position += 1

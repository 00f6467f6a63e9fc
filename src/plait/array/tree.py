"""Nested tuples, lists, dicts, dataclasses and modules. None is a tree with no leaves, and dicts keep their order."""

import builtins
import dataclasses
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, partial
from types import FunctionType
from typing import Any

import optree

from plait.array import ties
from plait.array.containers import Container, Parameters
from plait.array.tensor import Tensor
from plait.array.variable import Variable
from plait.base.errors import InvalidArgument

__all__ = ["flatten", "leaves", "map", "unflatten"]

Structure = optree.PyTreeSpec

MAX_DEPTH = 100

_NAMESPACE = ties.NAMESPACE
_ordered = optree.dict_insertion_ordered(True, namespace=_NAMESPACE)
_ordered.__enter__()  # for good, and for our namespace alone
_HOLDERS, _SETTINGS = (Tensor, Container), {bool, int, float, str, type(None), FunctionType}
_seen: set[type] = set()
_copies = weakref.WeakValueDictionary[int, Container]()
optree.register_pytree_node(Parameters, lambda items: (items, None), lambda _, items: list(items), namespace=_NAMESPACE)


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    """The leaves, and a structure whose `unflatten(leaves)` builds such a tree again."""
    try:
        found, structure = optree.tree_flatten(tree, is_leaf, namespace=_NAMESPACE)
        is_deep = structure.num_nodes - structure.num_leaves > MAX_DEPTH and _depth(structure) > MAX_DEPTH
    except RecursionError:
        is_deep = True
    if is_deep:
        raise InvalidArgument(f"a tree may be nested {MAX_DEPTH} deep, and may not hold itself")
    if _seen.issuperset(builtins.map(type, found)):
        return found, structure
    new = set(builtins.map(type, found)) - _seen
    return flatten(tree, is_leaf) if any(list(builtins.map(_register, new))) else (found, structure)


def unflatten(structure: Structure, items: Iterable[Any]) -> Any:
    """The tree of that structure with these leaves."""
    return structure.unflatten(items)


def leaves(tree: Any) -> list[Any]:
    """The leaves, in order."""
    return flatten(tree)[0]


def matching_leaves(structure: Structure, tree: Any) -> list[Any]:
    """What `tree` has at each leaf of `structure`."""
    try:
        return structure.flatten_up_to(tree)
    except ValueError:
        outlines = _outline(structure), _outline(flatten(tree)[1])
        raise InvalidArgument("the trees differ in structure: {:.500} and {:.500}".format(*outlines)) from None


def _outline(structure: Structure) -> str:
    """Such as `(*, {'w': *})`, without the names of optree's own classes."""
    inside = str(structure).removeprefix("PyTreeSpec(").removesuffix(")").rsplit(", namespace=", 1)[0]
    return inside.replace("CustomTreeNode", "")


def map(fn: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A tree like the first, of `fn` applied to the leaves that the trees have at each place."""
    found, structure = flatten(tree)
    if ties.has_ties(found):
        structure = ties.noted(structure, found)
    return structure.unflatten(builtins.map(fn, found, *[matching_leaves(structure, other) for other in others]))


def is_container(node: Any) -> bool:
    return isinstance(node, Container)


def flatten_values(tree: Any) -> tuple[list[Any], Structure, list[tuple[str, Any]]]:
    """Containers stay whole, but for copies that hold no variable, such as gradients. Also gives those' settings."""
    copies: dict[int, Container] = {}

    def is_whole(node: Any) -> bool:
        if not isinstance(node, Container):
            return False
        if id(node) in _copies and not any(isinstance(leaf, Variable) for leaf in leaves(node)):
            copies[id(node)] = node
        return id(node) not in copies

    found, structure = flatten(tree, is_whole)
    held = [item for node in copies.values() for item in (("__class__", type(node)), *vars(node).items())]
    return found, structure, [(name, setting) for name, setting in held if not _holds_tensors(setting)]


def _depth(structure: Structure) -> int:
    return max(builtins.map(len, structure.paths()), default=0)


class _Fixed:
    """The attributes that are not children. They are carried along, and do not make two structures differ."""

    __slots__ = ("attributes", "children")

    def __init__(self, children: tuple[str, ...], attributes: dict[str, Any]) -> None:
        self.children, self.attributes = children, attributes

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Fixed) and self.children == other.children

    def __hash__(self) -> int:
        return hash(self.children)

    def __repr__(self) -> str:
        return repr(self.children)


def _holds_tensors(node: Any) -> bool:
    if isinstance(node, _HOLDERS) or (type(node) is list and node and isinstance(node[0], _HOLDERS)):
        return True
    if type(node) in _SETTINGS or (type(node) is tuple and _SETTINGS.issuperset(builtins.map(type, node))):
        return False
    return any(isinstance(leaf, _HOLDERS) for leaf in flatten(node, is_container)[0])


def _has_variables(node: Any) -> bool:
    return any(isinstance(leaf, Variable) for leaf in flatten(node, is_container)[0])


def _split_container(node: Container) -> tuple[list[Any], _Fixed, tuple[str, ...]]:
    attributes, names, children = vars(node).copy(), [], []
    for name, child in attributes.items():
        if isinstance(child, _HOLDERS) or (type(child) not in _SETTINGS and _holds_tensors(child)):
            names.append(name)
            children.append(child)
            attributes[name] = None
    if ties.NOTE in attributes and _has_variables(children):
        del attributes[ties.NOTE]  # they speak for themselves
    return children, _Fixed(entries := tuple(names), attributes), entries


def _join_container(cls: type[Container], fixed: Any, children: Iterable[Any]) -> Container:
    node = object.__new__(cls)
    _copies[id(node)], attributes = node, vars(node)
    attributes.update(fixed.attributes)
    attributes.update(zip(fixed.children, children, strict=True))
    return node


def _split_dataclass(node: Any) -> tuple[list[Any], _Fixed, tuple[str, ...]]:
    """A cached property is left out, since it follows from the others."""
    held = [
        name
        for name in getattr(node, "__dict__", ())
        if not isinstance(getattr(type(node), name, None), cached_property)
    ]
    names = tuple(dict.fromkeys([*[field.name for field in dataclasses.fields(node)], *held]))
    return [getattr(node, name) for name in names], _Fixed(names, {}), names


def _join_dataclass(cls: type, fixed: Any, children: Iterable[Any]) -> Any:
    node: Any = object.__new__(cls)
    for name, child in zip(fixed.children, children, strict=True):
        object.__setattr__(node, name, child)
    return node


def _register(cls: type) -> bool:
    """Teach optree a dataclass or container when one is first met, so that users need not. Says whether it was one."""
    is_node = issubclass(cls, Container) or dataclasses.is_dataclass(cls)
    if is_node:
        rules: Any = (
            (_split_container, _join_container) if issubclass(cls, Container) else (_split_dataclass, _join_dataclass)
        )
        with suppress(ValueError):  # another thread, or the user, was first
            optree.register_pytree_node(cls, rules[0], partial(rules[1], cls), namespace=_NAMESPACE)
    _seen.add(cls)
    return is_node

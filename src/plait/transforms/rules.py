"""What the transforms share when they work on whole graphs."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from plait.base import dtypes
from plait.base.cache import Cache
from plait.core import scope
from plait.core.graph import Graph, Node
from plait.core.op import Op
from plait.core.value import Value, full

T = TypeVar("T")

Flags: TypeAlias = tuple[bool, ...]
Tangents: TypeAlias = Sequence[Value | None]
"""None stands for zeros. Cotangents have this form too."""
Pull: TypeAlias = Callable[[Tangents], Tangents]

_FORMS = 64  # of one graph


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class HigherOrder(Op):
    """An op that holds graphs. Its results and their derivatives are made together, so that nothing runs twice."""

    with_tangents: Callable[..., tuple[Sequence[Value], Tangents]]
    """`(inputs, tangents)`: the results and their tangents."""
    with_pullback: Callable[..., tuple[Sequence[Value], Pull]]
    """`(inputs, wanted)`: the results, and a function from their cotangents to those of the inputs."""
    run: Callable[..., Any]
    many_results: bool = True


def derived(graph: Graph, make: Callable[..., T], *options: Hashable) -> T:
    """`make(graph, *options)`, which is kept with the graph. The caller's scope places the result as a whole."""
    try:
        return graph.derived[derived][make, options]
    except KeyError:
        known = graph.derived.setdefault(derived, Cache(_FORMS))
    with scope.changed(device=None, placement="silent"):
        return known.put((make, options), make(graph, *options))


def is_inexact(value: Any) -> bool:
    return value.dtype.kind in dtypes.INEXACT


def chosen(items: Iterable[T], flags: Iterable[bool]) -> list[T]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def placed(items: Iterable[T], flags: Iterable[bool]) -> list[T | None]:
    """The items where the flags are set, and None elsewhere."""
    rest = iter(items)
    return [next(rest) if flag else None for flag in flags]


def present(tangents: Tangents) -> Flags:
    return tuple([tangent is not None for tangent in tangents])


def either(first: Iterable[bool], second: Iterable[bool]) -> Flags:
    return tuple(a or b for a, b in zip(first, second, strict=True))


def filled(tangents: Tangents, values: Sequence[Any], flags: Iterable[bool] | None = None) -> list[Value]:
    """The flagged tangents, or all, with zeros like those values in place of None."""
    pairs = list(zip(tangents, values, strict=True))
    pairs = pairs if flags is None else chosen(pairs, flags)
    return [full(value.spec, 0) if tangent is None else tangent for tangent, value in pairs]


def parts(items: Sequence[T], *counts: int) -> list[Sequence[T]]:
    """Runs of those lengths, and then the rest."""
    result = []
    for count in counts:
        result.append(items[:count])
        items = items[count:]
    return [*result, items]


def is_seen(nodes: Iterable[Node]) -> bool:
    """Whether running them once too often would show, as a print does."""
    return any(
        (node.op.has_effect and not node.op.checks) or any(is_seen(graph.nodes) for graph in node.subgraphs)
        for node in nodes
    )

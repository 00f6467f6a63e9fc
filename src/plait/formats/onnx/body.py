"""A graph or function of a file, checked and ready to run as ordinary Plait code."""

import graphlib
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from plait.base.cache import cached_property
from plait.base.errors import Error, InvalidArgument, ResourceExhausted
from plait.formats.symbolic.values import Known, Value


class Action(Protocol):
    def __call__(self, inputs: list[Value], attrs: dict[str, Any], /) -> Sequence[Value]: ...


@dataclass(eq=False)
class Node:
    """An input or output that is left out has the name ""."""

    kind: str
    name: str
    inputs: list[str]
    outputs: list[str]
    attrs: dict[str, Any]
    action: Action

    @property
    def bodies(self) -> list["Body"]:
        return [attr for attr in self.attrs.values() if isinstance(attr, Body)]

    @cached_property
    def reads(self) -> list[str]:
        """Its inputs, and what its inner graphs take from around them."""
        return [*filter(None, self.inputs), *[name for body in self.bodies for name in body.free]]

    def __str__(self) -> str:
        return f"{self.kind!r} node {self.name or next(iter(self.outputs), '')!r}"

    def run(self, scope: Mapping[str, Value]) -> Sequence[Value]:
        attrs = {key: Closure(attr, scope) if isinstance(attr, Body) else attr for key, attr in self.attrs.items()}
        try:
            results = self.action([scope[name] if name else None for name in self.inputs], attrs)
            if any(self.outputs[len(results) :]):
                raise InvalidArgument(f"it gives {len(results)} outputs, not {len(self.outputs)}")
            return results
        except Error as error:
            raise error.at(f"the {self}") from None
        except MemoryError as error:
            raise ResourceExhausted(str(error) or "there is no memory for it").at(f"the {self}") from None
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise InvalidArgument(f"its inputs and attributes do not fit: {error}").at(f"the {self}") from error


@dataclass(eq=False)
class Body:
    inputs: list[str]
    nodes: list[Node]
    outputs: list[str]
    stored: dict[str, Known] = field(default_factory=dict)

    @cached_property
    def free(self) -> list[str]:
        """The names that it reads and does not define."""
        own = {"", *self.inputs, *self.stored, *[name for node in self.nodes for name in node.outputs]}
        wanted = [*[name for node in self.nodes for name in node.reads], *self.outputs]
        return [name for name in dict.fromkeys(wanted) if name not in own]

    @cached_property
    def _last_reads(self) -> list[set[str]]:
        needed, result = set(self.outputs), []
        for node in reversed(self.nodes):
            result.append(set(node.reads) - needed)
            needed.update(node.reads)
        return result[::-1]

    def all_bodies(self) -> Iterator["Body"]:
        yield self
        for node in self.nodes:
            for body in node.bodies:
                yield from body.all_bodies()

    def run(self, inputs: Sequence[Value], around: Mapping[str, Value] | None = None) -> list[Value]:
        if len(inputs) != len(self.inputs):
            raise InvalidArgument(f"its graph takes {len(self.inputs)} inputs, not {len(inputs)}")
        own: dict[str, Value] = {**self.stored, **dict(zip(self.inputs, inputs, strict=True))}
        scope: Mapping[str, Value] = own if around is None else ChainMap(own, around)  # type: ignore[arg-type]
        for node, dead in zip(self.nodes, self._last_reads, strict=True):
            own.update(zip(node.outputs, node.run(scope), strict=False))
            for name in dead:
                own.pop(name, None)
        return [scope[name] if name else None for name in self.outputs]


@dataclass
class Closure:
    """An inner graph, with the values around it."""

    body: Body
    around: Mapping[str, Value]

    def __call__(self, *inputs: Value) -> list[Value]:
        return self.body.run(inputs, self.around)


def in_order(nodes: list[Node], given: set[str]) -> list[Node]:
    """ONNX asks for an order in which they can run, but some writers keep none."""
    makers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in given or name in makers:
                raise InvalidArgument(f"the graph defines {name!r} twice")
            makers[name] = position
    needs = {n: [makers[name] for name in node.reads if name in makers] for n, node in enumerate(nodes)}
    if all(maker < n for n, before in needs.items() for maker in before):
        return nodes
    try:
        return [nodes[n] for n in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        raise InvalidArgument(f"the graph has a cycle through the {nodes[error.args[1][0]]}") from None

"""A pure program of primitives, in the order in which they run."""

import dataclasses
import os
import struct
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.base import dims
from plait.base.cache import cached_property
from plait.base.dims import Bindings, Dim, Poly, Symbol
from plait.base.errors import Error, InvalidArgument
from plait.core import dispatch, scope
from plait.core.derived import Derived
from plait.core.spec import Spec
from plait.core.value import Value

if TYPE_CHECKING:
    from plait.core.handler import Attrs, Device
    from plait.core.op import Op

MAX_NODES = 1_000_000

_INT = frozenset({int})


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    op: "Op"
    inputs: tuple[Value, ...]
    attrs: "Attrs"
    outputs: tuple[Value, ...]
    line: str | None = None
    """The user's line. None in the graph of one public op, which many lines share."""

    @property
    def subgraphs(self) -> list["Graph"]:
        found = []
        for attr in self.attrs.values():
            for item in attr if isinstance(attr, tuple) else (attr,):
                if isinstance(item, Graph):
                    found.append(item)
        return found

    @property
    def has_effect(self) -> bool:
        return self.op.has_effect or (bool(self.attrs) and any(graph.has_effect for graph in self.subgraphs))

    def attrs_with(self, change: "Callable[[Graph], Graph]") -> dict[str, Any]:
        """Its attributes, with each graph among them changed."""

        def changed(attr: Any) -> Any:
            if isinstance(attr, tuple):
                return tuple(map(changed, attr))
            return change(attr) if isinstance(attr, Graph) else attr

        return {name: changed(attr) for name, attr in self.attrs.items()}

    def key(self) -> Hashable:
        """Equal for nodes that compute the same thing."""
        return self.op, self.inputs, tuple([(name, attr_key(attr)) for name, attr in sorted(self.attrs.items())])

    def blame(self, error: Error) -> Error:
        """Point an error that this node raised at the line that made it."""
        specs = self.op.shown_operands or [value.spec for value in self.inputs]
        return error.at(dispatch.describe_call(self.op.name, specs), self.line)


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Immutable and closed: every value that a node uses is an input or an earlier node's output."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    name: str = "graph"
    input_names: tuple[str, ...] = ()
    output_names: tuple[str, ...] = ()
    """Like `input_names`: one for each, or none at all."""
    disabled: frozenset[str] = frozenset()
    """The compiler's passes that must leave it alone."""

    def replace(self, **fields: Any) -> "Graph":
        """A graph with other fields. Names are dropped if what they name changes in number."""
        fields = {key: field if key in ("name", "disabled") else tuple(field) for key, field in fields.items()}
        for side in ("input", "output"):
            if len(fields.get(f"{side}s", old := getattr(self, f"{side}s"))) != len(old):
                fields.setdefault(f"{side}_names", ())
        return dataclasses.replace(self, **fields)

    @cached_property
    def has_effect(self) -> bool:
        return any(node.has_effect for node in self.nodes)

    @cached_property
    def has_lines(self) -> bool:
        """Whether it comes from a user's function, and not from one public op."""
        return any(node.line for node in self.nodes)

    @cached_property
    def makers(self) -> dict[Value, Node]:
        """The node that gives each value, other than the inputs."""
        return {value: node for node in self.nodes for value in node.outputs}

    @cached_property
    def derived(self) -> dict[Hashable, Any]:
        """What handlers have made from this graph, such as machine code. It lives as long as the graph does."""
        return Derived()

    @cached_property
    def is_static(self) -> bool:
        return all(value.spec.is_static for value in self.inputs)

    def bind(self, specs: Sequence[Spec]) -> dict[Symbol, Dim]:
        """The value of each symbol in the inputs' shapes, when the inputs have these specs."""
        return {} if self.is_static else bind_symbols([value.spec for value in self.inputs], specs)

    def result_specs(self, device: "Device") -> list[Spec]:
        """The outputs' specs, on that device."""
        key = Spec, device
        return self.derived.get(key) or self.derived.setdefault(key, [value.spec.on(device) for value in self.outputs])

    def specs_for(self, specs: Sequence[Spec], values: Sequence[Value]) -> tuple[Spec, ...]:
        """The specs of some of its values, when the inputs have these specs."""
        declared, sizes = tuple([value.spec for value in values]), self.bind(specs)
        return substitute_attr(declared, sizes) if sizes else declared

    def replay(self, inputs: Sequence[Value], near: "Device | None" = None) -> tuple[Value, ...]:
        """Apply the nodes one by one, under whatever handlers the inputs and the scope bring."""
        sizes = {s: size for s, size in self.bind([value.spec for value in inputs]).items() if size != s.dim}
        known = dict(zip(self.inputs, inputs, strict=True))
        near = near or dispatch.place(inputs)
        for node, dead in zip(self.nodes, self.last_uses, strict=True):
            attrs = substitute_attr(node.attrs, sizes) if sizes else node.attrs
            try:
                with scope.blaming(node.line or scope.blamed()):
                    results = dispatch.execute(node.op, [known[value] for value in node.inputs], attrs, near)
            except Error as error:
                if node.line:
                    node.blame(error)
                raise
            known.update(zip(node.outputs, results, strict=True))
            for value in dead:
                del known[value]
        return tuple(known[value] for value in self.outputs)

    @cached_property
    def last_uses(self) -> list[list[Value]]:
        """For each node, the values that nothing needs after it."""
        needed = set(self.outputs)
        result = []
        for node in reversed(self.nodes):
            result.append([value for value in dict.fromkeys(node.inputs + node.outputs) if value not in needed])
            needed.update(node.inputs)
        return result[::-1]

    @cached_property
    def named_sizes(self) -> dict[Poly, Node]:
        """Each size that depends on a symbol, here or in an inner graph, and the first node to give it."""
        found: dict[Poly, Node] = {}
        for node in reversed(self.nodes):
            for graph in node.subgraphs:
                found |= graph.named_sizes
            found |= {size: node for value in node.outputs for size in value.shape if isinstance(size, Poly)}
        return found

    def require_sizes(self, sizes: Bindings) -> None:
        """Raise if, with these values for the symbols, some node would give a negative size."""
        for size, node in self.named_sizes.items():
            if isinstance(found := dims.substitute(size, sizes), int) and found < 0:
                raise node.blame(InvalidArgument(f"the size {size} is {found} in this call, which is negative"))

    def verify(self) -> None:
        """Raise `InvalidArgument` unless the graph is closed and each node's results are what its op gives."""
        for values, names in ((self.inputs, self.input_names), (self.outputs, self.output_names)):
            if names:
                require_names(names, len(values))
        defined = set(self.inputs)
        if len(defined) != len(self.inputs):
            raise InvalidArgument("a graph lists one input twice")
        for position, node in enumerate(self.nodes):
            where = f"node {position} ({node.op.name})"
            if not defined.issuperset(node.inputs):
                raise InvalidArgument(f"{where} uses a value that is not defined before it")
            if not defined.isdisjoint(node.outputs):
                raise InvalidArgument(f"{where} defines a value again")
            for graph in node.subgraphs:
                graph.verify()
            try:
                specs = node.op.unpacked(node.op.infer(*[value.spec for value in node.inputs], **node.attrs))
            except (TypeError, ValueError, IndexError) as error:
                raise InvalidArgument(f"{where} does not suit its inputs and attributes: {error}") from None
            declared = [value.spec for value in node.outputs]
            if len(specs) != len(declared) or not all(map(Spec.fits, specs, declared)):
                raise InvalidArgument(f"{where} gives {list(specs)} but declares {declared}")
            defined.update(node.outputs)
        if not defined.issuperset(self.outputs):
            raise InvalidArgument("a graph's output is not defined in it")

    def _lines(self) -> Iterator[str]:
        names: dict[Value, str] = {}

        def define(values: Sequence[Value]) -> str:
            return ", ".join(f"{names.setdefault(value, f'%{len(names)}')}: {value.spec}" for value in values)

        yield f"graph({define(self.inputs)}):"
        for node in self.nodes:
            operands = [names.get(value, "?") for value in node.inputs]
            operands += [f"{key}={_attr_text(attr)}" for key, attr in node.attrs.items()]
            results = f"{define(node.outputs)} = " if node.outputs else ""
            line = f"  # {os.path.basename(node.line)}" if node.line else ""
            yield f"  {results}{node.op.name}({', '.join(operands)}){line}"
            yield from (f"    {text}" for graph in node.subgraphs for text in graph._lines())
        yield f"  return {', '.join(names.get(value, '?') for value in self.outputs)}"

    def __repr__(self) -> str:
        return "\n".join(self._lines())


def require_names(names: Sequence[str], count: int) -> None:
    if not all(isinstance(name, str) for name in names) or not len(names) == len(set(names)) == count:
        raise InvalidArgument(f"there must be {count} names, all different, not {list(names)}")


def bind_symbols(patterns: Sequence[Spec], specs: Sequence[Spec]) -> dict[Symbol, Dim]:
    """Read the symbols of `patterns` off `specs`."""
    sizes: dict[Symbol, Dim] = {}
    for pattern, spec in zip(patterns, specs, strict=True):
        for wanted, given in zip(pattern.shape, spec.shape, strict=False):
            match list(dims.terms(wanted).items()):
                case [((Symbol() as symbol,), 1)]:
                    sizes.setdefault(symbol, given)
    return sizes


def substitute_attr(attr: Any, sizes: Bindings) -> Any:
    """An attribute, or all of a node's, with symbols replaced."""
    if isinstance(attr, Poly):
        return dims.substitute(attr, sizes)
    if isinstance(attr, Spec):
        return attr.with_shape(substitute_attr(attr.shape, sizes))
    if isinstance(attr, tuple):
        return tuple(substitute_attr(item, sizes) for item in attr)
    if isinstance(attr, Mapping):
        return {key: substitute_attr(item, sizes) for key, item in attr.items()}
    if isinstance(attr, Graph):
        renamed: dict[Value, Value] = {}

        def sized(values: tuple[Value, ...]) -> tuple[Value, ...]:
            return tuple(renamed.setdefault(v, Value(substitute_attr(v.spec, sizes), v.handler)) for v in values)

        nodes = [
            Node(n.op, sized(n.inputs), substitute_attr(n.attrs, sizes), sized(n.outputs), n.line) for n in attr.nodes
        ]
        return attr.replace(inputs=sized(attr.inputs), nodes=nodes, outputs=sized(attr.outputs))
    return attr


def attr_key(attr: Any) -> Hashable:
    """A key under which 0.0 and -0.0 differ, as do 1 and True, and NaN equals itself."""
    if type(attr) is tuple and _INT.issuperset(map(type, attr)):
        return attr
    if isinstance(attr, (float, complex)):
        return isinstance(attr, complex), struct.pack("dd", attr.real, attr.imag)
    if isinstance(attr, np.generic):
        return attr.dtype, attr.tobytes()
    if isinstance(attr, (tuple, list)):
        return tuple(map(attr_key, attr))
    return (bool, attr) if isinstance(attr, bool) else attr


def _attr_text(attr: Any) -> str:
    if isinstance(attr, tuple):
        return f"({', '.join(map(_attr_text, attr))})"
    return "graph" if isinstance(attr, Graph) else getattr(attr, "__name__", None) or repr(attr)

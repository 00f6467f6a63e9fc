"""What compiled code takes for granted, and `infer` does not establish.

Plait's own ops build only graphs that meet these conditions. A graph from outside must be held to them: now where
sizes are numbers, and else at each call.
"""

from collections.abc import Callable, Iterator, Sequence

from plait.base import dims, dtypes
from plait.base.dims import Atom, Dim, Pair, Poly, Quotient
from plait.base.errors import InvalidArgument
from plait.core.graph import Graph, Node
from plait.core.handler import Handler
from plait.core.spec import Spec
from plait.core.value import PRIMITIVES, Value
from plait.transforms.rules import is_inexact

_MAX_FACTOR = 1 << 62
_MAX_TOTAL = 1 << 50  # leaves room in 64 bits for the sums and multiples that addresses are made of


class Bounds:
    """Collects sizes that must not be negative.

    One that depends on a symbol becomes an axis of an empty constant that nothing uses. That costs nothing in compiled
    code and survives every transform, and a call that would make any axis negative is refused before it starts.
    """

    def __init__(self) -> None:
        self._slacks: dict[Poly, str] = {}
        self._magnitudes: dict[Dim, None] = {}
        self._seen: set[Atom | Spec] = set()

    def add_size(self, size: Dim, with_constant: bool = False) -> None:
        """Python computes a size exactly. Machine code agrees if nothing overflows and no atom is negative."""
        terms = dims.terms(size)
        if any(abs(factor) > _MAX_FACTOR for factor in terms.values()):
            raise InvalidArgument("a size is too large")
        self._magnitudes[dims.from_terms({term: abs(f) for term, f in terms.items() if term or with_constant})] = None
        for atom in [atom for term in terms for atom in term if isinstance(atom, Pair)]:
            if atom not in self._seen:
                self._seen.add(atom)
                for side in (atom.left, atom.right):
                    self.add_size(side)
                    self._require(side, "a part of a size is negative")
                if isinstance(atom, Quotient) and isinstance(atom.right, Poly):
                    self._require(atom.left * (dims.least(atom.right, 1) - 1), "a size is divided by zero")

    def add_node(self, node: Node) -> None:
        for spec in [value.spec for value in node.inputs + node.outputs]:
            if not spec.is_static and spec not in self._seen:
                self._seen.add(spec)
                for size in (*spec.shape, spec.size):
                    self.add_size(size, with_constant=True)
        for slack in _SLACKS[node.op.name](node) if node.op.name in _SLACKS else ():
            self.add_size(slack)
            self._require(slack, f"{node.op.name} reaches outside its operand" + f" at {node.line}" * bool(node.line))
        if node.op.name == "custom_vjp":
            _require_rules_fit(node, **node.attrs)

    def nodes(self, handler: Handler) -> Iterator[Node]:
        self._require(_MAX_TOTAL - dims.ceiling(self._magnitudes), "its sizes are too large")
        for slack, reason in self._slacks.items():
            attrs = {"fill": False, "shape": (0, slack), "dtype": dtypes.bool_}
            yield Node(PRIMITIVES["full"], (), attrs, (Value(Spec((0, slack), dtypes.bool_), handler),), reason)

    def _require(self, slack: Dim, reason: str) -> None:
        if isinstance(slack, int):
            if slack < 0:
                raise InvalidArgument(reason)
        elif min(slack.terms.values()) < 0:
            self._slacks.setdefault(slack, reason)


def _region(node: Node, shape: Sequence[Dim]) -> Iterator[Dim]:
    starts, steps = node.attrs["starts"], node.attrs["steps"]
    for size, start, step, count in zip(node.inputs[0].shape, starts, steps, shape, strict=True):
        if step == 1 and count != 0:  # `place` copies what lies before and after such a run, even an empty one
            yield from (start, size - start - count)
        else:
            low, high = (start, start + step * (count - 1))[:: 1 if step > 0 else -1]
            yield from (dims.least(count, 1) * slack for slack in (low, size - 1 - high))


_SLACKS: dict[str, Callable[[Node], Iterator[Dim] | list[Dim]]] = {
    "slice": lambda node: _region(node, node.outputs[0].shape),
    "place": lambda node: _region(node, node.inputs[1].shape),
    "argsort": lambda node: [node.inputs[0].shape[-1] - node.attrs["count"]],
    "scan": lambda node: [node.attrs["length"], len(node.inputs) - node.attrs["carries"] - node.attrs["sequences"]],
}


def _require_rules_fit(node: Node, count: int, primal: Graph, rules: tuple[Graph, Graph] | Exception) -> None:
    if count > len(node.inputs):
        raise InvalidArgument(f"it has fewer than {count} operands")
    if isinstance(rules, Exception):
        return
    (forward, backward), results = rules, node.outputs
    for found, wanted in (
        (forward.inputs, node.inputs),
        (forward.outputs[: len(results)], results),
        (backward.inputs, (*forward.outputs[len(results) :], *results, *node.inputs[count:])),
        (backward.outputs, list(filter(is_inexact, node.inputs[:count]))),
    ):
        if [value.spec for value in found] != [value.spec for value in wanted]:
            raise InvalidArgument("its rules do not fit its operands and results")

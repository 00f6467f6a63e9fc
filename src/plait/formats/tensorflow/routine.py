"""A TensorFlow graph or function that has been checked, and its evaluation by Plait's ops."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from plait.base.errors import Error, InvalidArgument


class Ref(NamedTuple):
    """One output of a node. An argument is a node too."""

    node: str
    output: int = 0


@dataclass(frozen=True)
class Step:
    name: str
    op: str
    inputs: Sequence[Ref]
    attributes: Mapping[str, Any]
    apply: Callable[..., Sequence[Any]]
    calls: Sequence["Routine"]
    has_effect: bool

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        try:
            return self.apply(*inputs, **self.attributes)
        except Error as error:
            raise (error if self.calls and error.reason else error.at(self._label)) from None
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise InvalidArgument(f"its inputs and attributes do not suit each other: {error}").at(
                self._label
            ) from None

    @property
    def _label(self) -> str:
        return f"the {self.op} node {self.name!r:.200}"


class Routine:
    """The steps are in an order in which they can run. `size` and `depth` count those of the functions they call."""

    def __init__(self, arguments: Sequence[Ref], steps: Sequence[Step], results: Sequence[Ref]) -> None:
        self.arguments, self.results = arguments, results
        called = [routine for step in steps for routine in step.calls]
        self.size: int = len(steps) + sum(routine.size for routine in called)
        self.depth: int = max((routine.depth + 1 for routine in called), default=0)
        self.steps = {step.name: step for step in steps}
        self.has_effect = any(step.has_effect for step in steps)

    def __call__(self, *arguments: Any) -> list[Any]:
        return self.evaluate(self.results, self.bound(arguments))

    def bound(self, arguments: Sequence[Any]) -> dict[Ref, Any]:
        if len(arguments) != len(self.arguments):
            raise InvalidArgument(f"a function takes {len(self.arguments)} arguments, but is given {len(arguments)}")
        return dict(zip(self.arguments, arguments, strict=True))

    def plan(
        self, wanted: Sequence[Ref], given: Container[Ref], effects: bool = True
    ) -> tuple[list[Step], Counter[Ref]]:
        """The steps that the wanted values need and those with effects, and how often each value is used."""
        uses, needed, steps = Counter(wanted), {ref.node for ref in wanted if ref not in given}, []
        for name, step in reversed(self.steps.items()):
            if name in needed or (effects and step.has_effect):
                steps.append(step)
                uses.update(step.inputs)
                needed.update(ref.node for ref in step.inputs if ref not in given)
        return steps[::-1], uses

    def evaluate(self, wanted: Sequence[Ref], given: Mapping[Ref, Any], effects: bool = True) -> list[Any]:
        values, (steps, uses) = dict(given), self.plan(wanted, given, effects)

        def take(ref: Ref) -> Any:
            if ref not in values:
                raise InvalidArgument(f"the node {ref.node!r:.200} has no output {ref.output}")
            uses[ref] -= 1
            return values[ref] if uses[ref] else values.pop(ref)

        for step in steps:
            for output, value in enumerate(step.run([take(ref) for ref in step.inputs])):
                if uses[ref := Ref(step.name, output)]:
                    values.setdefault(ref, value)
        return [take(ref) for ref in wanted]

    def source(self, ref: Ref) -> Ref:
        """Where a value is made, before any copies."""
        while (step := self.steps.get(ref.node)) and step.op == "Identity":
            ref = step.inputs[0]
        return ref

    def made_by(self, ref: Ref, *ops: str) -> list[Ref]:
        """The sources of the inputs of the step that makes a value, or none if that is not one of these ops."""
        step = self.steps.get(self.source(ref).node)
        return list(map(self.source, step.inputs)) if step and step.op in ops else []

    def affected_by(self, refs: Iterable[Ref], barriers: Iterable[Ref] = ()) -> set[str]:
        """The nodes whose values depend on these, other than through the barriers."""
        nodes, stops = {ref.node for ref in refs}, {ref.node for ref in barriers}
        for name, step in self.steps.items():
            if name not in stops and any(ref.node in nodes for ref in step.inputs):
                nodes.add(name)
        return nodes

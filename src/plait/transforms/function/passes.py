"""Users' rewrites of the graphs that `pt.function` compiles."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from plait.base.errors import AlreadyExists, Internal, InvalidArgument
from plait.base.names import DeviceName
from plait.compiler.simplify import PASSES
from plait.core import context, scope
from plait.core.graph import Graph, Node
from plait.core.handler import Device
from plait.core.spec import Spec


class Pass:
    """A registered pass. `remove()` ends it, as does leaving it as a `with` block."""

    def __init__(self, fn: Callable[[Graph], Graph], device_type: str, disable: frozenset[str]) -> None:
        self.fn, self.device_type, self.disable, self._owner = fn, device_type, disable, context.context()
        self.name = getattr(fn, "__qualname__", repr(fn))

    def remove(self) -> None:
        if self in self._owner.passes:
            self._owner.passes = [each for each in self._owner.passes if each is not self]
            self._recompile()

    def _recompile(self) -> None:
        from plait.transforms.function.cache import forget_traces  # it is built on this module

        forget_traces(self.device_type)

    def __enter__(self) -> "Pass":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def apply(self, graph: Graph) -> Graph:
        try:
            with scope.changed(trace=None, frame=None, device=None, placement="silent"):
                result = self.fn(graph)
            _require_equivalent(graph, result)
        except Exception as error:
            reason = f"the pass {self.name} failed: {type(error).__name__}: {error}"
            raise Internal(reason).at(graph.name) from error
        names = {"name": graph.name, "input_names": graph.input_names, "output_names": graph.output_names}
        return result.replace(**names, disabled=graph.disabled | self.disable)


def register_pass(fn: Callable[[Graph], Graph], device_type: str = "CPU", *, disable: Iterable[str] = ()) -> Pass:
    """Run `fn(graph) -> graph` whenever a `pt.function` is compiled for that type of device, before Plait's passes.

    `disable` turns some of those off: "fold", "algebra" or "cse". The pass holds in the present context and
    in those inside it, until `remove()` is called on the result.
    """
    if not callable(fn):
        raise InvalidArgument(f"a pass must be a function, not {type(fn).__name__}").at("register_pass")
    if not isinstance(device_type, str) or not device_type.isidentifier():
        raise InvalidArgument(f"{device_type!r} is not a type of device, such as 'CPU'").at("register_pass")
    names = list(disable) if isinstance(disable, Iterable) and not isinstance(disable, str) else [None]
    if not all(name in PASSES for name in names):
        raise InvalidArgument(f"disable must list some of {list(PASSES)}, not {disable!r}").at("register_pass")
    new = Pass(fn, str(DeviceName.parse(f"/device:{device_type}").type), frozenset(names))  # type: ignore[arg-type]
    if any(each.fn == fn and each.device_type == new.device_type for each in _registered()):
        raise AlreadyExists(f"{new.name} is already a pass for {new.device_type}").at("register_pass")
    new._owner.passes = [*new._owner.passes, new]
    new._recompile()
    return new


def _registered() -> list[Pass]:
    found: list[Pass] = []
    owner = scope.current().context
    while owner is not None:
        found[:0], owner = owner.passes, owner.outer
    return context.default_context().passes + found


def types_of(device: Device) -> set[Any]:
    """A parallel device compiles for its members too."""
    group = device.group
    members = device.group.members if group is device else ()
    kinds = [types_of(member) for member in members]
    return {device.type}.union(set.intersection(*kinds) if kinds else ())


def optimised(graph: Graph, device: Device) -> Graph:
    for each in _registered():
        if each.device_type in types_of(device):
            graph = each.apply(graph)
    return graph


def _require_equivalent(old: Graph, new: Any) -> None:
    if not isinstance(new, Graph):
        raise TypeError(f"it gave {type(new).__name__}, not a graph")
    new.verify()
    for side in ("inputs", "outputs"):
        before, after = ([value.spec for value in getattr(graph, side)] for graph in (old, new))
        if len(before) != len(after) or not all(map(Spec.fits, before, after)):
            raise ValueError(f"it changed the {side} from {before} to {after}")
    if lost := Counter(map(_effect, _effects(old))) - Counter(map(_effect, _effects(new))):
        raise ValueError(f"it dropped an effect: {', '.join(name for name, _ in lost)}")


def _effects(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        if node.op.has_effect:
            yield node
        for inner in node.subgraphs:
            yield from _effects(inner)


def _effect(node: Node) -> tuple[str, Any]:
    return node.op.name, node.attrs.get("message")

"""Runs the graph of a family of eager calls as the graph of each call's own shapes would run, without making that."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.base import dims
from plait.base.cache import Cache, cached_property
from plait.base.codegen import Source, tuple_of
from plait.base.dims import Symbol, Undecidable
from plait.compiler.generalize import Likeness, generalize
from plait.core.graph import Graph, substitute_attr
from plait.core.handler import Values
from plait.core.pieces import with_sizes
from plait.core.value import Value
from plait.devices.cpu import hot
from plait.devices.cpu.work import LARGE_WORK, can_compile, work_of_graph
from plait.primitives.exactness import SHORT_SUM, float_sums

if TYPE_CHECKING:
    from plait.devices.cpu.device import Cpu


class FamilySize(Symbol):
    """A size that varies among eager calls. A graph with other symbols is a user's, and is compiled for all sizes."""

    __slots__ = ()


def is_of_family(graph: Graph) -> bool:
    symbols = [atom for value in graph.inputs for size in value.shape for atom in dims.unknowns(size)]
    return all(type(atom) is FamilySize for atom in symbols)


class AnySize:
    """`run` takes the input values, and gives None unless all are on the device."""

    def __init__(self, device: "Cpu", graph: Graph) -> None:
        self.device, self._graph = device, graph.replace()  # a copy, since the graph holds this object
        self._small: Cache[tuple[bool, ...], Callable[..., Any]] = Cache(16)
        self._large: Cache[Hashable, Any] = Cache(64)
        source = Source(device=device, wrap=device.from_numpy, find=self._small.get)
        source.names |= {"first": self._first_small, "large": self._run_large, "alone": self._run_alone}
        values, arrays = ([f"{letter}{n}" for n in range(len(graph.inputs))] for letter in "vx")
        for value, array in zip(values, arrays, strict=True):
            source.add(f"if {value}.handler is not device: return None", f"{array} = {value}.payload")
        source.read_sizes([f"{array}.shape" for array in arrays], [value.shape for value in graph.inputs])
        self._symbols = list(source.sizes)
        sizes, results = tuple_of(source.sizes.values()), [f"y{n}" for n in range(len(graph.outputs))]
        try:
            work = source.size(work_of_graph(graph) if can_compile(graph) else 0)
        except Undecidable:
            source.add(f"return alone({sizes}, {tuple_of(values)})")
        else:
            are_short = [f"0 < {source.size(node.inputs[0].spec.size)} <= {SHORT_SUM}" for node in float_sums(graph)]
            source.add(f"if {work} >= {LARGE_WORK}: return large({sizes}, {tuple_of(values)})")
            source.add(f"run = find(key := {tuple_of(are_short)}) or first(key, {sizes})")
            source.add(f"{results[0] if len(results) == 1 else tuple_of(results)} = run({', '.join(arrays)})")
            source.add(f"return {tuple_of(f'wrap({result})' for result in results)}")
        self.run = source.build(values)

    def _bound(self, sizes: Sequence[int]) -> dict[Any, int]:
        return dict(zip(self._symbols, sizes, strict=True))

    def _first_small(self, key: tuple[bool, ...], sizes: Sequence[int]) -> Callable[..., Any]:
        return self._small.put(key, hot.through_numpy(self._graph, self._bound(sizes)))

    @cached_property
    def _used(self) -> list[int]:
        """The way back through a family's graph takes some inputs only for their sizes."""
        needed = {*self._graph.outputs, *[value for node in self._graph.nodes for value in node.inputs]}
        return [n for n, value in enumerate(self._graph.inputs) if value in needed]

    @cached_property
    def _lean(self) -> Graph:
        return self._graph.replace(inputs=[self._graph.inputs[n] for n in self._used])

    @cached_property
    def _likeness(self) -> Likeness:
        return Likeness(self._lean, self._symbols)

    def _run_alone(self, sizes: Sequence[int], inputs: Sequence[Value]) -> Values:
        return self.device.call(with_sizes(self._lean, self._bound(sizes)), [inputs[n] for n in self._used])

    def _run_large(self, sizes: tuple[int, ...], inputs: Sequence[Value]) -> Values:
        used = [inputs[n] for n in self._used]
        key, varying = self._likeness.of(sizes)
        if (found := self._large.get(key)) is None and (found := self._large.get(sizes)) is None:
            general, numbers = generalize(substitute_attr(self._lean, self._bound(sizes)))
            is_shared = (
                any(x.spec.shape for x in used) and not general.is_static and self._likeness.explains(numbers, varying)
            )
            found = self._large.put(key if is_shared else sizes, (self.device.native_of(general), numbers, is_shared))
        native, numbers, is_shared = found
        if varying and is_shared:
            numbers = [varying.get(place, number) for place, number in enumerate(numbers)]
        arrays = [value.payload for value in used]
        code = native.code_for([value.spec for value in used], tuple([array.strides for array in arrays]))
        results = code(*arrays, *numbers)
        return tuple(map(self.device.from_numpy, (results,) if isinstance(results, np.ndarray) else results))

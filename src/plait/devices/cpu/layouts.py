"""Finds the machine code of an eager op by the strides of its inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plait.base.cache import Cache
from plait.base.codegen import Source, tuple_of
from plait.compiler.generalize import general_strides
from plait.core.graph import Graph
from plait.core.handler import Device
from plait.core.spec import Spec
from plait.devices.cpu.native import Native

Run = Callable[..., Any]
ByteStrides = tuple[tuple[int, ...], ...]


class OnPayloads(Native):
    """The code of one graph, which all the eager ops that it is the general form of share."""

    def __init__(self, device: Device, graph: Graph) -> None:
        super().__init__(device, graph, {}, takes_payloads=True)

    def code_for(self, specs: Sequence[Spec], strides: ByteStrides) -> Run:
        """Where strides follow from sizes, it serves other sizes too."""
        gaps = []
        for n, (spec, given, value) in enumerate(zip(specs, strides, self.graph.inputs, strict=False)):
            if not is_contiguous(spec, given):
                if (steps := self.steps_through(n, given)) is None:
                    return self.run
                gaps.append((n, general_strides(steps, spec.shape, value.shape)))
        return self.code_for_layout(tuple(gaps))


def is_contiguous(spec: Spec, strides: Sequence[int]) -> bool:
    """As NumPy means it."""
    packed = spec.dtype.itemsize
    for size, step in zip(spec.shape[::-1], strides[::-1], strict=True):
        if size != 1 and step != packed:
            return spec.size == 0
        packed *= int(size)
    return True


class _Chosen(Cache[ByteStrides, Run]):
    def __init__(self, choose: Callable[[ByteStrides], Run]) -> None:
        super().__init__(16)
        self.choose = choose

    def __missing__(self, strides: ByteStrides) -> Run:
        return self.put(strides, self.choose(strides))


def by_layout(count: int, choose: Callable[[ByteStrides], Run], extras: Sequence[np.ndarray] = ()) -> Run:
    """A function of so many arrays. It passes them, then `extras`, to what `choose` gave for their strides."""
    source, arrays = Source(chosen=_Chosen(choose)), [f"x{n}" for n in range(count)]
    strides = tuple_of(f"{x}.strides" for x in arrays)
    source.add(f"return chosen[{strides}]({', '.join([*arrays, *map(source.name, extras)])})")
    return source.build(arrays)

"""Calls compiled programs, and allocates their results."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np

from plait.base import dims, dtypes
from plait.base.cache import Cache
from plait.base.codegen import Source, tuple_of
from plait.base.dims import Atom, Dim, Shape
from plait.base.forking import ProcessLock
from plait.base.ownership import ALONE, references
from plait.compiler.cpu.binary import Size, label
from plait.compiler.cpu.build import Build
from plait.compiler.lasting_code import lasting_code
from plait.core.graph import Graph
from plait.core.handler import Device, Executable
from plait.core.spec import MAX_BYTES, Spec
from plait.devices.cpu import buffers
from plait.devices.cpu.host_calls import Host
from plait.devices.cpu.pools import pool_for

_MAX_NODES_TO_SPECIALISE = 64  # for a larger graph, copying an input that has gaps beats compiling again

Strides = tuple[tuple[int, Shape], ...]
"""The position of each input that has gaps, and its strides in elements."""


class Native(Executable):
    """A graph as machine code, made at the first call for each layout of the inputs."""

    def __init__(self, device: Device, graph: Graph, reusable: Mapping[int, int], takes_payloads: bool = False) -> None:
        super().__init__(device, graph, reusable)
        self.pool, self.takes_payloads = pool_for(device), takes_payloads
        """If so, `run` has the form that `Device.prepare` promises."""
        given = set(graph.inputs)
        self.computed = list(dict.fromkeys(value for value in graph.outputs if value not in given))
        self._variants: Cache[Strides, Callable[..., Any]] = Cache(16)
        self._compiling = ProcessLock()

    def compile(self, strides: Strides = ()) -> Build:
        graph = self.graph
        reusable = {
            self.computed.index(graph.outputs[out]): source
            for out, source in self.reusable.items()
            if graph.outputs[out] in self.computed and graph.inputs[source] not in graph.outputs
        }
        return Build(graph.replace(outputs=self.computed), self.pool, reusable, dict(strides))

    def code_for_layout(self, strides: Strides) -> Callable[..., Any]:
        if (code := self._variants.get(strides)) is None:
            with self._compiling():
                code = self._variants.get(strides) or self._variants.put(strides, self._caller(self.compile(strides)))
        return code

    def steps_through(self, position: int, strides: Sequence[int]) -> tuple[int, ...] | None:
        """The strides of an input with gaps, from bytes to elements. None if it is to be copied instead."""
        itemsize = self.graph.inputs[position].dtype.itemsize
        if len(self.graph.nodes) > _MAX_NODES_TO_SPECIALISE or any(step % itemsize for step in strides):
            return None
        return tuple(step // itemsize for step in strides)

    def run(self, *arguments: Any) -> Any:
        """The general path. Once there is code for contiguous inputs, that takes this method's place."""
        count = len(self.graph.inputs)
        arrays = list(arguments[:count]) if self.takes_payloads else [value.payload for value in arguments[:count]]
        strides, inputs = [], list(arguments)
        for n, array in enumerate(arrays):
            if array.flags.c_contiguous:
                continue
            if (steps := self.steps_through(n, array.strides)) is not None:
                strides.append((n, steps))
            else:
                copy = array.copy()
                inputs[n] = copy if self.takes_payloads else self.device.from_numpy(copy)
        array, arrays = None, []  # a reference from here would keep every input from being overwritten
        variant = self.code_for_layout(tuple(strides))
        if not strides:
            self.run = variant  # type: ignore[method-assign]
        [results] = starmap(variant, [inputs])  # unlike a call, this gives an interrupt no chance to lose them
        return results

    def _caller(self, build: Build) -> Callable[..., Any]:
        graph, binary, arena_bytes = self.graph, build.binary, build.binary.arena_bytes
        named = {label(atom): atom for value in graph.inputs for size in value.shape for atom in dims.unknowns(size)}
        symbols = [named[name] for name in binary.symbols]
        source = Source(
            allocate=buffers.allocate, empty=np.empty, is_own=buffers.is_own, Block=buffers.Block, references=references
        )
        source.names |= {"launch": build.launcher(), "library": build.library, "general": partial(Native.run, self)}
        source.names |= {"starmap": starmap, "small_arenas": buffers.small_arenas}
        source.names["host"] = Host(build, symbols)
        arrays = [f"a{n}" for n in range(len(graph.inputs))]
        parameters = list(arrays)
        if not self.takes_payloads:
            parameters = [*[f"v{n}" for n in range(len(arrays))], *[f"free{out}" for out in self.reusable]]
            source.add(*[f"a{n} = v{n}.payload" for n in range(len(arrays))])
        wanted = [value.spec for value in self.computed]
        if symbols:
            source.names["layouts"] = _Layouts(graph, symbols, wanted, arena_bytes)
            source.add(f"sizes, wanted = layouts[{tuple_of(f'{a}.shape' for a in arrays)}]")
        arenas = [Spec((arena_bytes,), np.uint8) if isinstance(arena_bytes, int) else None] * (arena_bytes != 0)
        results = [f"r{n}" for n in range(len(wanted) + len(arenas))]
        is_borrowed = isinstance(arena_bytes, int) and 0 < arena_bytes <= buffers.SMALL_ARENA_BYTES
        flags = {position: out for out, position in reversed(list(self.reusable.items()))}
        for n, spec in enumerate([*wanted, *arenas]):
            if is_borrowed and n == len(self.computed):
                source.add("try:", f"    r{n} = small_arenas.pop()", "except IndexError:")
                source.add(f"r{n} = allocate({buffers.SMALL_ARENA_BYTES}, 'u1', {buffers.SMALL_ARENA_BYTES})", indent=1)
                continue
            if spec is None or not spec.is_static:
                new = f"allocate(*wanted[{n}])"
            elif (nbytes := spec.size * spec.dtype.itemsize) < buffers.POOLED_BYTES:
                new = f"empty({spec.shape}, {source.name(spec.dtype.dtype)})"
            else:
                new = f"allocate({spec.shape}, {source.name(spec.dtype.dtype)}, {nbytes})"
            if n < len(wanted) and (position := binary.overwritten[n]) is not None:
                flag, a = flags[position], arrays[position]
                is_alone = f"references({a}) == {ALONE + 1} and (type({a}.base) is Block or is_own({a}))"
                new = f"{a} if free{flag} and {is_alone} else {new}"
            source.add(f"r{n} = {new}")
        names = dict(zip([*graph.inputs, *self.computed], arrays + results, strict=False))
        outputs = [names[value] for value in graph.outputs]
        returned = outputs[0] if self.takes_payloads and len(outputs) == 1 else tuple_of(outputs)
        passed = [
            *arrays,
            *results[: len(self.computed)],
            *["sizes"] * bool(symbols),
            *results[len(self.computed) :],
        ]
        # Not a call, at which a signal could be handled.
        give_back = f"small_arenas[:0] = {results[-1]},; " if is_borrowed else ""
        call = f"if launch(host, {', '.join(passed)}): {give_back}return {returned}"
        if any(position is not None for position in binary.overwritten):
            # Python handles a signal only once the call is over, and by then the inputs may have been overwritten.
            source.add(f"{results[-1]}[0] = 0", "try:", f"    {call}", "except BaseException as error:")
            source.add(f"if {results[-1]}[0]: error._results = {returned}", "raise", indent=1)
        else:
            source.add(call)
        source.add(" = ".join([*results, *arrays * (not self.takes_payloads), "_", "None"]))
        source.add(f"[results] = starmap(general, [{tuple_of(parameters)}])", "return results")
        return source.build(parameters, lasting_code)


class _Layouts(Cache[tuple[tuple[int, ...], ...], tuple[np.ndarray, list[tuple[Any, ...]]]]):
    """For inputs of some shapes: the symbols' sizes, and what to allocate."""

    def __init__(self, graph: Graph, symbols: Sequence[Atom], wanted: Sequence[Spec], arena: int | Size) -> None:
        super().__init__(256)
        source, given = Source(), [f"s{n}" for n in range(len(graph.inputs))]
        source.read_sizes(given, [value.shape for value in graph.inputs])
        self.graph, self.arena, self.bound = graph, arena, list(source.sizes)
        self.labels, self.dtypes = list(map(label, self.bound)), [spec.dtype for spec in wanted]
        named = [size for size in graph.named_sizes if size.unknowns.issubset(self.bound)]
        groups: list[list[Dim]] = [[atom.dim for atom in self.bound], [atom.dim for atom in symbols], [0, *named]]
        groups += [list(spec.shape) for spec in wanted]
        source.add(f"return {tuple_of(tuple_of(map(source.size, group)) for group in groups)}")
        self.evaluate = source.build(given)

    def __missing__(self, given: tuple[tuple[int, ...], ...]) -> tuple[np.ndarray, list[tuple[Any, ...]]]:
        sizes, passed, named, *shapes = self.evaluate(*given)
        if min(named) < 0:
            self.graph.require_sizes(dict(zip(self.bound, sizes, strict=True)))
        if isinstance(self.arena, Size):
            shapes.append((self.arena.at(dict(zip(self.labels, sizes, strict=True))),))
        requests = []
        for shape, dtype in zip(shapes, [*self.dtypes, dtypes.uint8], strict=False):
            if not 0 < (nbytes := math.prod(shape) * dtype.itemsize) <= MAX_BYTES:
                Spec(shape, dtype)  # it refuses what is too large
            requests.append((shape, dtype.dtype, nbytes))
        return self.put(given, (np.array(passed, np.int64), requests))

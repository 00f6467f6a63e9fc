"""Serves what a running compiled program asks of Python: signals, errors and library calls."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from plait.base import dims
from plait.base.cache import Cache
from plait.base.dims import Atom
from plait.base.errors import Error, Internal
from plait.compiler.cpu.binary import POLL
from plait.compiler.cpu.build import Build
from plait.compiler.program import Raise
from plait.core.graph import substitute_attr
from plait.core.scope import require_uncancelled
from plait.devices.cpu.reference import run_kernel


class Host:
    """A request is a position among the program's `host_steps`. Its table has their pointers and then the sizes."""

    def __init__(self, build: Build, symbols: Sequence[Atom]) -> None:
        self._build, self._symbols = build, symbols
        self._calls: Cache[tuple[int, ...], tuple[list[tuple[Any, ...]], Any]] = Cache(256)

    def __call__(self, request: int, table: int) -> None:
        if request == POLL:
            return require_uncancelled()
        step = self._build.host_steps[request]
        node, count = step.node, len(step.reads + step.writes)
        words = (ctypes.c_int64 * (count + len(self._symbols))).from_address(table)[:]
        sizes = dict(zip(self._symbols, words[count:], strict=True))
        if isinstance(step, Raise):
            witness = ctypes.c_int64.from_address(words[0]).value
            raise node.blame(step.check.error(witness, *[dims.substitute(size, sizes) for size in step.check.sizes]))
        if (known := self._calls.get(key := (request, *words[count:]))) is None:
            specs = substitute_attr(tuple(value.spec for value in node.inputs + node.outputs), sizes)
            forms = [(x.shape, x.dtype.dtype, ctypes.c_char * (x.size * x.dtype.itemsize)) for x in specs]
            known = self._calls.put(key, (forms, substitute_attr(node.attrs, sizes)))
        places = zip(known[0], words, strict=False)
        arrays = [np.ndarray(shape, dtype, memory.from_address(start)) for (shape, dtype, memory), start in places]
        try:
            results = run_kernel(node.op, arrays[: len(node.inputs)], known[1])
            for place, result in zip(arrays[len(node.inputs) :], results, strict=True):
                if (result.shape, result.dtype) != (place.shape, place.dtype):
                    raise Internal(
                        f"its kernel gave {result.dtype}{list(result.shape)}, not {place.dtype}{list(place.shape)}"
                    )
                place[...] = result
        except Error as error:
            raise node.blame(error) from None

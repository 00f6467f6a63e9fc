"""Ops that have no kernel of ours. CuPy runs those whose answer is then the CPU's, and the host runs the rest."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from plait.base import dims
from plait.base.errors import Internal, ResourceExhausted
from plait.core.handler import Attrs
from plait.core.op import Op
from plait.core.spec import Spec
from plait.devices.cpu.reference import run_kernel
from plait.devices.gpu import driver
from plait.devices.gpu.card import Card
from plait.primitives.complex_parts import complex_dtype

Operand = tuple[int, Spec]
"""An address, and what lies there."""

_LEAST_ELEMENTS = 1 << 12  # for fewer, the trip to the host is quicker


def run(card: Card, op: Op, attrs: Attrs, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> None:
    is_large = op.name in _ON_DEVICE and dims.estimate(inputs[0][1].size) >= _LEAST_ELEMENTS
    if (
        is_large
        and all(spec.size for _, spec in (*inputs, *outputs))
        and _run_on_device(card, op, attrs, inputs, outputs)
    ):
        return
    with card:
        arrays = [card.download(address, spec.shape, spec.dtype.dtype) for address, spec in inputs]
    results = run_kernel(op, arrays, attrs)  # outside the lock, since it may be a user's callback
    with card:
        for (address, spec), result in zip(outputs, results, strict=True):
            if (result.shape, result.dtype) != (spec.shape, spec.dtype.dtype):
                raise Internal(f"its kernel gave {result.dtype}{list(result.shape)}, not {spec}")
            card.upload(address, result)


def _run_on_device(card: Card, op: Op, attrs: Attrs, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> bool:
    """False if the host must decide what the answer, or the error, is."""
    cupy = driver.cupy()

    def view(operand: Operand, is_packed: bool) -> Any:
        address, spec = operand
        memory = cupy.cuda.UnownedMemory(address, spec.size * spec.dtype.itemsize, None, card.index)
        shape, dtype = (spec.shape[:-1], complex_dtype(spec.dtype)) if is_packed else (spec.shape, spec.dtype)
        return cupy.ndarray(shape, dtype.dtype, cupy.cuda.MemoryPointer(memory, 0))

    options, ((address, spec),) = dict(attrs), outputs
    packed = options.pop("packed", [False] * len(inputs))  # which operands are complex numbers, as pairs of floats
    with card, cupy.cuda.Stream.null, cupy.cuda.using_allocator(card.pool.malloc):
        try:
            result = cupy.ascontiguousarray(_ON_DEVICE[op.name](cupy, *map(view, inputs, packed), **options))
            if result.nbytes != spec.size * spec.dtype.itemsize:
                raise Internal(f"CuPy gave {result.dtype}{list(result.shape)} for {spec}")
            driver.copy("cuMemcpyDtoDAsync_v2", address, result.data.ptr, result.nbytes)
        except np.linalg.LinAlgError:
            return False
        except MemoryError as error:
            raise ResourceExhausted(f"GPU:{card.index} has no memory for {op.name}: {error}") from None
    return True


def _keys(cupy: Any, x: Any) -> Any:
    """Integers in the order of `x`. CuPy's comparisons of floats take subnormals for zero."""
    if x.dtype.kind in "biu":
        return x
    bits = x.view(f"i{x.itemsize}")
    infinity = np.array(np.inf, x.dtype).view(bits.dtype).item()
    size = bits & np.iinfo(bits.dtype).max
    return cupy.where(size > infinity, infinity + 1, cupy.where(bits < 0, -size, size))


def _argsort(cupy: Any, x: Any, count: int, descending: bool) -> Any:
    keys = _keys(cupy, x)
    return cupy.argsort(~keys if descending else keys, -1)[..., :count]


def _sort(cupy: Any, x: Any) -> Any:
    return cupy.take_along_axis(x.view(f"i{x.itemsize}"), cupy.argsort(_keys(cupy, x), -1), -1)


def _solver(name: str) -> Callable[..., Any]:
    def solve(cupy: Any, *matrices: Any) -> Any:
        with import_module("cupyx").errstate(linalg="raise"):
            result = getattr(cupy.linalg, name)(*matrices)
        if not cupy.isfinite(result).all():
            raise np.linalg.LinAlgError
        return result

    return solve


def _irfft(cupy: Any, x: Any, length: int, norm: str) -> Any:
    """cuFFT's result is undefined unless the frequencies that are their own mirror images are real."""
    x = x.copy()
    for frequency in (0, -1)[: 2 - length % 2]:
        x[..., frequency] = x[..., frequency].real
    return cupy.fft.irfft(x, length, norm=norm)


_ON_DEVICE: dict[str, Callable[..., Any]] = {
    "argsort": _argsort,
    "sort": _sort,
    "fft": lambda cupy, x, inverse, norm: (cupy.fft.ifft if inverse else cupy.fft.fft)(x, norm=norm),
    "rfft": lambda cupy, x, norm: cupy.fft.rfft(x, norm=norm),
    "irfft": _irfft,
    **{name: _solver(name) for name in ("solve", "inv", "cholesky")},
}

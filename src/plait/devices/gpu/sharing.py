"""Memory that is shared with other libraries, through DLPack."""

from typing import Any

from plait.base import dtypes
from plait.base.errors import InvalidArgument
from plait.core.spec import Spec
from plait.devices.gpu import driver
from plait.devices.gpu.card import Card

_VECTOR_BYTES = 16


class Borrowed:
    """Another library's array, which Plait never writes to."""

    def __init__(self, array: Any) -> None:
        self.array, self.ptr = array, array.data.ptr


def lend(card: Card, payload: Any, spec: Spec, **options: Any) -> Any:
    """A capsule. The consumer's stream waits for the work that has been queued so far."""
    cupy = driver.cupy()
    with card, cupy.cuda.Stream.null:
        array = cupy.ndarray(spec.shape, spec.dtype.dtype, payload.array.data if type(payload) is Borrowed else payload)
        return (array.copy() if options.pop("copy", None) else array).__dlpack__(**options)


def borrow(card: Card, source: Any, copy: bool | None) -> tuple[Any, Spec]:
    cupy = driver.cupy()
    with card, cupy.cuda.Stream.null, cupy.cuda.using_allocator(card.pool.malloc):
        array = cupy.from_dlpack(source)
        spec = Spec(array.shape, dtypes.from_numpy(array.dtype))
        if not copy and array.flags.c_contiguous and array.data.ptr % _VECTOR_BYTES == 0:
            return Borrowed(array), spec
        if copy is False:
            raise InvalidArgument("an array with gaps, or not aligned to 16 bytes, needs a copy, but copy is False")
        bits = array.view(f"u{array.itemsize}") if spec.dtype.is_half else array
        return bits.copy(order="C").data, spec

"""Sharing memory with other libraries.

NumPy does the work for the CPU. Another device takes part by defining `dlpack_device()`, `to_dlpack(value, **options)`
and `from_dlpack(producer, copy)`.
"""

import ctypes
from typing import Any

import numpy as np

from plait.array.convert import asarray
from plait.array.tensor import Tensor
from plait.base import dtypes
from plait.base.errors import Error, InvalidArgument
from plait.core import context
from plait.core.handler import Device
from plait.core.state import fetch

_CPU, _CUDA = 1, 2
_HOST_MEMORY = (_CPU, 3, 11)  # also what CUDA and ROCm have pinned
_UINT, _BFLOAT = 1, 4
_VERSION = (1, 0)


class CannotShare(InvalidArgument, BufferError):
    """Both kinds, since DLPack asks for `BufferError`."""


class _Header(ctypes.Structure):
    """The start of a `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
    )


_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _header(capsule: object) -> _Header:
    """NumPy has no bfloat16, so for it the dtype in the capsule is changed to uint16 and back."""
    if _is_named(capsule, b"dltensor"):
        return _Header.from_address(_pointer(capsule, b"dltensor"))
    if _is_named(capsule, b"dltensor_versioned"):
        address = _pointer(capsule, b"dltensor_versioned")
        if ctypes.c_uint32.from_address(address).value == _VERSION[0]:
            return _Header.from_address(address + 32)  # past the version, the owner, the deleter and the flags
    raise CannotShare("the producer gave no unused DLPack capsule of a known version")


def device_of(x: Tensor) -> tuple[int, int]:
    """A device that cannot share its memory exports a copy on the CPU."""
    device: Any = x.device
    return device.dlpack_device() if hasattr(device, "dlpack_device") else (_CPU, 0)


def export(x: Tensor, stream: Any, max_version: Any, dl_device: Any, copy: bool | None) -> Any:
    value, target = x._value, device_of(x) if dl_device is None else tuple(dl_device)
    holder: Any = value.handler.settled(value).handler
    if hasattr(holder, "to_dlpack") and target == device_of(x):
        return holder.to_dlpack(value, stream=stream, max_version=max_version, copy=copy)
    if target != (_CPU, 0) or value.dtype is dtypes.string or x.device.group:
        raise CannotShare(f"it cannot be exported to the DLPack device {target}").at(f"__dlpack__({value.spec})")
    array = fetch(value)
    if not array.flags.writeable and getattr(array.base, "ndim", None) == 0 and array is value.payload:
        array = value.payload = array.copy()  # a constant had no memory of its own until now
    is_shareable = array is value.payload and (array.flags.writeable or tuple(max_version or ()) >= _VERSION)
    # Some consumers abort on a negative stride, and writing through a zero one would change many elements.
    steps = [step for step, size in zip(array.strides, array.shape, strict=True) if size > 1]
    if array.size and (not is_shareable or min(steps, default=1) <= 0):
        if copy is False:
            raise CannotShare("its layout or device needs a copy, but copy is False").at(f"__dlpack__({value.spec})")
        copy = True
    if copy or not array.size:
        array = array.copy()
    elif min(array.strides, default=0) < 0:
        array = array[tuple(slice(None, None, -1 if step < 0 else 1) for step in array.strides)]  # axes of size 1
    plain = array.view(np.uint16) if value.dtype is dtypes.bfloat16 else array
    capsule = plain.__dlpack__(stream=stream, max_version=max_version)
    if value.dtype is dtypes.bfloat16:
        _header(capsule).code = _BFLOAT
    return capsule


class _Capsule:
    """A capsule that has been taken from its producer, as NumPy wants to be given it."""

    def __init__(self, capsule: object) -> None:
        self.capsule = capsule

    def __dlpack__(self, **options: Any) -> object:
        return self.capsule


def _host_array(producer: Any, **options: Any) -> np.ndarray:
    if type(producer) is np.ndarray and producer.dtype.isbuiltin == 1:  # it needs no capsule
        return producer.view()
    try:
        capsule = producer.__dlpack__(max_version=_VERSION, **options)
    except TypeError:  # a producer from before DLPack 1.0 takes no such arguments
        capsule = producer.__dlpack__()
    header = _header(capsule)
    is_bfloat = (header.code, header.bits) == (_BFLOAT, 16)
    if is_bfloat:
        header.code = _UINT
    try:
        array = np.from_dlpack(_Capsule(capsule))  # type: ignore[arg-type]
    except (BufferError, RuntimeError, ValueError) as error:
        raise CannotShare(str(error)) from None
    return array.view(dtypes.bfloat16.dtype) if is_bfloat else array


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """A tensor that shares the memory of an array from another library, unless `copy` or `device` needs a copy.

    Plait never writes to that memory. What the other library writes there, the tensor sees.
    """
    try:
        wanted = None if device is None else context.context().find(device)
        result = x if isinstance(x, Tensor) else _imported(x, wanted, copy)
        if copy is False and wanted not in (None, result.device):
            raise CannotShare(f"going from {result.device} to {wanted} needs a copy, but copy is False")
        return asarray(result, device=wanted, copy=copy or None)
    except Error as error:
        raise error.at(f"from_dlpack({type(x).__name__})") from None


def _imported(producer: Any, wanted: Device | None, copy: bool | None) -> Tensor:
    kind, index = producer.__dlpack_device__()
    wants_cpu = wanted is not None and wanted.type == "CPU"
    if kind == _CUDA and not wants_cpu:
        gpu: Any = context.context().find(f"GPU:{index}")
        return Tensor(gpu.from_dlpack(producer, False if copy is False else None))
    if kind not in _HOST_MEMORY and not wants_cpu:
        raise CannotShare(f"Plait has no device of DLPack's type {int(kind)}; ask for a copy with device='CPU:0'")
    options: dict[str, Any] = {} if kind in _HOST_MEMORY else {"dl_device": (_CPU, 0)}
    array = _host_array(producer, **options, **{"copy": False} if copy is False else {})
    if not array.flags.aligned:
        if copy is False:
            raise CannotShare("its elements are not aligned, which needs a copy, but copy is False")
        array = array.copy()
    try:
        return Tensor((wanted if wanted and wants_cpu else context.context().cpu).from_numpy(array))
    except Error as error:
        raise CannotShare(str(error)) from None

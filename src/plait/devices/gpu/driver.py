"""The CUDA driver and cuBLAS, called directly: CuPy can neither build a graph node by node nor put cuBLAS in one."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from importlib import import_module
from typing import Any, NoReturn

from plait.base.errors import Internal, NotFound, ResourceExhausted

OUT_OF_MEMORY = 2
_CUBLAS_OUT_OF_MEMORY = 3


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


class KernelNode(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("parameters", c_void_p),
        ("unused", c_void_p * 3),
    )


@cache
def cuda() -> Any:
    try:
        return ctypes.CDLL("nvcuda.dll" if hasattr(ctypes, "WinDLL") else "libcuda.so.1")
    except OSError:
        raise NotFound("there is no NVIDIA driver") from None


@cache
def cupy() -> Any:
    try:
        return import_module("cupy")
    except ImportError as error:
        raise NotFound(
            f"""CuPy cannot be imported ({error}): install Plait with pip install ".[gpu]" """.strip()
        ) from None


@cache
def cublas() -> Any:
    finder = import_module("cuda.pathfinder")
    try:
        return ctypes.CDLL(finder.load_nvidia_dynamic_lib("cublas").abs_path)
    except finder.DynamicLibNotFoundError as error:
        raise NotFound(f"products of matrices on a GPU need cuBLAS: {error}") from None


@cache
def nccl() -> Any:
    """CuPy's wrapper, or None if the library is not installed."""
    finder = import_module("cuda.pathfinder")
    try:
        finder.load_nvidia_dynamic_lib("nccl")
    except finder.DynamicLibNotFoundError:
        return None
    wrapper = import_module("cupy.cuda.nccl")
    return wrapper if wrapper.available else None


def count() -> int:
    """The number of GPUs, or `NotFound` saying what is missing."""
    if status := cuda().cuInit(0):
        raise NotFound(f"the NVIDIA driver has no GPU to offer ({describe(status)})")
    cupy()
    return number("cuDeviceGetCount")


def describe(status: int) -> str:
    text = c_char_p()
    cuda().cuGetErrorString(status, byref(text))
    return text.value.decode() if text.value else f"error {status}"


def fail(status: int) -> NoReturn:
    raise (ResourceExhausted if status == OUT_OF_MEMORY else Internal)(f"CUDA failed: {describe(status)}")


def call(name: str, *arguments: Any) -> None:
    """A bare int is passed as 32 bits, so pointers and sizes must be wrapped."""
    if status := getattr(cuda(), name)(*arguments):
        fail(status)


def create(name: str, *arguments: Any) -> c_void_p:
    """Call a function whose first parameter receives a handle."""
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


def number(name: str, *arguments: Any) -> int:
    result = c_int()
    call(name, byref(result), *arguments)
    return result.value


def copy(name: str, target: int, source: int, size: int) -> None:
    call(name, c_void_p(target), c_void_p(source), c_size_t(size), None)


def call_cublas(name: str, *arguments: Any) -> None:
    if status := getattr(cublas(), name)(*arguments):
        raise (ResourceExhausted if status == _CUBLAS_OUT_OF_MEMORY else Internal)(
            f"{name} failed with status {status}"
        )

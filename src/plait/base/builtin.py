"""Python builtins made from the addresses of native functions, which cost far less to call than ctypes does."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")

NO_ARGUMENTS, FAST_CALL = 0x4, 0x80  # CPython's METH_NOARGS and METH_FASTCALL


def python_symbols(*names: str) -> dict[str, int]:
    """The addresses of functions of Python's C API."""
    return {name: ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0 for name in names}


def keep_forever(thing: object) -> None:
    """For memory that native code points into, and may use even while the interpreter exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def builtin(address: int, convention: int, first: object) -> Callable[..., Any]:
    """A callable whose native function gets `first`, then the arguments as the convention has them."""
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return make(("PyCFunction_NewEx", ctypes.pythonapi))(_definition(address, convention), first, None)


def allocator(cls: type[T]) -> Callable[[], T]:
    """What `object.__new__(cls)` does for a class with slots alone, in a third of the time."""
    (address,) = python_symbols("PyType_GenericAlloc").values()
    return builtin(address, NO_ARGUMENTS, cls)  # the null that stands for no arguments is its count of items


@cache
def _definition(address: int, convention: int) -> int:
    name = ctypes.create_string_buffer(b"native")
    definition = (ctypes.c_void_p * 4)(ctypes.addressof(name), address, convention, None)
    keep_forever((name, definition))
    return ctypes.addressof(definition)

"""Makes an entry point callable as a Python builtin."""

import struct
from collections.abc import Callable
from functools import cache

from plait.base.builtin import FAST_CALL, builtin
from plait.compiler.cpu.target import host
from plait.compiler.llvm.builder import Module
from plait.compiler.llvm.jit import Unit

_HEAD = object.__basicsize__
_ARRAY_DATA, _ARRAY_FLAGS, _C_CONTIGUOUS = _HEAD, _HEAD + 48, 1  # NumPy's PyArrayObject, which is a stable ABI
_BYTES_DATA = bytes.__basicsize__ - 1


def launcher(entry: int, pool: int, checked: int, releases_gil: bool) -> Callable[..., bool]:
    """`launch(host, *arrays)`. It gives False, without running, unless the first `checked` arrays are contiguous."""
    address = routines()["launch"].address("launch")
    return builtin(address, FAST_CALL, struct.pack("4q", entry, pool, checked, releases_gil))


@cache
def routines() -> dict[str, Unit]:
    module = Module()
    _write_launch(module)
    _write_call_host(module)
    return host().routines(module, ["launch", "call_host"])


def _write_launch(module: Module) -> None:
    f = module.function("launch", ["ptr %settings", "ptr %objects", "i64 %count"], "ptr")
    entry, pool, checked, releases_gil = (
        f.load(kind, f.at("%settings", _BYTES_DATA + 8 * n)) for n, kind in enumerate(["ptr", "ptr", "i64", "i64"])
    )
    arguments = f.op(f"alloca ptr, i64 {f.add('%count', 1)}")
    f.store("ptr", pool, arguments)
    f.store("ptr", f.load("ptr", "%objects"), f.at(arguments, 1, "ptr"))
    with f.loop(1, "%count") as n:
        array = f.load("ptr", f.at("%objects", n, "ptr"))
        flags = f.op(f"and i32 {f.load('i32', f.at(array, _ARRAY_FLAGS))}, {_C_CONTIGUOUS}")
        with f.when(f.compare("eq", flags, 0, "i32"), unlikely=True), f.when(f.compare("sle", n, checked)):
            f.leave(f"ptr {f.call('ptr', 'PyBool_FromLong', ('i64', 0))}")
        f.store("ptr", f.load("ptr", f.at(array, _ARRAY_DATA)), f.at(arguments, f.add(n, 1), "ptr"))
    state = f.variable("ptr", "null")
    with f.when(f.compare("ne", releases_gil, 0)):
        state.set(f.call("ptr", "PyEval_SaveThread"))
    succeeded = f.op(f"call i1 {entry}(ptr {arguments})")
    with f.when(f.compare("ne", releases_gil, 0)):
        f.call("void", "PyEval_RestoreThread", ("ptr", state.get()))
    with f.when(succeeded):
        f.leave(f"ptr {f.call('ptr', 'PyBool_FromLong', ('i64', 1))}")
    f.leave("ptr null")


def _write_call_host(module: Module) -> None:
    """`host(request, table)` under the GIL. If it raises, the exception stays pending for the launcher."""
    f = module.function("call_host", ["ptr %host", "i64 %request", "ptr %table"], "i1")
    state, pair = f.call("i32", "PyGILState_Ensure"), f.reserve("[2 x ptr]")
    numbers = [
        f.call("ptr", "PyLong_FromLongLong", ("i64", n)) for n in ("%request", f.op("ptrtoint ptr %table to i64"))
    ]
    for n, number in enumerate(numbers):
        f.store("ptr", number, f.at(pair, n, "ptr"))
    result = f.call("ptr", "PyObject_Vectorcall", ("ptr", "%host"), ("ptr", pair), ("i64", 2), ("ptr", "null"))
    for each in (*numbers, result):
        f.call("void", "Py_DecRef", ("ptr", each))
    f.call("void", "PyGILState_Release", ("i32", state))
    f.leave(f"i1 {f.compare('ne', result, 'null', 'ptr')}")

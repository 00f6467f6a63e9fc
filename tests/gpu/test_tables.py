"""The tables that hold the CPU to NumPy, on a real GPU."""

import runpy
from pathlib import Path

import op_table
import pytest
from op_table import ALL, LARGE, ROWS, rows_for

import plait as pt

_HARD_INPUTS = runpy.run_path(str(Path(__file__).parents[1] / "array" / "test_hard_inputs.py"))
TestHardInputs = type(
    "TestHardInputs",
    (),
    {"pytestmark": _HARD_INPUTS["pytestmark"]}
    | {name: staticmethod(test) for name, test in _HARD_INPUTS.items() if name.startswith("test_")},
)


@pytest.fixture(autouse=True)
def _scope(real_gpu):
    with pt.device(real_gpu):
        yield


@pytest.mark.parametrize("name", ALL)
def test_eager(name):
    for row in rows_for(name):
        op_table.check_eager(row, name)


@pytest.mark.parametrize("part", range(8))
def test_large_eager(part):
    """In float32 where it can, and in one other dtype, which differs from row to row."""
    for number, row in list(enumerate(ROWS))[part::8]:
        if any(op_table.N in shape for shape in row.shapes):
            for name in {"float32", row.dtypes[number % len(row.dtypes)]} & set(row.dtypes):
                op_table.check_eager(row, name, length=LARGE)


@pytest.mark.parametrize("name", ALL)
def test_compiled(name):
    op_table.check_compiled(rows_for(name, traceable=True), name)


@pytest.mark.parametrize("name", ["float32", "complex128"])
def test_gradients(name):
    op_table.check_gradients(rows_for(name, traceable=True), name, compiled=True)

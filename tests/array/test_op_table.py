import inspect

import op_table
import pytest
from op_table import ALL, LARGE, ROWS, rows_for

import plait as pt

NOT_OPS = {
    *("broadcast_shapes", "can_cast", "finfo", "iinfo", "isdtype", "result_type"),
    *("check", "execute", "from_dlpack", "list_ops", "get_op"),
}
EACH_ROW = pytest.mark.parametrize("row", ROWS, ids=repr)


@EACH_ROW
def test_eager(row):
    for name in row.dtypes:
        op_table.check_eager(row, name)


@pytest.mark.parametrize("row", [row for row in ROWS if any(op_table.N in shape for shape in row.shapes)], ids=repr)
def test_large_eager(row):
    """In float32 where it can, and in one other dtype, which differs from row to row."""
    for name in {"float32", row.dtypes[ROWS.index(row) % len(row.dtypes)]} & set(row.dtypes):
        op_table.check_eager(row, name, length=LARGE)


@pytest.mark.parametrize("name", ALL)
def test_compiled(name):
    op_table.check_compiled(rows_for(name, traceable=True), name)


@pytest.mark.parametrize("row", [row for row in ROWS if row.is_traceable], ids=repr)
def test_vmap(row):
    for name in row.dtypes:
        op_table.check_vmap(row, name)


@pytest.mark.parametrize("name", ["float32", "float64", "complex64", "complex128"])
def test_gradients(name):
    op_table.check_gradients(rows_for(name, traceable=True), name)


@pytest.mark.parametrize("name", ["float32", "complex128"])
def test_compiled_gradients(name):
    op_table.check_gradients(rows_for(name, traceable=True), name, compiled=True)


class Recorder:
    """A namespace that notes which of its functions are used."""

    def __init__(self, namespace, used):
        self.namespace, self.used = namespace, used

    def __getattr__(self, name):
        found = getattr(self.namespace, name)
        self.used.add(found)
        return Recorder(found, self.used) if inspect.ismodule(found) else found


def test_no_public_op_is_missing():
    used = set()
    for row in ROWS:
        row.call(Recorder(pt, used), *map(pt.asarray, op_table.inputs(row, row.dtypes[-1])))
    names = [name for name, home in pt._homes().items() if home.startswith("plait.array") and name not in NOT_OPS]
    public = {name: getattr(pt, name) for name in names}
    public |= {name: getattr(space, name) for space in (pt.linalg, pt.fft) for name in space.__all__}
    ops = {name: op for name, op in public.items() if inspect.isfunction(op)}
    assert len(ops) > 150
    assert [name for name, op in ops.items() if op not in used] == []

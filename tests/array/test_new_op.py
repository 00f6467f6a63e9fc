"""A new elementwise op takes an edit to one file."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import plait as pt
from plait.core.value import PRIMITIVES
from plait.primitives.families import Elementwise

EDIT = """
from plait.primitives.families import elementwise

__all__ += ["softsign"]
softsign = _unary(
    elementwise(
        "softsign",
        dtypes.FLOAT,
        lambda x: x / (1 + np.abs(x)),
        lambda x: x / (1 + x.apply("abs")),
        [lambda x, y: (1 - arithmetic.absolute(y)) * (1 - arithmetic.absolute(y))],
    )
)
"""

USE = """
import numpy as np
from numpy.testing import assert_allclose

import plait as pt
from plait.compiler import fingerprint

data = np.linspace(-3, 3, 12, dtype=np.float32).reshape(3, 4)
x, values, slopes = pt.asarray(data), data / (1 + abs(data)), 1 / (1 + abs(data)) ** 2
assert "softsign" in pt.__all__ and "softsign" in pt.list_ops()
assert pt.softsign([1, 3]).tolist() == [0.5, 0.75]
assert len(pt.function(lambda x: pt.softsign(x * 2) + 1).lower(x).kernels) == 1
assert fingerprint.of_graph(pt.function(pt.softsign).lower(x).graph) is None  # an edit must not meet stale code
for fn in (pt.softsign, pt.function(pt.softsign), pt.vmap(pt.softsign)):
    assert_allclose(fn(x), values, 1e-6)
    assert_allclose(pt.grad(lambda x: pt.sum(fn(x)))(x), slopes, 1e-6)
    assert_allclose(pt.jvp(fn, [x], [x])[1], slopes * data, 1e-6)
for path in ("model.plait", "model.onnx"):
    pt.save(path, lambda x: pt.softsign(x), x)
    assert_allclose(*pt.load(path)(x=x).values(), values, 1e-6)
"""


def test_programs_of_the_built_in_ops_can_be_kept_on_disk():
    ops = [op for op in PRIMITIVES.values() if isinstance(op, Elementwise)]
    assert len(ops) > 50 and all(op.element.__module__.startswith("plait.primitives.") for op in ops)


def test_it_is_public_compiled_differentiated_mapped_saved_and_exported(tmp_path):
    copy = shutil.copytree(Path(pt.__file__).parent, tmp_path / "plait")
    with open(copy / "array" / "elementwise.py", "a", encoding="utf-8") as file:
        file.write(EDIT)
    subprocess.run([sys.executable, "-c", USE], cwd=tmp_path, env=os.environ | {"PYTHONPATH": "."}, check=True)

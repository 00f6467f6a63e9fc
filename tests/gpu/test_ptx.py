"""What can be said of the code with no GPU."""

import re
import shutil
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import pytest
from gpu.cases import DTYPES, edge_pairs, every_op, normal

import plait as pt
from benchmarks.frameworks import plait as programs
from benchmarks.workloads import WORKLOADS, Draw


@pytest.fixture(scope="module")
def assemble(tmp_path_factory):
    wheels = getattr(find_spec("nvidia"), "submodule_search_locations", [])
    found = [shutil.which("ptxas"), *[path for folder in wheels for path in Path(folder).glob("*/bin/ptxas")]]
    ptxas = next(filter(None, found), None) or pytest.skip("needs ptxas, from the CUDA toolkit or nvidia-cuda-nvcc")
    folder = tmp_path_factory.mktemp("ptx")

    def run(code, target="sm_90"):
        assert code.count(".version") == 1 and f".target {target}" in code and ".entry" in code
        assert not re.search(r"\.(approx|ftz|full)\b|abs\.f32|[su]16x2|mul\.hi\.u32|\b(add|sub|mul)\.f(32|64)", code), (
            "ptxas may round these otherwise, or get them wrong"
        )
        (folder / "code.ptx").write_text(code)
        result = subprocess.run(
            [ptxas, "-O0", f"-arch={target}", "code.ptx"], cwd=folder, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr

    return run


def lowered(function, *arrays, target="sm_90"):
    return pt.function(function).lower(*map(pt.asarray, arrays), target=target)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_op_and_dtype(assemble, dtype):
    assemble(lowered(every_op, *edge_pairs(dtype, 1000)).code)


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_benchmark(assemble, name, monkeypatch):
    found, showing = [], ModuleType("plait")
    showing.__getattr__ = partial(getattr, pt)
    showing.function = lambda f: lambda *xs: found.append(pt.function(f).lower(*xs, target="sm_90"))
    monkeypatch.setattr(programs, "pt", showing)
    programs.prepare(WORKLOADS[name].draw(Draw(0, name, "cpu")), "compiled", "cpu")()
    if name == "matmul_large":
        assert [str(step).split()[0] for step in found[0].kernels] == ["cuBLAS"]
    else:
        assemble(found[0].code)


def test_a_kernel_of_very_many_operands(assemble):
    def total(*xs):
        return xs[0] if len(xs) == 1 else total(*xs[::2]) + total(*xs[1::2])

    assemble(lowered(total, *[normal(3)] * 600).code)


def test_vectors_of_16_bit_integers(assemble):
    assemble(lowered(lambda x: pt.maximum(x + 2, 7), normal(300_000, dtype=pt.int16)).code)


def test_the_oldest_target(assemble):
    assemble(lowered(pt.nn.softmax, normal(9, 999, dtype=pt.bfloat16), target="sm_75").code, "sm_75")


@pytest.mark.parametrize("function", [pt.nn.softmax, pt.nn.layer_norm])
def test_a_row_is_read_once_in_vectors_by_one_kernel(function):
    low = lowered(function, normal(512, 1024))
    (kernel,) = low.kernels
    assert (len(kernel.reads), len(kernel.writes)) == (1, 1)
    assert (
        len(re.findall(r"ld\.global", low.code))
        == len(re.findall(r"ld\.global\.nc\.v", low.code))
        == kernel.layout.unroll
    )


@pytest.mark.parametrize("target", ["sm_1", "gfx90a", 90])
def test_an_unknown_target_is_refused(target):
    with pytest.raises(pt.errors.InvalidArgument, match="no target"):
        lowered(pt.exp, normal(3), target=target)


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ("ctypes.CDLL = missing", "there is no NVIDIA driver"),
        ("ctypes.CDLL = lambda name: Mock(cuInit=lambda flags: 100)", "the NVIDIA driver has no GPU"),
        (
            "ctypes.CDLL = lambda name: Mock(cuInit=lambda flags: 0); sys.modules['cupy'] = None",
            "CuPy cannot be imported",
        ),
    ],
)
def test_asking_for_a_gpu_says_what_is_missing(setup, reason):
    script = f"""
import ctypes, sys, plait as pt
from unittest.mock import Mock
def missing(name): raise OSError
pt.ones(1)
{setup}
assert [device.type for device in pt.devices()] == ["CPU"]
pt.device("GPU:0")
"""
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.splitlines()[-1]
    assert "NotFound" in error and reason in error

"""The GPU's answers beside the CPU's, which other tests hold to NumPy's."""

import numpy as np
import pytest
import random_programs
from gpu.cases import DTYPES, PROGRAMS, edge_pairs, every_op, normal

import plait as pt


def assert_agree(actual, expected, tolerance=0, name=""):
    for found, wanted in zip(pt.tree.leaves(actual), pt.tree.leaves(expected), strict=True):
        assert (found.shape, found.dtype, found.device.type) == (wanted.shape, wanted.dtype, "GPU"), name
        a, b = found.numpy(), wanted.numpy()
        if wanted.dtype.kind == "float":
            with np.errstate(all="ignore"):
                a, b = a.astype(np.float64), b.astype(np.float64)
        if tolerance:
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * abs(b).max(), err_msg=name)
        else:
            np.testing.assert_array_equal(a, b, err_msg=name)
            np.testing.assert_array_equal(np.signbit(a[b == 0]), np.signbit(b[b == 0]), err_msg=name)


def on(device, function, arrays):
    with pt.device(device):
        return function(*map(pt.asarray, arrays))


@pytest.mark.parametrize("name", PROGRAMS)
def test_compiled(gpu, name):
    function, arguments, tolerance = PROGRAMS[name]
    assert_agree(on(gpu, pt.function(function), arguments()), on(None, function, arguments()), tolerance)


@pytest.fixture
def tiny_gpu(monkeypatch):
    """Small tensors then take the ways of large ones: vectors, split sums, runs, tiles and cuBLAS."""
    limits = {"kernels._BUSY": 16, "kernels._HELD": 8, "products._LEAST_WORK": 1, "products._LEAST_SIDE": 2}
    limits |= {"schedule._ENOUGH_ROWS": 64, "schedule._RUN": 2, "schedule._TILE": 8, "updates._RUN": 4}
    for name, limit in limits.items():
        monkeypatch.setattr(f"plait.compiler.gpu.{name}", limit)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(gpu, tiny_gpu, seed):
    random_programs.check(seed, gpu, modes=["compiled"])


def check_every_op(device, dtype, size):
    """The CPU's compiled code has the same math functions, so even those agree in every bit."""
    arrays = edge_pairs(dtype, size)
    actual, expected = (on(each, pt.function(every_op), arrays) for each in (device, None))
    for name in expected:
        assert_agree(actual[name], expected[name], name=name)


@pytest.mark.parametrize("dtype", [pt.bfloat16, pt.int16], ids=str)
def test_elementwise_ops(gpu, dtype):
    check_every_op(gpu, dtype, 1001)


class TestOnHardware:
    @pytest.mark.parametrize("size", [1001, 300_001])
    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_every_op_and_dtype(self, real_gpu, dtype, size):
        check_every_op(real_gpu, dtype, size)

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_every_op_in_vectors(self, real_gpu, dtype, monkeypatch):
        monkeypatch.setattr("plait.compiler.gpu.fuse._MAX_STAGES", 1)  # a long kernel takes one element at a time
        check_every_op(real_gpu, dtype, 300_000)

    @pytest.mark.parametrize("name", PROGRAMS)
    def test_eager(self, real_gpu, name):
        function, arguments, tolerance = PROGRAMS[name]
        assert_agree(on(real_gpu, function, arguments()), on(None, function, arguments()), tolerance)

    @pytest.mark.parametrize("seed", [*range(100, 260), 2456])
    def test_random_programs(self, real_gpu, seed):
        random_programs.check(seed, real_gpu, modes=["compiled", "eager"][: 1 + (seed % 4 == 0)])

    @pytest.mark.parametrize("seed", [*range(300, 460), 5104])
    def test_random_programs_as_if_large(self, real_gpu, tiny_gpu, seed):
        random_programs.check(seed, real_gpu, modes=["compiled"])

    @pytest.mark.parametrize("length", [4096, 1001])
    def test_fourier_transforms(self, real_gpu, length):
        def transforms(x):
            spectrum = pt.fft.rfft(x, norm="ortho")
            return abs(pt.fft.ifft(spectrum)), pt.fft.irfft(spectrum * (1 + 2j), n=length)

        arrays = [normal(9, length)]
        for function in (transforms, pt.function(transforms)):
            assert_agree(on(real_gpu, function, arrays), on(None, transforms, arrays), 1e-5)

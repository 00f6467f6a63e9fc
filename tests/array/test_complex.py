from math import inf, nan

import numpy as np
import pytest
from op_table import assert_close

import plait as pt


def test_the_gradient_is_the_conjugate_of_the_steepest_ascent():
    gradient = pt.grad(lambda z: 2 * pt.real(z) + 3 * pt.imag(z))
    assert gradient(pt.asarray(1j)).item() == pt.function(gradient)(pt.asarray(1j)).item() == 2 - 3j


def test_loops_branches_and_variables_hold_complex_numbers():
    total = pt.Variable(pt.zeros(2, dtype=pt.complex128))

    def f(z, factors):
        z = pt.while_loop(lambda z: pt.max(pt.abs(z)) < 10, lambda z: z * (1 + 1j), z)
        z, history = pt.scan(lambda z, factor: (z * factor, pt.fft.fft(z)), z, factors)
        total.assign_add(pt.cond(pt.real(z[0]) > 0, pt.conj, pt.sqrt, z))
        return history

    z, factors = np.array([1 + 2j, -1j]), np.array([2, 1j, -0.5])
    grown = z * (1 + 1j) ** 5
    history = np.fft.fft(np.outer([1, 2, 2j], grown))
    last = grown * -1j
    compiled = pt.function(f)
    for calls in (1, 2):
        assert_close(compiled(z, factors).numpy(), history, 4)
        assert_close(total.numpy(), calls * (last.conj() if last[0].real > 0 else np.sqrt(last)), 4)
    assert compiled.lower(z, factors).kernels


@pytest.mark.parametrize(
    ("f", "z", "wanted"),
    [
        (pt.expm1, complex(inf, 0), complex(inf, 0)),
        (pt.expm1, complex(-inf, 0), complex(-1, 0)),
        (pt.expm1, complex(-0.0, 0), 0j),
        (pt.tanh, complex(inf, 2), complex(1, 0)),
        (pt.sign, complex(-0.0, -0.0), 0j),
    ],
)
def test_special_values_where_numpy_departs_from_the_standard(f, z, wanted):
    assert repr(f(z).item()) == repr(pt.function(f)(pt.asarray(z)).item()) == repr(wanted)


def test_compiled_arithmetic_treats_special_values_as_numpy_does():
    parts = [0.0, -0.0, 1, -2, 1e200, 1e-200, inf, nan]
    values = np.array([complex(re, im) for re in parts for im in parts])
    a, b = np.meshgrid(values, values)
    quotient = pt.function(pt.divide)(a, b).numpy()
    with np.errstate(all="ignore"):
        wanted = a / b
    for part in (np.real, np.imag):
        np.testing.assert_allclose(part(quotient), part(wanted), 1e-14, 1e-300)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_eager_and_compiled_arithmetic_give_the_same_bits(dtype):
    def f(a, b):
        return pt.stack([a + b, a - b, a * b, a / b, pt.sqrt(a), a * 0.1j])

    a, b = (np.random.default_rng(0).normal(size=(2, 99, 2)) @ [1, 1j]).astype(dtype)
    assert f(pt.asarray(a), pt.asarray(b)).numpy().tobytes() == pt.function(f)(a, b).numpy().tobytes()


@pytest.mark.parametrize(
    "view", [lambda z: z.mT, lambda z: z[::-1, 1::2], pt.imag, lambda z: pt.broadcast_to(z[0], (2, 4))]
)
def test_compiled_code_reads_views(view):
    z = view(pt.asarray(np.arange(12).reshape(3, 4) * (1 - 2j)))
    np.testing.assert_array_equal(pt.function(lambda z: z * z)(z).numpy(), z.numpy() ** 2)

"""`pt.testing` must pass what is right and fail what is wrong."""

import numpy as np
import pytest

import plait as pt
from plait.testing import assert_close, check_grads, numerical_grad

A = pt.asarray


@pytest.mark.parametrize(
    ("fn", "slope", "points"),
    [
        (pt.exp, np.exp, [0, 1e-30, 1e-9, 1e-4, -3, 20]),
        (pt.log, np.reciprocal, [1e-30, 1e-9, 1e-3, 1, 1e30]),
        (pt.abs, np.sign, [1e-30, -1e-30, 0]),
        (lambda x: x**3, lambda x: 3 * x**2, [1e-30, 1e-3, 1e10]),
    ],
)
def test_numerical_grad_at_every_scale(fn, slope, points):
    for x in np.array(points, float):
        np.testing.assert_allclose(numerical_grad(fn, x).item(), slope(x), rtol=1e-7)


def test_numerical_grad_of_trees_in_float64():
    result = numerical_grad(lambda n, d: (d["a"] * n, d["a"] * d["z"]), 3, {"a": A([1.0, 2.0]), "z": A(1 + 2j)}, wrt=1)
    assert_close(result, {"a": np.array([4.0, 4.0]), "z": 3 + 0j}, rtol=1e-8)
    assert result["a"].dtype == pt.float64
    assert_close(numerical_grad(lambda z: z * z, A(1 + 2j)), 2 + 4j, rtol=1e-8)


def square_with(backward):
    square = pt.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), backward)
    return square


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_check_grads_finds_a_wrong_entry_and_a_wrong_second_order(mode):
    x = A([1.0, 2.0, 3.0])
    with pytest.raises(AssertionError, match=rf"{mode}-mode.*1 of 3 entries differ; the worst, at \(1,\)"):
        check_grads(square_with(lambda x, g: (g * x * A([2, 2.001, 2]),)), x, modes=[mode])
    frozen = square_with(lambda x, g: (2 * g * pt.stop_gradient(x),))
    check_grads(frozen, x, modes=[mode])
    with pytest.raises(AssertionError, match="derivative of the"):
        check_grads(frozen, x, modes=[mode], order=2)


def test_check_grads_of_modules_integers_and_complex_numbers():
    pt.random.seed(0)
    check_grads(lambda layer, x, i: layer(x)[i], pt.nn.Linear(2, 3), A([1.0, 2.0]), A([0, 2]))
    check_grads(lambda z, x: z * z * x, A([1 + 2j]), 0.5, order=2)
    with pytest.raises(pt.errors.InvalidArgument, match="must have a float"):
        check_grads(pt.argmax, A([1.0, 2.0]))


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (A([1.0]), np.array([1.001])),
        (A([1.0]), 1.0),
        (A(np.nan), 1.0),
        (A(1.0), np.nan),
        (A(1.0), np.inf),
        (A(-np.inf), np.inf),
        (A(2**62), 2**62 + 1),
        (A(1j), -1j),
        (A("a"), b"b"),
        ({"a": A(1)}, {"b": 1}),
    ],
)
def test_assert_close_fails(actual, expected):
    assert_close(actual, actual)
    with pytest.raises(AssertionError):
        assert_close(actual, expected)

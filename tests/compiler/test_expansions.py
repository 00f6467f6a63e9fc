"""Library calls that the compiler writes out in other primitives, against NumPy."""

import numpy as np
import pytest

import plait as pt
from plait.compiler.cpu.pipeline import Compiled
from plait.compiler.program import LibraryCall

rng = np.random.default_rng(0)
SOLVERS = {
    "solve": lambda xp, a: xp.linalg.solve(a, a[..., :2] + 1),
    "inv": lambda xp, a: xp.linalg.inv(a),
    "det": lambda xp, a: xp.linalg.det(a),
    "slogdet": lambda xp, a: xp.stack(list(xp.linalg.slogdet(a))),
    "cholesky": lambda xp, a: xp.linalg.cholesky(xp.tril(a @ a.mT + xp.eye(a.shape[-1], dtype=a.dtype))),
}


def compiled(fn, *args):
    function = pt.function(fn)
    steps = Compiled(function.lower(*args).graph, threads=1).lowered.host_steps
    assert not any(isinstance(step, LibraryCall) for step in steps)
    return function(*args).numpy()


@pytest.mark.parametrize(
    ("shape", "dtype"), [((1, 1), "f8"), ((37, 2, 2), "f4"), ((2, 9, 3, 3), "f8"), ((8, 8), "f8"), ((0, 4, 4), "f4")]
)
@pytest.mark.parametrize("name", SOLVERS)
def test_small_matrices(name, shape, dtype):
    a = rng.normal(size=shape).astype(dtype)
    a[..., 0, 0] *= shape[-1] == 1  # so that rows must be exchanged
    found, wanted = compiled(lambda a: SOLVERS[name](pt, a), a), SOLVERS[name](np, a.astype("f8"))
    assert found.dtype == dtype
    np.testing.assert_allclose(found, wanted, *[1e4 * np.finfo(dtype).eps] * 2)


def test_a_solution_has_a_small_residual_even_if_the_matrix_is_nearly_singular():
    hilbert = 1 / (np.arange(8) + np.arange(1, 9)[:, None])
    b = hilbert @ rng.normal(size=(8, 5))
    np.testing.assert_allclose(hilbert @ compiled(pt.linalg.solve, hilbert, b), b, atol=1e-14)


@pytest.mark.parametrize("name", ["solve", "inv", "cholesky"])
def test_one_bad_matrix_in_a_batch_raises(name):
    a = np.tile(np.eye(3), (50, 1, 1))
    a[31] = [[1, 2, 0], [2, 4, 0], [0, 0, 1]]
    call = pt.function(pt.linalg.cholesky if name == "cholesky" else lambda a: SOLVERS[name](pt, a))
    with pytest.raises(
        np.linalg.LinAlgError, match=rf"test_expansions.py.*{name}\(float64\[50, 3, 3.*(singular|not pos)"
    ):
        call(a)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", ["det", "slogdet"])
def test_determinants_at_the_edges(name, dtype):
    huge = np.finfo(dtype).max ** 0.75
    cases = [np.zeros((4, 4)), np.ones((4, 4)), np.eye(4)[::-1], np.eye(4)[[1, 0, 2, 3]], np.diag([1, np.nan, 1, 1])]
    a = np.array([*cases, np.diag([huge, huge, -1 / huge, 1 / huge]), np.diag([1, 0, -1, 1])], dtype)
    with np.errstate(all="ignore"):
        wanted = SOLVERS[name](np, a)
    np.testing.assert_allclose(compiled(lambda a: SOLVERS[name](pt, a), a), wanted, 1e-6, 1e-6)


def test_a_filter_and_its_gradient_in_a_loop_with_a_named_batch():
    def loss(start, noises):
        def step(p, noise):
            p = pt.linalg.inv(p + noise @ noise.mT + pt.eye(2, dtype=p.dtype))
            return p, pt.linalg.slogdet(p)[1] + pt.sum(pt.linalg.cholesky(p), (-2, -1))

        return pt.sum(pt.scan(step, start @ start.mT, noises)[1])

    specs = [pt.Spec(("n", 2, 2), pt.float64), pt.Spec((4, 2, 2), pt.float64)]
    gradient, args = pt.grad(loss), (rng.normal(size=(21, 2, 2)), rng.normal(size=(4, 2, 2)))
    np.testing.assert_allclose(pt.function(gradient, signature=specs)(*args), gradient(*args), 1e-10)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("count", "dtype"), [(1, "f4"), (2, "u1"), (7, "f2"), (64, "i8"), (1000, "f8")])
def test_searchsorted(count, dtype, side):
    edges = [np.nan, np.inf, -np.inf, -0.0, 0.0, np.nan] * (dtype[0] == "f")
    table = np.sort(np.array([*edges, *rng.integers(0, 30, count)], dtype)[:count])
    items = np.array([*edges, *range(32)], dtype)
    found = compiled(lambda table, items: pt.searchsorted(table, items, side=side), table, items)
    np.testing.assert_array_equal(found, np.searchsorted(table, items, side))


def test_searchsorted_with_a_table_for_each_row():
    tables, items = np.sort(rng.normal(size=(5, 11))), rng.normal(size=(5, 40))
    wanted = list(map(np.searchsorted, tables, items))
    np.testing.assert_array_equal(compiled(pt.vmap(pt.searchsorted), tables, items), wanted)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_exp(dtype):
    limit = np.log(np.finfo(dtype).max)
    parts = [
        0.0,
        -0.0,
        np.inf,
        -np.inf,
        np.nan,
        1e-30,
        1.5,
        -4,
        1e4,
        limit + 0.2,
        limit * 1.5,
        -limit * 1.05,
        3 * limit,
    ]
    z = np.array([complex(x, y) for x in parts for y in parts], dtype)
    found = compiled(pt.exp, z)
    with np.errstate(all="ignore"):
        wanted = np.exp(z)
    for part in (np.real, np.imag):
        np.testing.assert_allclose(part(found), part(wanted), 8 * np.finfo(dtype).eps, np.finfo(dtype).tiny / 1e5)
        is_settled = np.isfinite(z.imag) & ~np.isnan(part(wanted))  # C leaves the other signs open
        np.testing.assert_array_equal(np.signbit(part(found))[is_settled], np.signbit(part(wanted))[is_settled])

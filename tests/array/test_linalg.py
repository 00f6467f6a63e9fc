"""What the table of ops cannot show: awkward matrices, second derivatives, and LAPACK's threads."""

import numpy as np
import pytest
import threadpoolctl

import plait as pt

la = pt.linalg


def differences(f, a, step=1e-6):
    units = np.eye(a.size).reshape(-1, *a.shape) * step
    return np.reshape([(f(a + unit) - f(a - unit)) / (2 * step) for unit in units], a.shape)


@pytest.mark.parametrize(
    ("f", "a"),
    [
        (lambda xp, a: xp.linalg.det(a), np.arange(9.0).reshape(3, 3)),
        (lambda xp, a: xp.linalg.det(a), np.zeros((2, 2))),
        (lambda xp, a: xp.sum(xp.linalg.pinv(a) ** 2), np.eye(3, 2)),
        (lambda xp, a: xp.sum(xp.linalg.svd(a).S ** 3), np.eye(3)),
        (lambda xp, a: xp.sum(xp.exp(xp.linalg.eigh(a + a.T).eigenvalues)), np.eye(3)),
    ],
    ids=["singular det", "zero det", "pinv", "svd", "eigh"],
)
def test_gradients_are_finite_at_singular_matrices_and_repeated_values(f, a):
    np.testing.assert_allclose(pt.grad(lambda a: f(pt, a))(a).numpy(), differences(lambda a: f(np, a), a), atol=1e-7)


@pytest.mark.parametrize(
    "f",
    [
        la.det,
        la.inv,
        la.pinv,
        lambda a: la.slogdet(a).logabsdet,
        lambda a: la.solve(a, a.T),
        lambda a: la.cholesky(a @ a.T),
        lambda a: la.qr(a).Q,
        lambda a: la.svd(a).U ** 2,
        lambda a: la.eigh(a + a.T).eigenvectors ** 2,
        lambda a: pt.abs(la.eigvals(a)),
        lambda a: pt.abs(pt.fft.rfftn(a)),
        lambda a: la.vector_norm(pt.triu(a)),
    ],
)
def test_second_derivatives(f):
    a, direction = np.random.default_rng(0).normal(size=(2, 3, 3))
    gradient = pt.grad(lambda a: pt.sum(pt.sin(f(a))))
    wanted = (gradient(a + 1e-6 * direction) - gradient(a - 1e-6 * direction)).numpy() / 2e-6
    for found in (pt.jvp(gradient, (a,), (direction,))[1], pt.grad(lambda a: pt.sum(gradient(a) * direction))(a)):
        np.testing.assert_allclose(found.numpy(), wanted, 1e-5, 1e-5)


@pytest.mark.parametrize("f", [la.svdvals, la.eigvalsh, la.eigvals, la.pinv, lambda a: la.svd(a).U])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_one_bad_matrix_does_not_spoil_its_batch(f, bad, capfd):
    good, spoilt = f(np.array([[[2, 0], [0, 1]], [[bad, 1], [1, 1]]])).numpy()
    np.testing.assert_array_equal(good, f(np.diag([2.0, 1.0])).numpy())
    assert np.isnan(spoilt).all()
    assert capfd.readouterr() == ("", "")


def test_bits_do_not_depend_on_the_threads_of_blas_which_are_left_as_found():
    a, results = np.random.default_rng(0).normal(size=(200, 200)), []
    for threads in (1, 2):
        with threadpoolctl.threadpool_limits(threads, "blas"):
            before = threadpoolctl.threadpool_info()
            results.append(la.inv(a).numpy().tobytes())
            assert threadpoolctl.threadpool_info() == before
    assert results[0] == results[1]

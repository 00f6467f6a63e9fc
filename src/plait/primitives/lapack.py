"""The kernels of the matrix decompositions: NumPy's LAPACK, on one thread so that its bits are repeatable."""

import contextvars
import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.linalg import _umath_linalg
from threadpoolctl import ThreadpoolController

from plait.base.errors import InvalidArgument
from plait.base.forking import hold_during_fork
from plait.primitives.batches import by_rows

_lock = threading.RLock()  # the thread count is global, and a fork in the middle of a call would hang the child
hold_during_fork(lambda: _lock)
_caller = 0  # the thread that holds the lock


class BadMatrix(InvalidArgument, np.linalg.LinAlgError):
    """Both kinds, so that code written for NumPy catches it."""


@functools.cache
def _libraries() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


def on_one_thread(kernel: Callable[..., Any], cost: int = 2) -> Callable[..., Any]:
    """Each matrix is done by one thread, though a batch of them is shared out."""

    def alone(*arrays: np.ndarray, **attrs: Any) -> Any:
        if threading.get_ident() != _caller:  # under OpenMP, each thread has its own count
            for library in _libraries():
                library.set_num_threads(1)
        return kernel(*arrays, **attrs)

    shared = by_rows(alone, cost, rank=2)

    def run(*arrays: np.ndarray, **attrs: Any) -> Any:
        global _caller
        with _lock:
            _caller = threading.get_ident()
            counts = [(library, count) for library in _libraries() if (count := library.get_num_threads()) != 1]
            try:
                for library, _ in counts:
                    library.set_num_threads(1)
                return (shared if arrays[0].ndim > 2 else kernel)(*arrays, **attrs)
            except np.linalg.LinAlgError as error:
                raise BadMatrix(str(error).lower()) from None
            finally:
                for library, count in counts:
                    library.set_num_threads(count)

    return run


def iterative(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """A matrix that holds NaN or an infinity gives NaN, where LAPACK would fail for the whole batch, or never end."""

    def run(a: np.ndarray, *rest: np.ndarray, **attrs: Any) -> Any:
        if np.count_nonzero(is_finite := np.isfinite(a)) == a.size:
            return kernel(a, *rest, **attrs)
        is_bad = ~is_finite.all((-2, -1))
        results = kernel(np.where(is_bad[..., None, None], 0, a), *rest, **attrs)
        for result in results if isinstance(results, tuple) else [results]:
            result[is_bad] = np.nan
        return results

    return on_one_thread(run, cost=20)


def _routine(name: str, failure: str) -> Callable[..., Any]:
    """What NumPy's function calls. The wrapper is slow, and does single precision in double at a third of the speed."""
    ufunc, raising = getattr(_umath_linalg, name), contextvars.Context()
    raising.run(np.seterr, all="ignore", invalid="raise")  # which is how it reports a failure

    def run(*arrays: np.ndarray) -> Any:
        try:
            return raising.copy().run(ufunc, *arrays)
        except FloatingPointError:
            raise np.linalg.LinAlgError(failure) from None

    return run


SINGULAR, INDEFINITE = "singular matrix", "matrix is not positive definite"
solve, inv, cholesky = _routine("solve", SINGULAR), _routine("inv", SINGULAR), _routine("cholesky_lo", INDEFINITE)
_eigh, _eigvalsh = (_routine(name, "the eigenvalues did not converge") for name in ("eigh_lo", "eigvalsh_lo"))
_svdvals, _svd, _whole_svd = (_routine(name, "the SVD did not converge") for name in ("svd", "svd_s", "svd_f"))


def eig(a: np.ndarray, vectors: bool) -> tuple[np.ndarray, ...]:
    results = np.linalg.eig(a) if vectors else [np.linalg.eigvals(a)]
    return tuple(result.astype(np.promote_types(a.dtype, np.complex64), copy=False) for result in results)


def eigh(a: np.ndarray, vectors: bool) -> tuple[np.ndarray, ...]:
    return _eigh(a) if vectors else (_eigvalsh(a),)


def svd(a: np.ndarray, vectors: bool, complete: bool) -> tuple[np.ndarray, ...]:
    if not vectors:
        return (_svdvals(a),)
    u, s, vh = (_whole_svd if complete else _svd)(a)
    return s, u, vh


_reflectors, _thin_q, _square_q = (_routine(f"qr_{part}", "QR failed") for part in ("r_raw", "reduced", "complete"))


def qr(a: np.ndarray, complete: bool) -> tuple[np.ndarray, ...]:
    rows, columns = a.shape[-2:]
    count = rows if complete else min(rows, columns)
    packed = a.astype(np.complex128 if a.dtype.kind == "c" else np.float64)  # overwritten; there is no single routine
    scales = _reflectors(packed)
    q = (_square_q if count > columns else _thin_q)(packed, scales)
    r = packed[..., :count, :].astype(a.dtype)
    np.copyto(r, 0, where=np.arange(count)[:, None] > np.arange(columns))
    return q.astype(a.dtype, copy=False), r


def cofactors(a: np.ndarray) -> np.ndarray:
    """The derivative of the determinant in each element, which a singular matrix has too."""
    det = np.linalg.det(a)
    if ((np.abs(det) > np.finfo(a.dtype).tiny) & np.isfinite(det)).all():
        return det[..., None, None] * np.linalg.inv(a).mT
    u, s, vh = np.linalg.svd(a)
    others = np.where(np.eye(a.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
    return np.linalg.det(u @ vh)[..., None, None] * (u * others[..., None, :] @ vh).conj()

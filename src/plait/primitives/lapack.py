"""The kernels of the matrix decompositions: NumPy's LAPACK, on one thread so that its bits are repeatable."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from plait.base.errors import InvalidArgument
from plait.base.forking import hold_during_fork

_lock = threading.RLock()  # the thread count is global, and a fork in the middle of a call would hang the child
hold_during_fork(lambda: _lock)


class BadMatrix(InvalidArgument, np.linalg.LinAlgError):
    """Both kinds, so that code written for NumPy catches it."""


@functools.cache
def _libraries() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


def on_one_thread(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arrays: np.ndarray, **attrs: Any) -> Any:
        with _lock:
            counts = [(library, count) for library in _libraries() if (count := library.get_num_threads()) != 1]
            try:
                for library, _ in counts:
                    library.set_num_threads(1)
                return kernel(*arrays, **attrs)
            except np.linalg.LinAlgError as error:
                raise BadMatrix(str(error).lower()) from None
            finally:
                for library, count in counts:
                    library.set_num_threads(count)

    return run


def iterative(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """A matrix that holds NaN or an infinity gives NaN, where LAPACK would fail for the whole batch, or never end."""

    def run(a: np.ndarray, *rest: np.ndarray, **attrs: Any) -> Any:
        is_bad = ~np.isfinite(a).all((-2, -1))
        if not is_bad.any():
            return kernel(a, *rest, **attrs)
        results = kernel(np.where(is_bad[..., None, None], 0, a), *rest, **attrs)
        for result in results if isinstance(results, tuple) else [results]:
            result[is_bad] = np.nan
        return results

    return on_one_thread(run)


def eig(a: np.ndarray, vectors: bool) -> tuple[np.ndarray, ...]:
    results = np.linalg.eig(a) if vectors else [np.linalg.eigvals(a)]
    return tuple(result.astype(np.promote_types(a.dtype, np.complex64), copy=False) for result in results)


def eigh(a: np.ndarray, vectors: bool) -> tuple[np.ndarray, ...]:
    return np.linalg.eigh(a) if vectors else (np.linalg.eigvalsh(a),)


def svd(a: np.ndarray, vectors: bool, complete: bool) -> tuple[np.ndarray, ...]:
    if not vectors:
        return (np.linalg.svdvals(a),)
    u, s, vh = np.linalg.svd(a, full_matrices=complete)
    return s, u, vh


def cofactors(a: np.ndarray) -> np.ndarray:
    """The derivative of the determinant in each element, which a singular matrix has too."""
    det = np.linalg.det(a)
    if ((np.abs(det) > np.finfo(a.dtype).tiny) & np.isfinite(det)).all():
        return det[..., None, None] * np.linalg.inv(a).mT
    u, s, vh = np.linalg.svd(a)
    others = np.where(np.eye(a.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
    return np.linalg.det(u @ vh)[..., None, None] * (u * others[..., None, :] @ vh).conj()

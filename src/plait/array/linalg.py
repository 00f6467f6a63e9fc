"""Linear algebra on matrices, which are the last two axes of a tensor.

A singular matrix, or for `cholesky` one that is not positive definite, raises an `InvalidArgument` that is also
NumPy's `LinAlgError`.
"""

from typing import Any, NamedTuple

from plait.array.arguments import as_axis, as_int
from plait.array.composite import composite
from plait.array.convert import Operand
from plait.array.creation import eye, full
from plait.array.elementwise import astype
from plait.array.inspection import finfo
from plait.array.manipulation import broadcast_to, diagonal, matrix_transpose, moveaxis, reshape, stack, unstack
from plait.array.norms import matrix_norm, vector_norm
from plait.array.products import matmul, tensordot, vecdot
from plait.array.promotion import broadcast_shapes, inexact, result_type
from plait.array.statistics import count_nonzero, sum
from plait.array.tensor import Tensor
from plait.base import dims
from plait.base.errors import InvalidArgument
from plait.core.op import Op
from plait.primitives import decompositions
from plait.primitives.complex_parts import real_dtype
from plait.primitives.families import require_matrices

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]


class Eigen(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QR(NamedTuple):
    Q: Tensor
    R: Tensor


class SVD(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class SignedLog(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def _call(op: Op, x: Tensor, *rest: Tensor, **attrs: Any) -> list[Tensor]:
    """Integers count as floats. 16-bit floats are worked on in float32, and real results are rounded back."""
    dtype = inexact(x.dtype)
    results = map(Tensor, op.unpacked(op(astype(x, dtype.widened)._value, *[each._value for each in rest], **attrs)))
    return [astype(result, dtype) if result.dtype is dtype.widened else result for result in results]


@composite()
def cholesky(x: Tensor, /, *, upper: bool = False) -> Tensor:
    """The lower triangular `L` for which `L @ conj(L).mT` is `x`, or its adjoint. Only that triangle is read."""
    return cholesky(x.mT).mT if upper else _call(decompositions.cholesky, x)[0]


@composite()
def det(x: Tensor, /) -> Tensor:
    """The determinant."""
    return _call(decompositions.det, x)[0]


@composite()
def slogdet(x: Tensor, /) -> SignedLog:
    """The `sign` of the determinant and the logarithm of its size, `logabsdet`, which does not overflow."""
    return SignedLog(*_call(decompositions.slogdet, x))


@composite()
def inv(x: Tensor, /) -> Tensor:
    """The inverse."""
    return _call(decompositions.inv, x)[0]


@composite(2)
def solve(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The `y` for which `x1 @ y` is `x2`. Leading axes broadcast, and `x2` is a vector only if it has one axis."""
    if x2.ndim == 1:
        return solve(x1, x2[:, None])[..., 0]
    require_matrices(x1, x2)
    dtype, batch = inexact(result_type(x1, x2)), broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    if x1.ndim == 2 and batch:  # the matrix is factored once, for all the columns
        columns = moveaxis(x2, -2, 0)
        found = solve(x1, reshape(columns, (columns.shape[0], dims.product(columns.shape[1:]))))
        return moveaxis(reshape(found, columns.shape), 0, -2)
    a, b = (broadcast_to(x, (*batch, *x.shape[-2:])) for x in (x1, x2))
    return _call(decompositions.solve, astype(a, dtype), astype(b, dtype.widened))[0]


@composite()
def eigh(x: Tensor, /) -> Eigen:
    """The rising `eigenvalues` of a Hermitian matrix, and its `eigenvectors` as columns. The lower triangle is read."""
    return Eigen(*_call(decompositions.eigh, x, vectors=True))


@composite()
def eigvalsh(x: Tensor, /) -> Tensor:
    """The rising eigenvalues of a Hermitian matrix."""
    return _call(decompositions.eigh, x, vectors=False)[0]


@composite()
def eig(x: Tensor, /) -> Eigen:
    """The `eigenvalues` of any square matrix, and its `eigenvectors` as columns of length 1. Both are complex."""
    return Eigen(*_call(decompositions.eig, x, vectors=True))


@composite()
def eigvals(x: Tensor, /) -> Tensor:
    """The complex eigenvalues of any square matrix."""
    return _call(decompositions.eig, x, vectors=False)[0]


@composite()
def qr(x: Tensor, /, *, mode: str = "reduced") -> QR:
    """`Q` with orthonormal columns and upper triangular `R`, whose product is `x`. `Q` is square if "complete"."""
    if mode not in ("reduced", "complete"):
        raise InvalidArgument(f"the mode must be 'reduced' or 'complete', not {mode!r}")
    return QR(*_call(decompositions.qr, x, complete=mode == "complete"))


@composite()
def svd(x: Tensor, /, *, full_matrices: bool = True) -> SVD:
    """Orthonormal `U` and `Vh`, which are square if `full_matrices`, and the falling singular values `S`."""
    s, u, vh = _call(decompositions.svd, x, vectors=True, complete=bool(full_matrices))
    return SVD(u, s, vh)


@composite()
def svdvals(x: Tensor, /) -> Tensor:
    """The singular values, greatest first."""
    return _call(decompositions.svd, x, vectors=False, complete=False)[0]


def _tolerance(x: Tensor, rtol: Operand) -> Tensor:
    """For each matrix, the fraction of its greatest singular value up to which the others count as zero."""
    require_matrices(x)
    dtype = real_dtype(inexact(x.dtype)).widened
    if rtol is None:
        return full(x.shape[:-2], dims.greatest(*x.shape[-2:]), dtype=dtype) * finfo(dtype).eps
    return full(x.shape[:-2], rtol, dtype=dtype)


@composite()
def pinv(x: Tensor, /, *, rtol: Operand = None) -> Tensor:
    """The pseudo-inverse. Singular values up to `rtol` times the greatest count as zero."""
    return _call(decompositions.pinv, x, _tolerance(x, rtol))[0]


@composite()
def matrix_rank(x: Tensor, /, *, rtol: Operand = None) -> Tensor:
    """The number of singular values above `rtol` times the greatest."""
    spectrum = svdvals(astype(x, inexact(x.dtype).widened))
    return count_nonzero(spectrum > spectrum[..., :1] * _tolerance(x, rtol)[..., None], axis=-1)


@composite()
def matrix_power(x: Tensor, n: int, /) -> Tensor:
    """The product of `n` copies of a square matrix, or of its inverse if `n` is negative."""
    require_matrices(x)
    if x.shape[-2] != x.shape[-1]:
        raise InvalidArgument(f"the matrix must be square, not {x.shape[-2]} by {x.shape[-1]}")
    n = as_int(n, "the power")
    if n == 0:
        return broadcast_to(eye(x.shape[-1], dtype=x.dtype), x.shape)
    result = base = inv(x) if n < 0 else x
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


@composite(2)
def cross(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """The cross product of vectors of three elements along an axis."""
    axis = as_axis(axis, max(x1.ndim, x2.ndim)) - max(x1.ndim, x2.ndim)
    if any(x.shape[as_axis(axis, x.ndim)] != 3 for x in (x1, x2)):
        raise InvalidArgument("the vectors must have three elements")
    a, b = unstack(x1, axis=axis), unstack(x2, axis=axis)
    return stack([a[n - 2] * b[n - 1] - a[n - 1] * b[n - 2] for n in range(3)], axis=axis)


@composite(2)
def outer(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The product of each element of one vector with each of another."""
    if x1.ndim != 1 or x2.ndim != 1:
        raise InvalidArgument("both operands must have one axis")
    return x1[:, None] * x2


@composite()
def trace(x: Tensor, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    """The sum of a diagonal."""
    return sum(diagonal(x, offset=offset), -1, dtype=dtype)

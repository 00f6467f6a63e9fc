"""Matrix decompositions and solvers, as library calls. Those with a spectrum give it first, then its `vectors`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plait.base import dims, dtypes
from plait.base.errors import InvalidArgument
from plait.core.op import Op
from plait.core.spec import Spec
from plait.core.value import Value
from plait.primitives import elimination, lapack, views
from plait.primitives.arithmetic import scale, unscale
from plait.primitives.assembly import concat
from plait.primitives.casts import as_dtype
from plait.primitives.complex_parts import complex_dtype, real, real_dtype
from plait.primitives.dot import dot
from plait.primitives.families import Tangents, add_all, library, require_matrices
from plait.primitives.logic import where
from plait.primitives.matrices import (
    adjoint,
    band,
    by_column,
    diagonal,
    filled,
    hermitian_part,
    only,
    over_gaps,
    total,
    transpose,
)
from plait.primitives.transposition import derivatives

Values = Sequence[Value]


def _matrices(a: Spec) -> Spec:
    if a.dtype.kind not in dtypes.INEXACT or a.dtype.is_half:
        raise InvalidArgument(f"it takes float32, float64 or complex tensors, not {a.dtype}")
    require_matrices(a)
    return a


def _square(a: Spec) -> Spec:
    if _matrices(a).shape[-2] != a.shape[-1]:
        raise InvalidArgument(f"the matrix must be square, not {a.shape[-2]} by {a.shape[-1]}")
    return a


def _each(a: Spec, *sizes: dims.Dim, is_real: bool = False) -> Spec:
    """One result of these sizes for each matrix."""
    return Spec((*a.shape[:-2], *sizes), real_dtype(a.dtype) if is_real else a.dtype, a.device)


def _decomposition(
    name: str, infer: Callable[..., Any], kernel: Callable[..., Any], jvp: Callable[..., Any], **rules: Any
) -> Op:
    return library(name, infer, kernel, many_results=True, **derivatives(jvp), **rules)


def _infer_solve(a: Spec, b: Spec) -> Spec:
    if _square(a).shape[:-1] != b.shape[:-1] or a.dtype is not b.dtype:
        raise InvalidArgument(f"the right-hand side must have {a.shape[-1]} rows, and the matrix's dtype and batch")
    return b


def _solve_jvp(tangents: Tangents, inputs: Values, x: Value) -> Value:
    da, db = tangents
    return solve(inputs[0], add_all([None if da is None else -dot(da, x), db]))  # type: ignore[arg-type]


def _solve_vjp(cotangent: Value, inputs: Values, x: Value, wanted: Sequence[bool]) -> Tangents:
    pulled = solve(transpose(inputs[0]), cotangent)
    return [-dot(pulled, transpose(x)) if wanted[0] else None, pulled if wanted[1] else None]


solve = library(
    "solve",
    _infer_solve,
    lapack.on_one_thread(lapack.solve),
    jvp=_solve_jvp,
    vjp=_solve_vjp,
    expansion=elimination.solve,
)
inv = library(
    "inv",
    _square,
    lapack.on_one_thread(lapack.inv),
    expansion=elimination.inv,
    **derivatives(lambda tangents, inputs, y: -dot(dot(y, tangents[0]), y)),
)


def _cholesky_jvp(tangents: Values, inputs: Values, lower: Value) -> Value:
    inner = solve(lower, adjoint(solve(lower, hermitian_part(tangents[0]))))
    return dot(lower, where(band(inner).eq(0), inner * 0.5, only(inner, band(inner) < 0)))


cholesky = library(
    "cholesky",
    _square,
    lapack.on_one_thread(lapack.cholesky),
    expansion=elimination.cholesky,
    **derivatives(_cholesky_jvp),
)


def _cofactors_jvp(tangents: Values, inputs: Values, c: Value) -> Value:
    change = transpose(solve(inputs[0], tangents[0]))
    return c * filled(total(only(change, band(change).eq(0))), c) - dot(c, change)


cofactors = library("cofactors", _square, lapack.iterative(lapack.cofactors), **derivatives(_cofactors_jvp))
det = library(
    "det",
    lambda a: _each(_square(a)),
    lapack.on_one_thread(np.linalg.det),
    expansion=elimination.det,
    **derivatives(lambda tangents, inputs, y: total(scale(tangents[0], cofactors(inputs[0])))),
)


def _imaginary_part(z: Value) -> Value:
    return z - as_dtype(real(z), z.dtype)


def _slogdet_jvp(tangents: Values, inputs: Values, outputs: Values) -> Tangents:
    change = total(scale(tangents[0], transpose(inv(inputs[0]))))
    return _imaginary_part(change) * outputs[0] if change.dtype.kind == "complex" else None, real(change)


slogdet = _decomposition(
    "slogdet",
    lambda a: (_each(_square(a)), _each(a, is_real=True)),
    lapack.on_one_thread(np.linalg.slogdet),
    _slogdet_jvp,
    expansion=elimination.slogdet,
)


def _infer_eigh(a: Spec, vectors: bool) -> tuple[Spec, ...]:
    return (_each(a, _square(a).shape[-1], is_real=True), a)[: 1 + vectors]


def _eigh_jvp(tangents: Values, inputs: Values, outputs: Values, vectors: bool) -> Tangents:
    w, v = outputs if vectors else eigh(inputs[0], vectors=True)
    p = dot(dot(adjoint(v), hermitian_part(tangents[0])), v)
    return (real(diagonal(p)), dot(v, over_gaps(p, w))) if vectors else (real(diagonal(p)),)


eigh = _decomposition("eigh", _infer_eigh, lapack.iterative(lapack.eigh), _eigh_jvp)


def _infer_eig(a: Spec, vectors: bool) -> tuple[Spec, ...]:
    a = _square(a).with_dtype(complex_dtype(a.dtype))
    return (_each(a, a.shape[-1]), a)[: 1 + vectors]


def _eig_jvp(tangents: Values, inputs: Values, outputs: Values, vectors: bool) -> Tangents:
    w, v = outputs if vectors else eig(inputs[0], vectors=True)
    p = solve(v, dot(as_dtype(tangents[0], v.dtype), v))
    if not vectors:
        return (diagonal(p),)
    dv = dot(v, over_gaps(p, w))
    return diagonal(p), dv - v * by_column(diagonal(dot(adjoint(v), dv)), v)  # the vectors keep their length


eig = _decomposition("eig", _infer_eig, lapack.iterative(lapack.eig), _eig_jvp)


def _columns(x: Value, count: dims.Dim) -> Value:
    return x if x.shape[-1] == count else views.sliced(x, x.ndim - 1, 0, count)


def _completed(change: Value, basis: Value) -> Value:
    """The tangent of an orthonormal basis from that of its first columns. The rest move no more than they must."""
    count, last = change.shape[-1], basis.ndim - 1
    if count == basis.shape[-1]:
        return change
    rest = views.sliced(basis, last, count, basis.shape[-1] - count)
    return concat(change, -dot(_columns(basis, count), dot(adjoint(change), rest)), axis=last)


def _infer_svd(a: Spec, vectors: bool, complete: bool) -> tuple[Spec, ...]:
    m, n = _matrices(a).shape[-2:]
    k = dims.least(m, n)
    s, u, vh = _each(a, k, is_real=True), _each(a, m, m if complete else k), _each(a, n if complete else k, n)
    return (s, u, vh) if vectors else (s,)


def _svd_jvp(tangents: Values, inputs: Values, outputs: Values, vectors: bool, complete: bool) -> Tangents:
    s, whole_u, whole_vh = outputs if vectors else svd(inputs[0], vectors=True, complete=False)
    da, u, v = tangents[0], _columns(whole_u, s.shape[-1]), _columns(adjoint(whole_vh), s.shape[-1])
    p = dot(dot(adjoint(u), da), v)
    if not vectors:
        return (real(diagonal(p)),)
    # U and V turn together by the Hermitian part of P, and against each other by the rest.
    even, spectrum = hermitian_part(p), by_column(s, p)
    together, against = over_gaps(even, s), unscale(p - even, spectrum + transpose(spectrum))

    def moved(basis: Value, turn: Value, image: Value) -> Value:
        if basis.shape[-2] == basis.shape[-1]:
            return dot(basis, turn)
        outside = image - dot(basis, dot(adjoint(basis), image))
        return dot(basis, turn) + unscale(outside, by_column(s, basis))

    du, dv = moved(u, together + against, dot(da, v)), moved(v, together - against, dot(adjoint(da), u))
    return real(diagonal(p)), _completed(du, whole_u), adjoint(_completed(dv, adjoint(whole_vh)))


svd = _decomposition("svd", _infer_svd, lapack.iterative(lapack.svd), _svd_jvp)


def _infer_qr(a: Spec, complete: bool) -> tuple[Spec, Spec]:
    m, n = _matrices(a).shape[-2:]
    k = m if complete else dims.least(m, n)
    return _each(a, m, k), _each(a, k, n)


def _qr_jvp(tangents: Values, inputs: Values, outputs: Values, complete: bool) -> Tangents:
    da, (whole_q, whole_r), k = tangents[0], outputs, dims.least(*inputs[0].shape[-2:])
    q, r = _columns(whole_q, k), views.sliced(whole_r, da.ndim - 2, 0, k)
    b = transpose(solve(transpose(_columns(r, k)), transpose(_columns(da, k))))
    c = dot(adjoint(q), b)
    below = only(c, band(c) < 0)
    turn = below - adjoint(below) + only(_imaginary_part(c), band(c).eq(0))
    dr = dot(adjoint(q), da) - dot(turn, r)
    if whole_r.shape != r.shape:
        dr = concat(dr, views.sliced(whole_r, da.ndim - 2, k, whole_r.shape[-2] - k).like(0), axis=da.ndim - 2)
    return _completed(dot(q, turn - c) + b, whole_q), only(dr, band(dr) >= 0)


qr = _decomposition("qr", _infer_qr, lapack.on_one_thread(lapack.qr), _qr_jvp)


def _infer_pinv(a: Spec, rtol: Spec) -> Spec:
    if not rtol.fits(_each(_matrices(a), is_real=True)):
        raise InvalidArgument("there must be one real tolerance for each matrix")
    return _each(a, a.shape[-1], a.shape[-2])


def _pinv_jvp(tangents: Tangents, inputs: Values, p: Value) -> Value | None:
    """By Golub and Pereyra's formula, which holds where singular values repeat, as those of `svd` do not."""
    a, da = inputs[0], tangents[0]
    if da is None:
        return None
    left, right = dot(dot(p, adjoint(p)), adjoint(da)), dot(dot(adjoint(da), adjoint(p)), p)
    return left + right - dot(dot(left, a), p) - dot(p, dot(a, right) + dot(da, p))


pinv = library("pinv", _infer_pinv, lapack.iterative(np.linalg.pinv), **derivatives(_pinv_jvp))

"""Every public array op, and checks of it against NumPy and SciPy on any device.

A row is a call written for any array namespace. On `TRUTH`, in double precision, that call gives the expected result.
"""

import contextlib
import functools
import math
import zlib
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import scipy.special

import plait as pt

SIGNED, UNSIGNED = ["int8", "int16", "int32", "int64"], ["uint8", "uint16", "uint32", "uint64"]
INTEGER, FLOAT, COMPLEX = SIGNED + UNSIGNED, ["float16", "bfloat16", "float32", "float64"], ["complex64", "complex128"]
BITWISE, REAL, INEXACT = ["bool", *INTEGER], INTEGER + FLOAT, FLOAT + COMPLEX
ORDERED, NUMERIC = ["bool", *REAL], REAL + COMPLEX
ALL = ["bool", *NUMERIC]

N = "the long axis"
SMALL, LARGE = 7, 70_001  # an eager op on that many elements is compiled


def _sort(x, axis=-1, descending=False):
    return np.take_along_axis(x, _argsort(x, axis, descending), axis)


def _argsort(x, axis=-1, descending=False):
    ranks = np.unique(x, return_inverse=True)[1]
    return np.argsort(-ranks if descending else ranks, axis, kind="stable")


def _top_k(x, k, axis=-1, largest=True):
    indices = np.take(_argsort(x, axis, largest), range(k), axis)
    return np.take_along_axis(x, indices, axis), indices


def _power(base, exponent):
    if base.dtype.kind != "i":
        return np.power(base, exponent)
    whole = base ** np.where(exponent < 0, exponent % 2, exponent)
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, whole)


def _sign(x):
    return np.sign(x) if x.dtype.kind != "c" else np.where(x == 0, 0, x / np.abs(x))


def _floor_divide(a, b):
    return np.where(np.isinf(a) | np.isinf(b), a / b, a // b) if a.dtype.kind not in "iu" else a // b


def _unique(names):
    def unique(x):
        found = np.unique(x, return_index=True, return_inverse=True, return_counts=True, equal_nan=False)
        return tuple(found[n] for n in names)

    return unique


def _unless_exact(ufunc):
    return lambda x: x if x.dtype.kind in "biu" else ufunc(x)


TRUTH = SimpleNamespace(
    **{name: getattr(np, name) for name in dir(np) if not name.startswith("_")}
    | {name: getattr(scipy.special, name) for name in ("erf", "erfc", "logsumexp", "log1p", "expm1")}
    | {name: _unless_exact(getattr(np, name)) for name in ("floor", "ceil", "trunc", "round", "conj")}
    | {"sort": _sort, "argsort": _argsort, "top_k": _top_k, "pow": _power, "sign": _sign, "stop_gradient": np.copy}
    | {"sigmoid": lambda x: np.exp(scipy.special.log_expit(x)), "reciprocal": lambda x: 1 / x}
    | {"floor_divide": _floor_divide, "nextafter": lambda a, b: np.where(a == b, b, np.nextafter(a, b))}
    | {"einsum": functools.partial(np.einsum, optimize=True)}  # without BLAS its long sums drift
    | {"empty": np.zeros, "empty_like": np.zeros_like, "unique_values": _unique([0])}
    | {"unique_all": _unique([0, 1, 2, 3]), "unique_inverse": _unique([0, 2]), "unique_counts": _unique([0, 3])}
)


@dataclass(frozen=True)
class Row:
    name: str
    call: Any
    dtypes: list
    shapes: tuple = ((3, N),)
    indices: tuple = ()
    """Further arguments, which keep their own dtypes."""
    error: float = 8
    """The most error allowed, in epsilons: of each element if `is_elementwise`, else of the largest."""
    is_elementwise: bool = False
    edges: bool = True
    """Whether to put infinities, NaN and the dtype's limits among the inputs."""
    smooth: tuple | None = (-2, 2)
    """Where the inputs of the gradient checks lie, or None if the gradient is not that of the values."""
    prepare: Any = None
    is_traceable: bool = True
    is_native: bool = False
    """Whether the truth must be computed in the dtype itself, since the result depends on its precision."""

    def __repr__(self):
        return self.name


def _elementwise(names, dtypes, arity=1, **options):
    def row(name):
        call = lambda xp, *xs: getattr(xp, name)(*xs)  # noqa: E731
        return Row(name, call, dtypes, ((N,),) * arity, is_elementwise=True, **options)

    return list(map(row, names.split()))


def _rows(dtypes, shapes=((3, N),), calls=None, **options):
    return [Row(name, call, dtypes, shapes, **options) for name, call in calls.items()]


def _adjoint(xp, a):
    return xp.conj(xp.matrix_transpose(a))


def _hermitian(xp, a):
    return (a + _adjoint(xp, a)) / 2


def _dominant(a):
    """Well conditioned, and with eigenvalues far apart."""
    return a / 8 + np.eye(*a.shape[-2:]) * (2 + 2 * np.arange(a.shape[-1]))


def _svd(xp, a, full):
    """Products in which the arbitrary phases of the vectors, and the choice of the extra ones, cancel."""
    u, s, vh = xp.linalg.svd(a, full_matrices=full)
    k = s.shape[-1]
    extra = u[..., k:], _adjoint(xp, vh)[..., k:]
    return s, u[..., :1] @ vh[..., :1, :], u[..., :k] @ vh[..., :k, :], *[x @ _adjoint(xp, x) for x in extra]


def _qr(xp, a, mode):
    q, r = xp.linalg.qr(a, mode=mode)
    k = min(a.shape[-2:])
    return q[..., :k], r, q[..., k:] @ _adjoint(xp, q[..., k:])


def _eigen(xp, decomposition):
    values, vectors = decomposition
    return values + 0j, (vectors[..., :1] @ _adjoint(xp, vectors[..., :1])) + 0j


def _assigned(xp, x, key, new):
    x = xp.asarray(x, copy=True)
    x[key] = new
    return x


_PLACES = np.array([[2, 0], [-1, 2]])
_MATRICES = {"edges": False, "prepare": _dominant, "error": 32}

ROWS = [
    *_elementwise("positive negative", NUMERIC, error=0),
    *_elementwise("abs real imag conj", ALL, error=2),
    *_elementwise("square", NUMERIC, error=2),
    *_elementwise("sign", NUMERIC, error=4),
    *_elementwise("floor ceil trunc", ORDERED, error=0),
    *_elementwise("round isnan isinf isfinite logical_not", ALL, error=0),
    *_elementwise("signbit", REAL, error=0),
    *_elementwise("stop_gradient", ALL, error=0, smooth=None),
    *_elementwise("bitwise_invert", BITWISE, error=0),
    *_elementwise("reciprocal sqrt", NUMERIC, error=2, smooth=(0.5, 2)),
    *_elementwise("exp expm1 sin cos atan sinh cosh tanh asinh", NUMERIC),
    *_elementwise("tan asin acos atanh log1p", NUMERIC, smooth=(-0.8, 0.8)),
    *_elementwise("log log2 log10 acosh", NUMERIC, smooth=(1.2, 3)),
    *_elementwise("erf erfc sigmoid", REAL, error=64),
    *_elementwise("add equal not_equal logical_and logical_or logical_xor", ALL, 2, error=0),
    *_elementwise("subtract", NUMERIC, 2, error=0),
    *_elementwise("multiply", ORDERED, 2, error=0),
    *_elementwise("divide", REAL, 2, error=1, smooth=(0.5, 2)),
    *_elementwise("multiply divide", COMPLEX, 2, smooth=(0.5, 2)),
    *_elementwise("less less_equal greater greater_equal", ORDERED, 2, error=0),
    *_elementwise("maximum minimum", ORDERED, 2, error=0),
    *_elementwise("floor_divide remainder", REAL, 2, error=0, smooth=(0.5, 2), is_native=True),
    *_elementwise("bitwise_and bitwise_or bitwise_xor", BITWISE, 2, error=0),
    *_elementwise("bitwise_left_shift bitwise_right_shift", INTEGER, 2, error=0),
    *_elementwise("atan2 hypot copysign", REAL, 2),
    *_elementwise("nextafter", ["float16", "float32", "float64"], 2, error=0, is_native=True, smooth=None),
    *_elementwise("pow", REAL, 2, smooth=(0.5, 2)),
    *_rows(
        COMPLEX + FLOAT,
        ((N,), (N,)),
        {"pow, mild": lambda xp, a, b: xp.pow(xp.abs(a) + a / 2, b)},
        edges=False,
        error=32,
    ),
    *_rows(REAL, ((N,), (N,)), {"logaddexp": lambda xp, a, b: xp.logaddexp(a, b)}),
    *_rows(ALL, ((3, N), (N,)), {"where": lambda xp, a, b: xp.where(xp.real(a) != xp.real(b), a, b[::-1])}, error=0),
    *_rows(
        REAL, ((3, N), (N,)), {"clip": lambda xp, a, b: (xp.clip(a, 0, 1), xp.clip(a, max=b))}, error=0, edges=False
    ),
    *_rows(
        ALL,
        calls={
            "asarray": lambda xp, x: xp.asarray([x[0], x[2]]),
            "astype": lambda xp, x: (xp.astype(x, xp.bool), xp.astype(x != 0, x.dtype)),
            "constants": lambda xp, x: (
                *[make((2, 3), dtype=x.dtype) for make in (xp.zeros, xp.ones, xp.empty)],
                *[make(x) for make in (xp.zeros_like, xp.ones_like, xp.empty_like)],
                *[xp.full((2,), True, dtype=x.dtype), xp.full_like(x, True), xp.eye(2, 3, k=1, dtype=x.dtype)],
            ),
            "triangles": lambda xp, x: (xp.tril(x, k=1), xp.triu(x, k=-1)),
            "reshape": lambda xp, x: xp.reshape(xp.matrix_transpose(x), (3, -1)),
            "axes": lambda xp, x: xp.squeeze(
                xp.moveaxis(xp.permute_dims(xp.expand_dims(x, axis=1), (2, 0, 1)), 2, 0), 0
            ),
            "broadcast": lambda xp, x: (xp.broadcast_to(x[0], x.shape), *xp.broadcast_arrays(x[:, :1], x[0])),
            "meshgrid": lambda xp, x: xp.meshgrid(x[0], x[:, 0]),
            "flip": lambda xp, x: xp.flip(x),
            "roll": lambda xp, x: (xp.roll(x, (1, -9), axis=(0, 1)), xp.roll(x, 2)),
            "join": lambda xp, x: xp.concat([xp.stack(xp.unstack(x), axis=1), xp.matrix_transpose(x[1:])], axis=1),
            "tile": lambda xp, x: xp.tile(x, (2, 1, 2)),
            "repeat": lambda xp, x: (xp.repeat(x, 2, axis=1), xp.repeat(x, [2, 0, 1], axis=0)),
            "pad": lambda xp, x: (xp.pad(x, ((1, 0), (2, 3))), xp.pad(x, 1, constant_values=True)),
            "slices": lambda xp, x: (
                x[::-2, None, 1:],
                x[1, -2],
                _assigned(xp, x, (slice(1, 3), slice(1, None, 2)), x[0, 0]),
            ),
            "diagonal": lambda xp, x: (xp.linalg.diagonal(x, offset=2), xp.linalg.diagonal(x, offset=-1)),
            "any, all": lambda xp, x: (
                xp.any(x, axis=0),
                xp.all(x, axis=1),
                xp.count_nonzero(x, axis=-1, keepdims=True),
            ),
            "isin": lambda xp, x: (xp.isin(x, x[0, :4]), xp.isin(x[0], x[1], invert=True)),
        },
        error=0,
    ),
    *_rows(
        ["int8", "float32", "float64", "complex128"],
        calls={
            f"pad, {mode}": lambda xp, x, mode=mode: xp.pad(x, ((0, 8), (3, 1)), mode)
            for mode in ("edge", "reflect", "symmetric", "wrap")
        },
        error=0,
    ),
    *_rows(
        ALL,
        calls={
            "take": lambda xp, x, i: (
                xp.take(x, i, axis=0),
                xp.take_along_axis(x, xp.matrix_transpose(i[:1, :1]), axis=1),
            ),
            "gather": lambda xp, x, i: (x[i], x[i[0], i[1]], x[:, i]),
            "scatter": lambda xp, x, i: _assigned(xp, x, i[1], x[:2]),
        },
        indices=(_PLACES,),
        error=0,
    ),
    *_rows(
        NUMERIC,
        calls={
            "ranges": lambda xp, x: (xp.arange(1, 9, 3, dtype=x.dtype), xp.linspace(0, 9, 5, dtype=x.dtype)),
            "diff": lambda xp, x: (xp.diff(x), xp.diff(x, axis=0, n=2, append=x[:1])),
        },
        edges=False,
    ),
    *_rows(
        ALL,
        calls={
            "sum": lambda xp, x: (xp.sum(x), xp.sum(x, axis=0, keepdims=True), xp.sum(x, axis=-1)),
            "prod": lambda xp, x: (xp.prod(x, axis=0), xp.cumulative_prod(x, axis=0, include_initial=True)),
            "cumulative_sum": lambda xp, x: (xp.cumulative_sum(x, axis=0), xp.cumulative_sum(x[:, :99], axis=1)),
            "mean": lambda xp, x: (xp.mean(x, axis=0), xp.mean(xp.abs(x))),
            "var": lambda xp, x: (xp.var(x, axis=1, correction=1), xp.std(x, axis=0)),
        },
        edges=False,
        prepare=lambda x: x + 0.5,  # a total near zero would have no relative accuracy
        error=64,
    ),
    *_rows(REAL, calls={"logsumexp": lambda xp, x: xp.logsumexp(x, axis=1)}, edges=False),
    *_rows(
        ORDERED,
        calls={
            "max, min": lambda xp, x: (xp.max(x, axis=0), xp.min(x, axis=1, keepdims=True), xp.max(x)),
            "argmax, argmin": lambda xp, x: (xp.argmax(x, axis=0), xp.argmin(x, axis=1, keepdims=True), xp.argmax(x)),
            "sort": lambda xp, x: (xp.sort(x), xp.sort(x, axis=0, descending=True)),
            "argsort": lambda xp, x: (xp.argsort(x), xp.argsort(x, descending=True), xp.argsort(x, axis=0)),
            "top_k": lambda xp, x: (*xp.top_k(x, 2), *xp.top_k(x, 2, axis=0, largest=False)),
            "searchsorted": lambda xp, x: (
                xp.searchsorted(xp.sort(x[0]), x),
                xp.searchsorted(x[0], x[1], side="right", sorter=xp.argsort(x[0])),
            ),
        },
        error=0,
    ),
    *_rows(
        ALL,
        calls={
            "nonzero": lambda xp, x: (*xp.nonzero(x), x[x != 0]),
            "unique": lambda xp, x: (
                *xp.unique_all(x),
                *xp.unique_counts(x),
                *xp.unique_inverse(x),
                xp.unique_values(x),
            ),
        },
        error=0,
        is_traceable=False,
    ),
    *_rows(
        ALL,
        ((2, 3, N), (N, 3)),
        {
            "matmul": lambda xp, a, b: (xp.matmul(a, b), b[:, 0] @ b, xp.linalg.matmul(b[:2], a[..., :4])),
            "tensordot": lambda xp, a, b: xp.tensordot(a, b, axes=((1, 2), (1, 0))),
            "vecdot": lambda xp, a, b: xp.vecdot(a, b[:, 0]),
            "einsum": lambda xp, a, b: (xp.einsum("...in,nj,ij->j...", a, b, b[:3]), xp.einsum("ii", b[:3])),
            "outer": lambda xp, a, b: xp.linalg.outer(a[0, 0], b[0]),
        },
        edges=False,
        error=64,
    ),
    *_rows(
        NUMERIC,
        ((N, 3), (3,)),
        {
            "cross": lambda xp, a, b: xp.linalg.cross(a, b),
            "trace": lambda xp, a, b: xp.linalg.trace(a, offset=-1),
            "vector_norm": lambda xp, a, b: [
                xp.linalg.vector_norm(a, axis=1, ord=order) for order in (2, 1, 0, 3, math.inf, -math.inf)
            ],
        },
        edges=False,
    ),
    *_rows(
        ["int32", *INEXACT],
        ((2, 3, 3), (3, 2)),
        {
            "solve": lambda xp, a, b: (xp.linalg.solve(a, b), xp.linalg.solve(a[0], b[:, 0]), xp.linalg.solve(a[0], a)),
            "inv": lambda xp, a, b: xp.linalg.inv(a),
            "det": lambda xp, a, b: (xp.linalg.det(a), *xp.linalg.slogdet(a)),
            "matrix_power": lambda xp, a, b: [xp.linalg.matrix_power(a, n) for n in (0, 3, -2)],
            "cholesky": lambda xp, a, b: [xp.linalg.cholesky(_hermitian(xp, a), upper=flag) for flag in (False, True)],
        },
        **_MATRICES,
    ),
    *_rows(
        ["float32", "float64", *COMPLEX],
        ((2, 3, 3),),
        {
            "eigh": lambda xp, a: (
                *_eigen(xp, xp.linalg.eigh(_hermitian(xp, a))),
                xp.linalg.eigvalsh(_hermitian(xp, a)),
            ),
            "eig": lambda xp, a: (*_eigen(xp, xp.linalg.eig(a)), xp.linalg.eigvals(a) + 0j),
        },
        **_MATRICES,
    ),
    *[
        row
        for form, shape in {"tall": (2, 4, 2), "wide": (2, 4)}.items()
        for row in _rows(
            INEXACT,
            (shape,),
            {
                f"svd, {form}": lambda xp, a: (*_svd(xp, a, True), *_svd(xp, a, False)[:3], xp.linalg.svdvals(a)),
                f"qr, {form}": lambda xp, a: (*_qr(xp, a, "complete"), *xp.linalg.qr(a)),
                f"pinv, {form}": lambda xp, a: (xp.linalg.pinv(a), xp.linalg.matrix_rank(a)),
                f"matrix_norm, {form}": lambda xp, a: [
                    xp.linalg.matrix_norm(a, ord=order) for order in ("fro", "nuc", 2, -1, math.inf)
                ],
            },
            **_MATRICES,
        )
    ],
    *_rows(
        ["int16", *INEXACT],
        ((4, 5),),
        {
            "fft": lambda xp, x: (xp.fft.fft(x, n=3, axis=0), xp.fft.ifft(x, n=6, norm="ortho")),
            "fftn": lambda xp, x: (xp.fft.fftn(x), xp.fft.ifftn(x, s=(2, 6), axes=(1, 0), norm="forward")),
            "fftshift": lambda xp, x: (xp.fft.fftshift(x), xp.fft.ifftshift(x, axes=1)),
        },
        edges=False,
    ),
    *_rows(
        ["int16", *FLOAT],
        ((4, 5),),
        {"rfft": lambda xp, x: (xp.fft.rfft(x), xp.fft.ihfft(x, axis=0), xp.fft.rfftn(x, norm="forward"))},
        edges=False,
    ),
    *_rows(
        ["int16", "float32", "float64", *COMPLEX],
        ((4, 5),),
        {"irfft": lambda xp, x: (xp.fft.irfft(x), xp.fft.hfft(x, n=5, axis=0), xp.fft.irfftn(x, norm="ortho"))},
        edges=False,
    ),
    *_rows(["float32"], ((1,),), {"fftfreq": lambda xp, x: (xp.fft.fftfreq(5, d=0.5), xp.fft.rfftfreq(6))}),
]


def numpy_dtype(name):
    return getattr(pt, name).dtype


def _is_exact(dtype):
    return dtype.kind in "biu"


def _edges(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if _is_exact(dtype):
        info = np.iinfo(dtype)
        return np.array([0, 1, 2, info.bits, info.max, info.min, -1 if info.min else 3], dtype)
    if dtype.kind == "c":  # both sides of each branch cut
        return np.array([complex(a, b) for a in (2, -2, 1e-9) for b in (0.0, -0.0, 2, 1e-9)], dtype)
    info = pt.finfo(dtype)
    return np.array(
        [0.0, -0.0, 1, -1, 0.5, 2, info.smallest_normal / 4, 1e-4, info.max, np.inf, -np.inf, np.nan]
    ).astype(dtype)


def _draw(rng, shape, dtype, bounds):
    values = rng.uniform(*bounds, shape)
    return values + 1j * rng.uniform(*bounds, shape) if dtype.kind == "c" else values


def inputs(row, name, length=SMALL, seed=0, smooth=False):
    """The row's arguments as NumPy arrays."""
    dtype, rng = numpy_dtype(name), np.random.default_rng([seed, zlib.crc32(row.name.encode())])
    edges = _edges(dtype)[:0] if smooth or not row.edges else _edges(dtype)
    grid = [each.ravel() for each in np.meshgrid(*[edges] * len(row.shapes))]
    if row.is_elementwise:
        length += len(grid[0])
    elif length == LARGE:
        length = LARGE // 3 + 1
    bounds = row.smooth if smooth else {"b": (0, 2), "u": (0, 6), "i": (-4, 5)}.get(dtype.kind, (-2, 2))
    arrays = []
    for shape, corner in zip(row.shapes, grid, strict=True):
        values = _draw(rng, [length if size is N else size for size in shape], dtype, bounds)
        values = row.prepare(values) if row.prepare else values
        array = (values.astype(np.int64) if _is_exact(dtype) else values).astype(dtype)
        if row.is_elementwise:
            array[: len(corner)] = corner
        else:
            count = min(len(edges), array.size // 2)
            array.flat[rng.choice(array.size, count, replace=False)] = rng.permutation(edges)[:count]
        arrays.append(array)
    return [*arrays, *[np.roll(index, seed) for index in row.indices]]


def _leaves(result):
    return [leaf for item in result for leaf in _leaves(item)] if isinstance(result, tuple | list) else [result]


def _double(array):
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _truth(row, arrays):
    with np.errstate(all="ignore"):
        return [np.asarray(leaf) for leaf in _leaves(row.call(TRUTH, *arrays))]


def expected(row, arrays):
    """The true results, in the dtypes that Plait promises."""
    count, dtype = len(row.shapes), arrays[0].dtype
    doubles = [_double(x.astype(np.float32) if _is_exact(dtype) else x) for x in arrays[:count]] + arrays[count:]
    if _is_exact(dtype):
        results = _truth(row, arrays)
        if not all(_is_exact(result.dtype) for result in results):  # NumPy would do small integers in float16
            results = [a if _is_exact(a.dtype) else b for a, b in zip(results, _truth(row, doubles), strict=True)]
    else:
        results = _truth(row, arrays if row.is_native else doubles)
    real = np.dtype(np.float32) if _is_exact(dtype) else arrays[0].real.dtype
    wanted = {"c": np.dtype(np.complex128 if real == np.float64 else np.complex64)}
    with np.errstate(all="ignore"):
        return [r if _is_exact(r.dtype) else r.astype(wanted.get(r.dtype.kind, real)) for r in results]


def assert_close(actual, wanted, error, each=False, label=""):
    """The same dtype and shape, NaN and infinities in the same places, and the rest within `error` epsilons."""
    assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape), f"{label}: {actual.dtype}{actual.shape}"
    if _is_exact(wanted.dtype):
        return np.testing.assert_array_equal(actual, wanted, err_msg=label)
    info, actual, wanted = pt.finfo(wanted.dtype), _double(actual), _double(wanted)
    largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    floor = info.smallest_normal if each else max(largest, 0.1)
    if not error:
        np.testing.assert_array_equal(actual, wanted, err_msg=label)
    else:
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(actual, wanted, error * info.eps * each, error * info.eps * floor, err_msg=label)
    if each and wanted.dtype.kind == "f":
        zeros = (wanted == 0) & (actual == 0)
        np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(wanted[zeros]), err_msg=f"{label}: zeros")


def _compare(row, results, wanted, name):
    error = min(row.error, 1 if row.is_elementwise else 4) if name in FLOAT[:2] else row.error
    for n, (result, truth) in enumerate(zip(_leaves(results), wanted, strict=True)):
        assert_close(result.numpy(), truth, error, row.is_elementwise, f"{row.name} in {name}, result {n}")


def _on(device):
    return contextlib.nullcontext() if device is None else pt.device(device)


def _tensors(arrays):
    return [pt.asarray(array) for array in arrays]


def rows_for(name, traceable=False):
    return [row for row in ROWS if name in row.dtypes and (row.is_traceable or not traceable)]


def check_eager(row, name, device=None, length=SMALL):
    """Twice, since the second call takes the short cut."""
    arrays = inputs(row, name, length)
    wanted = expected(row, arrays)
    with _on(device):
        for _ in range(2 if length == SMALL else 1):
            _compare(row, row.call(pt, *_tensors(arrays)), wanted, name)


def check_compiled(rows, name, device=None):
    """Many rows in one function, which compiles faster than a function for each."""
    arrays = [inputs(row, name) for row in rows]
    with _on(device):
        together = pt.function(
            lambda groups: [_leaves(row.call(pt, *xs)) for row, xs in zip(rows, groups, strict=True)]
        )
        results = together(list(map(_tensors, arrays)))
    for row, given, result in zip(rows, arrays, results, strict=True):
        _compare(row, result, expected(row, given), name)


def check_vmap(row, name, device=None):
    lanes = [inputs(row, name, seed=seed) for seed in range(2)]
    wanted = [np.stack(results) for results in zip(*[expected(row, arrays) for arrays in lanes], strict=True)]
    with _on(device):
        results = pt.vmap(lambda *xs: _leaves(row.call(pt, *xs)))(*_tensors(map(np.stack, zip(*lanes, strict=True))))
    _compare(row, results, wanted, name)


class _Direction:
    """A point, a tangent there, the change of each inexact result by central differences, and a cotangent for it."""

    def __init__(self, row, name):
        arrays, count, rng = inputs(row, name, smooth=True), len(row.shapes), np.random.default_rng(1)
        self.row, self.name, self.point, self.indices = row, name, arrays[:count], arrays[count:]
        self.tangents = [_draw(rng, x.shape, x.dtype, (-1, 1)).astype(x.dtype) for x in self.point]
        ahead, behind = (
            _truth(
                row,
                [*[_double(x) + h * _double(t) for x, t in zip(self.point, self.tangents, strict=True)], *self.indices],
            )
            for h in (1e-6, -1e-6)
        )
        self.changes = [(a - b) / 2e-6 for a, b in zip(ahead, behind, strict=True) if not _is_exact(a.dtype)]
        results = [result for result in expected(row, arrays) if not _is_exact(result.dtype)]
        self.cotangents = [_draw(rng, y.shape, y.dtype, (-1, 1)).astype(y.dtype) for y in results]

    def arguments(self):
        return [_tensors(arrays) for arrays in (self.point, self.indices, self.tangents, self.cotangents)]

    def derivatives(self, point, indices, tangents, cotangents):
        def f(*xs):
            results = _leaves(self.row.call(pt, *xs, *indices))
            return [y for y in results if pt.isdtype(y.dtype, ("real floating", "complex floating"))]

        return pt.jvp(f, tuple(point), tuple(tangents))[1], pt.vjp(f, *point)[1](cotangents)

    def check(self, pushed, pulled):
        label, tolerance = f"{self.row.name} in {self.name}", max(1e-6, 200 * pt.finfo(self.point[0].dtype).eps)
        for tangent, change, like in zip(pushed, self.changes, self.cotangents, strict=True):
            assert tangent.dtype == like.dtype, label
            scale = 1 + np.abs(change).max(initial=0)
            np.testing.assert_allclose(tangent.numpy(), change, 0, tolerance * scale, err_msg=f"jvp of {label}")
        assert [(g.dtype, g.shape) for g in pulled] == [(x.dtype, x.shape) for x in self.point], label
        terms = np.concatenate([(c * d).real.ravel() for c, d in zip(self.cotangents, self.changes, strict=True)])
        found = sum((_double(g.numpy()) * t).real.sum() for g, t in zip(pulled, self.tangents, strict=True))
        assert abs(found - terms.sum()) <= tolerance * (1 + np.abs(terms).sum()), f"vjp of {label}"


def check_gradients(rows, name, device=None, compiled=False):
    """Both modes, against central differences of the truth."""
    directions = [each for each in (_Direction(row, name) for row in rows if row.smooth) if each.changes]

    def derivatives(groups):
        return [each.derivatives(*arguments) for each, arguments in zip(directions, groups, strict=True)]

    with _on(device):
        results = (pt.function(derivatives) if compiled else derivatives)([each.arguments() for each in directions])
    for each, result in zip(directions, results, strict=True):
        each.check(*result)

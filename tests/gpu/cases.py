"""Programs that reach every part of the GPU's schedule, and a table of every elementwise op on every dtype."""

import inspect

import numpy as np

import plait as pt
from plait.base import dtypes
from plait.core.value import PRIMITIVES
from plait.primitives.families import Elementwise

DTYPES = [dtype for dtype in dtypes.BY_NAME.values() if dtype.kind in dtypes.ORDERED]
_FLOATS = [
    -np.nan,
    0.0,
    -0.0,
    1e-40,
    -1e-320,
    6e-8,
    1e-8,
    1,
    -1,
    0.5,
    -2.5,
    3,
    88.5,
    -100,
    65520,
    1e30,
    -1e300,
    np.inf,
    -np.inf,
    np.nan,
]


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def whole(*shape, high=5, low=None, dtype=np.float32):
    """Sums of these are exact in any order."""
    return np.random.default_rng(shape).integers(-high if low is None else low, high, shape).astype(dtype)


def edge_pairs(dtype, size):
    """Every pair of hard values, and then random ones."""
    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        if dtype.kind == "float":
            edges = np.array(_FLOATS).astype(dtype.dtype)
            rest = (rng.standard_normal((2, size)) * 10.0 ** rng.integers(-3, 4, (2, size))).astype(dtype.dtype)
        else:
            low, high = dtype.limits
            edges = np.array(
                [n for n in (low, low + 1, -7, -1, 0, 1, 2, 7, 63, 64, high) if low <= n <= high], dtype.dtype
            )
            rest = rng.integers(low, high, (2, size), dtype.dtype, endpoint=True)
    pairs = np.stack([side.ravel() for side in np.meshgrid(edges, edges)])
    return tuple(np.concatenate([pairs, rest], 1)[:, :size])


def every_op(a, b):
    """Each elementwise primitive, cast and order-free reduction that takes the dtype, by name."""
    results, operands = {}, [(a < b)._value, a._value, b._value]
    for name, op in PRIMITIVES.items():
        if isinstance(op, Elementwise) and a.dtype.kind in op.kinds:
            kernel = op.bound(pt.Spec((), dtypes.float32))
            count = 3 if name == "where" else getattr(kernel, "nin", None) or _required_parameters(kernel)
            results[name] = pt.Tensor(op(*operands[-count:]))
    results |= {f"to_{dtype}": pt.astype(a, dtype) for dtype in DTYPES}
    return results | {"greatest": pt.max(b[400:]), "least": pt.min(pt.reshape(b[:512], (-1, 4)), axis=0)}


def _required_parameters(function):
    return sum(each.default is each.empty for each in inspect.signature(function).parameters.values())


def _set(x, key, new):
    x = x + 0
    x[key] = new
    return x


def _gathered_grad(table, index, weights):
    return pt.grad(lambda table: pt.sum(table[index] * weights))(table)


def _grad(f):
    return lambda *xs: pt.grad(lambda xs: pt.sum(pt.square(f(*xs))))(xs)


def _indices(*shape, high):
    return whole(*shape, low=0, high=high, dtype=np.int64)


def _collatz(n):
    def step(state):
        n, count = state
        return pt.cond(n % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, n), count + 1

    return pt.while_loop(lambda state: state[0] != 1, step, (n, n * 0))[1]


def _stencil(u):
    def step(u, _):
        p = pt.pad(u, ((1, 2), (1, 1)), constant_values=3)
        return u + p[:-3, 1:-1] - p[3:, 2:] * p[1:-2, :-2], p[0, ::2]

    return pt.scan(step, u, None, length=3)


def _recurrent(w, xs):
    return pt.scan(lambda h, x: (pt.tanh(h @ w + x), h * 2), xs[0], xs)


EXACT, CLOSE, HALF = 0, 2e-5, 2e-2
BFLOAT16 = dtypes.bfloat16.dtype

# Each is a function, what makes its arguments, and the error allowed beside the largest result.
PROGRAMS = {
    "vectors with a tail": (lambda x, b: x * b + 1, lambda: (normal(1001, 133), normal(133)), EXACT),
    "no fused multiply-add": (
        lambda a, b: a * b - a * a / pt.sqrt(abs(b)),
        lambda: (normal(999), normal(1, 999)),
        EXACT,
    ),
    "bytes": (lambda x: (x + x, x > 0), lambda: (whole(300_007, dtype=np.int8),), EXACT),
    "transpose": (lambda x: pt.permute_dims(x, (2, 0, 1)) + 1, lambda: (normal(24, 64, 96),), EXACT),
    "ragged transpose": (lambda x, y: x.mT * y, lambda: (normal(301, 250), normal(250, 301)), EXACT),
    "channels first": (lambda x: pt.permute_dims(x, (0, 2, 1)), lambda: (whole(5, 4100, 3, dtype=np.int16),), EXACT),
    "NaN has no size": (
        lambda x: (abs(x) >= 0, -abs(x) < 1, pt.sqrt(x) >= 0),
        lambda: (np.float32([np.nan, -1]),),
        EXACT,
    ),
    "a narrow quotient less a wide zero": (
        lambda x, y: pt.astype(pt.astype(x, pt.uint32) // 7, pt.int64) - y,
        lambda: (np.uint16([0, 6, 7, 60_000]), np.int64([0, 1, 0, 1 << 32])),
        EXACT,
    ),
    "stencil": (_stencil, lambda: (normal(70, 52),), EXACT),
    "slices": (lambda x: (x[17:], x[3, 9:], x[:, 40::3] + x[:, 41::3]), lambda: (normal(600, 301),), EXACT),
    "flip and pad": (lambda x: pt.pad(pt.flip(x), ((1, 2), (3, 1))) * 2, lambda: (normal(400, 401),), EXACT),
    "short rows": (pt.nn.softmax, lambda: (normal(77, 10),), CLOSE),
    "rows in registers": (pt.nn.layer_norm, lambda: (normal(130, 1100), normal(1100), normal(1, 1100)), CLOSE),
    "rows too long for registers": (pt.nn.softmax, lambda: (normal(3, 20_001),), CLOSE),
    "softmax down columns": (lambda x: pt.nn.softmax(x, axis=0), lambda: (normal(300, 70),), CLOSE),
    "norm gradient": (_grad(pt.nn.layer_norm), lambda: (normal(900, 160), normal(160), normal(1, 160)), CLOSE),
    "sum of all": (pt.sum, lambda: (whole(300_003),), EXACT),
    "sums down columns": (lambda x: (pt.sum(x, axis=0), pt.max(x, axis=0)), lambda: (whole(5003, 36),), EXACT),
    "sum over outer and inner axes": (lambda x: pt.sum(x, axis=(0, 2)), lambda: (whole(30, 7, 50),), EXACT),
    "argmax": (lambda x: (pt.argmax(x), pt.argmin(x, axis=0)), lambda: (whole(300, 200),), EXACT),
    "any and all": (lambda x: (pt.any(x > 3, axis=1), pt.all(x > -9)), lambda: (whole(50, 99),), EXACT),
    "empty": (lambda x: (pt.sum(x, axis=0), pt.exp(x), x.mT @ x), lambda: (normal(0, 3),), EXACT),
    "long running sum": (pt.cumulative_sum, lambda: (whole(50_001),), EXACT),
    "running sums": (lambda x: [pt.cumulative_sum(x, axis=n) for n in (0, 1)], lambda: (whole(200, 150),), EXACT),
    "long running sums": (
        lambda x: (pt.cumulative_sum(x, axis=1), pt.cumulative_sum(x.mT, axis=0), pt.cumulative_sum(x[:, :5], axis=1)),
        lambda: (whole(3, 5000),),
        EXACT,
    ),
    "running product": (lambda x: pt.cumulative_prod(x | 1, axis=1), lambda: (whole(3, 500, dtype=np.int64),), EXACT),
    "nearest": (
        lambda p, c: pt.min(pt.sum(pt.square(p[:, None] - c), axis=-1), axis=-1),
        lambda: (whole(500, 21), whole(280, 21)),
        EXACT,
    ),
    "small products": (lambda a, b: (a @ b.mT, a.mT @ a, a @ b[0]), lambda: (whole(33, 70), whole(45, 70)), EXACT),
    "integer product": (pt.matmul, lambda: (whole(70, 300, dtype=np.int32), whole(300, 9, dtype=np.int32)), EXACT),
    "cuBLAS in each layout": (
        lambda a, b: (a @ b, b.mT @ a.mT, a[3:, 1:] @ b[1:, 5:], a.mT @ a, b @ b.mT, pt.flip(a) @ b),
        lambda: (whole(260, 230), whole(230, 210)),
        EXACT,
    ),
    "cuBLAS in batches": (
        lambda a, b: (a @ b, a @ b[0, 0], pt.permute_dims(a, (1, 0, 2, 3)) @ b[0, :3, None]),
        lambda: (whole(3, 3, 100, 110), whole(3, 3, 110, 90)),
        EXACT,
    ),
    "float32 is not TF32": (pt.matmul, lambda: (normal(256, 512), normal(512, 128)), 3e-6),
    "float64 product": (pt.matmul, lambda: (normal(256, 200, dtype="f8"), normal(200, 256, dtype="f8")), 1e-14),
    "float16 product": (pt.matmul, lambda: (whole(256, 200, dtype="f2"), whole(200, 256, dtype="f2")), EXACT),
    "bfloat16 product": (
        lambda a, b: (a @ b, (a + 1) @ b + 1, a @ pt.ones_like(b), pt.broadcast_to(a[0], a.shape) @ b),
        lambda: (whole(256, 200, dtype=BFLOAT16), whole(200, 256, dtype=BFLOAT16)),
        EXACT,
    ),
    "bfloat16 rows": (pt.nn.softmax, lambda: (normal(300, 1024, dtype=BFLOAT16),), HALF),
    "gather": (lambda x, i: x[i], lambda: (normal(50, 128), _indices(40, 30, high=50) - 50), EXACT),
    "the last write wins": (_set, lambda: (normal(20, 9), _indices(700, high=18), normal(700, 9)), EXACT),
    "adding at indices": (
        _gathered_grad,
        lambda: (normal(40, 24), _indices(3, 700, high=37), whole(3, 700, 24)),
        EXACT,
    ),
    "adding at few indices": (_gathered_grad, lambda: (normal(3), np.array([2, 0, 2]), whole(3)), EXACT),
    "adding along an axis": (
        _grad(lambda x: pt.take_along_axis(x, pt.astype(abs(x), pt.int64), axis=1)),
        lambda: (whole(31, 17),),
        EXACT,
    ),
    "convolution": (
        _grad(lambda x, w: pt.nn.max_pool2d(pt.nn.conv2d(x, w, stride=2), 2)),
        lambda: (normal(2, 13, 12, 3), normal(3, 3, 3, 5)),
        CLOSE,
    ),
    "attention": (
        _grad(lambda q, v: pt.nn.attention(q, q * 0.5, v, causal=True)),
        lambda: (normal(2, 3, 20, 8), normal(2, 3, 20, 6)),
        CLOSE,
    ),
    "scan": (_recurrent, lambda: (normal(9, 9) / 3, normal(7, 5, 9)), CLOSE),
    "gradient of a scan": (
        _grad(lambda w, xs: _recurrent(w, xs)[1]),
        lambda: (normal(9, 9) / 3, normal(7, 5, 9)),
        CLOSE,
    ),
    "scan with a check": (
        lambda x, i: pt.scan(lambda total, i: (total + x[i], total), x[0], i),
        lambda: (normal(6, 3), _indices(9, high=6)),
        EXACT,
    ),
    "scan too long to unroll": (lambda x: pt.scan(lambda s, x: (s + x, s), x[0], x), lambda: (whole(4500, 2),), EXACT),
    "loop and branch": (_collatz, lambda: (np.array(27),), EXACT),
    "sort": (
        lambda x: (pt.sort(x) * 2, pt.argsort(x, descending=True), pt.top_k(x, 5)),
        lambda: (np.stack(edge_pairs(dtypes.float32, 3000)),),
        EXACT,
    ),
    "solve": (
        lambda a: (pt.linalg.solve(a, a[:, :3] + 1), pt.linalg.inv(a), pt.linalg.cholesky(a @ a.mT)),
        lambda: (normal(70, 70) + 30 * np.eye(70, dtype=np.float32),),
        CLOSE,
    ),
}

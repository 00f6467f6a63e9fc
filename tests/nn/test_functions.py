"""Every function of `pt.nn` against plain NumPy, and its gradient against finite differences of that."""

import itertools
from functools import partial

import numpy as np
import pytest
from scipy import special

import plait as pt
from plait.base.errors import InvalidArgument, OutOfRange

nn, A, INF, NAN = pt.nn, pt.asarray, np.inf, np.nan
LABELS = np.array([[2, 0, 4], [1, 4, 4]])


def slide(x, size, stride, pads, dilation, fill, reduce):
    """`reduce` of each window, one window at a time."""
    x = np.pad(x, [(0, 0), *pads, (0, 0)], constant_values=fill)
    axes = [
        [slice(start, start + (k - 1) * d + 1, d) for start in range(0, n - (k - 1) * d, s)]
        for n, k, s, d in zip(x.shape[1:-1], size, stride, dilation, strict=True)
    ]
    results = np.stack([reduce(x[:, *key].reshape(len(x), -1, x.shape[-1])) for key in itertools.product(*axes)], 1)
    return results.reshape(len(x), *map(len, axes), -1)


def conv(stride, pads, dilation, groups=1):
    def reference(x, w):
        def apply(window):
            parts = zip(np.split(window, groups, -1), np.split(w.reshape(-1, *w.shape[-2:]), groups, -1), strict=True)
            return np.concatenate([np.einsum("ntc,tco->no", a, b) for a, b in parts], -1)

        return slide(x, w.shape[:-2], stride, pads, dilation, 0, apply)

    return reference


def pool(reduce, size, stride, pads, dilation):
    return lambda x: slide(x, size, stride, pads, dilation, NAN, partial(reduce, axis=1))


def standard(x, axis, eps=1e-5):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + eps)


def attend(q, k, v, bias=0):
    return special.softmax(q @ k.mT / np.sqrt(q.shape[-1]) + bias, -1) @ v


def surprise(x):
    return -np.take_along_axis(special.log_softmax(x, -1), LABELS[..., None], -1)[..., 0]


def gru(x, h, wx, wh, bx, bh):
    (xr, xz, xn), (hr, hz, hn) = np.split(x @ wx + bx, 3, -1), np.split(h @ wh + bh, 3, -1)
    z = special.expit(xz + hz)
    return (1 - z) * np.tanh(xn + special.expit(xr + hr) * hn) + z * h


def lstm(x, h, c, wx, wh, b):
    i, f, g, o = np.split(x @ wx + h @ wh + b, 4, -1)
    c = special.expit(f) * c + special.expit(i) * np.tanh(g)
    return np.stack([special.expit(o) * np.tanh(c), c])


def gru_sequence(xs, h, *weights):
    states = [h := gru(x, h, *weights) for x in xs]
    return np.stack([*states, h])


def lstm_sequence(xs, h, c, *weights):
    state = h, c
    return np.stack([*[(state := lstm(x, *state, *weights))[0] for x in xs], *state])


def joined(every, *last):
    return pt.concat([every, pt.stack(last)])


IMAGE, LINE, ROWS, QKV = (2, 7, 6, 4), (2, 9, 4), (2, 3, 5), [(2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 3)]
NONE, ONE = [(0, 0), (0, 0)], (1, 1)
CASES = {
    "conv2d": (nn.conv2d, conv(ONE, [(1, 1), (1, 1)], ONE), IMAGE, (3, 3, 4, 5)),
    "conv2d, even": (partial(nn.conv2d, stride=2), conv((2, 2), [(0, 1), (1, 1)], ONE), IMAGE, (2, 4, 4, 3)),
    "conv2d, 1x1": (partial(nn.conv2d, stride=3), conv((3, 3), NONE, ONE), IMAGE, (1, 1, 4, 3)),
    "conv2d, groups": (
        partial(nn.conv2d, stride=(2, 1), padding=(1, (0, 2)), dilation=(1, 2), groups=2),
        conv((2, 1), [(1, 1), (0, 2)], (1, 2), 2),
        IMAGE,
        (3, 2, 2, 6),
    ),
    "conv2d, depthwise": (partial(nn.conv2d, padding="valid", groups=4), conv(ONE, NONE, ONE, 4), IMAGE, (2, 3, 1, 8)),
    "conv1d": (
        lambda x, w, b: nn.conv1d(x, w, dilation=2, bias=b),
        lambda x, w, b: conv([1], [(2, 2)], [2])(x, w) + b,
        *(LINE, (3, 4, 2), (2,)),
    ),
    "max_pool2d": (partial(nn.max_pool2d, size=2), pool(np.nanmax, (2, 2), (2, 2), NONE, ONE), IMAGE),
    "max_pool2d, padded": (
        partial(nn.max_pool2d, size=3, stride=2, padding=1),
        pool(np.nanmax, (3, 3), (2, 2), [(1, 1), (1, 1)], ONE),
        IMAGE,
    ),
    "max_pool1d": (partial(nn.max_pool1d, size=2, dilation=3), pool(np.nanmax, [2], [2], [(0, 0)], [3]), LINE),
    "avg_pool2d": (
        partial(nn.avg_pool2d, size=(3, 4), stride=2, padding="same"),
        pool(np.nanmean, (3, 4), (2, 2), [(1, 1), (1, 1)], ONE),
        IMAGE,
    ),
    "avg_pool1d": (partial(nn.avg_pool1d, size=4), pool(np.nanmean, [4], [4], [(0, 0)], [1]), LINE),
    "relu": (nn.relu, lambda x: np.maximum(x, 0), ROWS),
    "leaky_relu": (partial(nn.leaky_relu, slope=0.2), lambda x: np.maximum(x, 0.2 * x), ROWS),
    "elu": (partial(nn.elu, alpha=2), lambda x: np.where(x > 0, x, 2 * np.expm1(x)), ROWS),
    "silu": (nn.silu, lambda x: x * special.expit(x), ROWS),
    "softplus": (nn.softplus, lambda x: np.log1p(np.exp(x)), ROWS),
    "log_sigmoid": (nn.log_sigmoid, special.log_expit, ROWS),
    "gelu": (nn.gelu, lambda x: x * special.ndtr(x), ROWS),
    "gelu, tanh": (
        partial(nn.gelu, approximate=True),
        lambda x: 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
        ROWS,
    ),
    "softmax": (partial(nn.softmax, axis=1), partial(special.softmax, axis=1), ROWS),
    "log_softmax": (nn.log_softmax, partial(special.log_softmax, axis=-1), ROWS),
    "layer_norm": (nn.layer_norm, lambda x, s, b: standard(x, -1) * s + b, ROWS, (5,), (5,)),
    "batch_norm": (nn.batch_norm, lambda x, s, b: standard(x, (0, 1)) * s + b, ROWS, (5,), (5,)),
    "rms_norm": (nn.rms_norm, lambda x, s: s * x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6), ROWS, (5,)),
    "attention, causal": (partial(nn.attention, causal=True), partial(attend, bias=np.triu([[-INF] * 5] * 3, 3)), *QKV),
    "attention, bias": (lambda q, k, v, bias: nn.attention(q, k, v, mask=bias), attend, *QKV, (3, 5)),
    "cross_entropy": (lambda x: nn.cross_entropy(x, LABELS, 4), lambda x: surprise(x)[LABELS != 4].mean(), ROWS),
    "cross_entropy, smooth": (
        lambda x: nn.cross_entropy(x, LABELS, reduction="none", label_smoothing=0.25),
        lambda x: 0.75 * surprise(x) - 0.25 * special.log_softmax(x, -1).mean(-1),
        ROWS,
    ),
    "binary_cross_entropy": (
        nn.binary_cross_entropy,
        lambda x, y: -np.mean(y * special.log_expit(x) + (1 - y) * special.log_expit(-x)),
        *(ROWS, ROWS),
    ),
    "mse_loss": (partial(nn.mse_loss, reduction="sum"), lambda x, y: np.sum((x - y) ** 2), ROWS, ROWS),
    "l1_loss": (nn.l1_loss, lambda x, y: np.mean(abs(x - y)), ROWS, ROWS),
    "huber_loss": (partial(nn.huber_loss, delta=0.7), lambda x, y: special.huber(0.7, x - y).mean(), ROWS, ROWS),
    "gru_cell": (nn.gru_cell, gru, (2, 3), (2, 4), (3, 12), (4, 12), (12,), (12,)),
    "gru": (lambda *xs: joined(*nn.gru(*xs)), gru_sequence, (3, 2, 3), (2, 4), (3, 12), (4, 12), (12,), (12,)),
    "lstm": (lambda *xs: joined(*nn.lstm(*xs)), lstm_sequence, (3, 2, 3), (2, 4), (2, 4), (3, 16), (4, 16), (16,)),
    "lstm_cell": (lambda *xs: pt.stack(nn.lstm_cell(*xs)), lstm, (2, 3), (2, 4), (2, 4), (3, 16), (4, 16), (16,)),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    function, reference, *shapes = CASES[name]
    rng = np.random.default_rng(0)
    xs = [rng.normal(size=shape) for shape in shapes]
    expected = np.asarray(reference(*xs))
    weights = np.asarray(rng.normal(size=expected.shape))

    def with_gradients(*xs):
        result, pullback = pt.vjp(function, *xs)
        return result, pullback(A(weights))

    for result, gradients in (with_gradients(*xs), pt.function(with_gradients)(*xs)):
        np.testing.assert_allclose(result.numpy(), expected, rtol=1e-11, atol=1e-13, strict=True)
        for n, gradient in enumerate(gradients):
            nudge = 1e-6 * rng.normal(size=shapes[n])
            above, below = (reference(*xs[:n], xs[n] + sign * nudge, *xs[n + 1 :]) for sign in (1, -1))
            assert np.sum(gradient.numpy() * nudge) == pytest.approx(np.sum((above - below) * weights) / 2, rel=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_bfloat16_stays_bfloat16(name):
    function, reference, *shapes = CASES[name]
    rng = np.random.default_rng(0)
    xs = [A(rng.normal(size=shape), dtype=pt.bfloat16) for shape in shapes]
    result = function(*xs)
    assert result.dtype is pt.bfloat16
    expected = reference(*[x.numpy().astype(float) for x in xs])
    np.testing.assert_allclose(result.numpy().astype(float), expected, rtol=0.02, atol=0.04)


@pytest.mark.parametrize("name", CASES)
def test_vmap(name):
    function, reference, *shapes = CASES[name]
    rng = np.random.default_rng(0)
    xs = [rng.normal(size=(2, *shape)) for shape in shapes]
    expected = [reference(*lane) for lane in zip(*xs, strict=True)]
    np.testing.assert_allclose(pt.vmap(function)(*xs).numpy(), expected, rtol=1e-11, atol=1e-13)


def test_one_compile_serves_every_batch_and_image_size():
    rng = np.random.default_rng(0)
    w = A(rng.normal(size=(3, 3, 2, 4)))

    def block(x):
        return nn.avg_pool2d(nn.max_pool2d(nn.conv2d(x, w, stride=2), 2, 1), 2, padding="same")

    compiled = pt.function(block, signature=[pt.Spec(("n", "h", "w", 2), pt.float64)])
    for shape in [(1, 5, 6, 2), (3, 8, 7, 2), (0, 4, 4, 2)]:
        x = A(rng.normal(size=shape))
        np.testing.assert_allclose(compiled(x).numpy(), block(x).numpy(), rtol=1e-12, strict=True)
    with pytest.raises(InvalidArgument, match="a window spans 2"):
        compiled(A(np.ones((1, 2, 8, 2))))


def column(*numbers, dtype=None):
    return A(numbers, dtype=dtype).reshape(1, 1, -1, 1)


def line(*numbers):
    return A(numbers).reshape(1, -1, 1)


EDGES = [
    (nn.softmax, [A([[-INF, -INF, -INF], [-INF, 900, 900]])], [NAN, NAN, NAN, 0, 0.5, 0.5]),
    (partial(nn.attention, causal=True), [column(1.0, 1), column(1, NAN), column(3.0, 8)], [3, NAN]),
    (lambda x, mask: nn.attention(x, x, x, mask=mask), [column(1.0, 2), A([[False, False], [True, False]])], [0, 1]),
    (lambda x: nn.attention(x, x, x), [column(300, 400, dtype=pt.float16)], [400, 400]),
    (nn.relu, [A([NAN, -INF, INF])], [NAN, 0, INF]),
    (pt.grad(lambda x: pt.sum(nn.relu(x))), [A([0.0, 1])], [0, 1]),
    (nn.softplus, [A([-INF, 1000, INF])], [0, 1000, INF]),
    (pt.grad(lambda x: pt.sum(nn.elu(x))), [A([1000.0])], [1]),
    (nn.cross_entropy, [A([[-INF, 900, -900]]), A([2])], [1800]),
    (partial(nn.binary_cross_entropy, reduction="none"), [A([INF, -INF, -200]), A([1, 0, 1])], [0, 0, 200]),
    (pt.grad(nn.binary_cross_entropy), [A([0.0]), A([1])], [-0.5]),
    (partial(nn.layer_norm, eps=0), [A([1e6, 1e6 + 2])], [-1, 1]),
    (partial(nn.max_pool1d, size=2, padding=1), [line(-5, -7)], [-5, -7]),
    (partial(nn.max_pool1d, size=2), [line(1, NAN, 3, 4)], [NAN, 4]),
    (pt.grad(lambda x: pt.sum(nn.max_pool1d(x, 2))), [line(1.0, 1, 3, 4, 9)], [0.5, 0.5, 0, 1, 0]),
    (partial(nn.one_hot, classes=3), [A([2, 0])], [0, 0, 1, 1, 0, 0]),
]


def test_edge_values():
    def run(inputs):
        return [function(*xs) for (function, _, _), xs in zip(EDGES, inputs, strict=True)]

    for stage in (run, pt.function(run)):
        for result, (function, _, expected) in zip(stage([xs for _, xs, _ in EDGES]), EDGES, strict=True):
            np.testing.assert_array_equal(result.numpy().ravel(), expected, err_msg=str(function))


X, W = pt.ones((1, 4, 4, 2)), pt.ones((3, 3, 2, 3))


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: nn.conv2d(X[0], W), "batch, height, width, channels"),
        (lambda: nn.conv2d(X, W[0]), "the weights must be"),
        (lambda: nn.conv2d(pt.moveaxis(X, -1, 1), W), "channels come last"),
        (lambda: nn.conv2d(X, W[:, :, :1]), "2 channels, but the weights take 1"),
        (lambda: nn.conv2d(X, W[:, :, :1], groups=2), "3 output channels do not divide"),
        (lambda: nn.conv2d(X, W, stride=0), "stride must be at least 1"),
        (lambda: nn.conv2d(X, W, stride=1.5), "stride must be an integer"),
        (lambda: nn.conv2d(X, W, dilation=(1, 1, 1)), "dilation must be one number or a sequence of 2"),
        (lambda: nn.conv2d(X, W, padding="full"), "'same', 'valid' or numbers"),
        (lambda: nn.conv2d(X, W, padding=-1), "at least 0"),
        (lambda: nn.max_pool2d(X, 5), "spans 5, but its axis has 4"),
        (lambda: nn.avg_pool2d(X, 2, padding=2), "wholly in the padding"),
        (lambda: nn.layer_norm(X[..., :1], pt.ones(2)), "must have 2 channels"),
        (lambda: nn.batch_norm(X[0, 0, :1]), "several values"),
        (lambda: nn.mse_loss(pt.ones((3, 1)), pt.ones(3)), r"the shape \(3, 1\)"),
        (lambda: nn.l1_loss(X, X, reduction="max"), "'mean', 'sum' or 'none'"),
        (lambda: nn.cross_entropy(X, X[..., 0]), "must be integers"),
        (lambda: nn.dropout(X, 1.5), "the rate must"),
    ],
)
def test_bad_arguments_are_named_at_the_callers_line(call, reason):
    with pytest.raises(InvalidArgument, match=rf"test_functions.py:\d+: .*{reason}"):
        call()


def test_labels_and_ids_out_of_range_raise():
    for function in (
        lambda ids: nn.cross_entropy(pt.ones((1, 3)), ids),
        lambda ids: nn.embedding(ids, pt.ones((3, 2))),
    ):
        for stage, bad in itertools.product((function, pt.function(function)), (-1, 3, 2**32)):
            with pytest.raises(OutOfRange):
                stage(A([bad]))

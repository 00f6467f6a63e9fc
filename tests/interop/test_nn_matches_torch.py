"""Layers and losses give PyTorch's values and gradients."""

from functools import partial

import numpy as np
import pytest

import plait as pt

torch = pytest.importorskip("torch")
nn, F = pt.nn, torch.nn.functional
IMAGE, LINE, ROWS, LABELS = (2, 9, 8, 4), (2, 11, 4), (6, 5), [0, 4, 2, 2, 1, 3]


def channels_first(function, **options):
    """PyTorch's function, on inputs and weights that are laid out as Plait's are."""

    def apply(x, *weights):
        weights = [w.permute(-1, -2, *range(w.ndim - 2)) for w in weights]
        return function(x.movedim(-1, 1), *weights, **options).movedim(1, -1)

    return apply


def spatial(name, *shapes, theirs=None, **options):
    renamed = {"kernel_size" if key == "size" else key: value for key, value in options.items()} | (theirs or {})
    return partial(getattr(nn, name), **options), channels_first(getattr(F, name), **renamed), *shapes


def same(name, *shapes, **options):
    return partial(getattr(nn, name), **options), partial(getattr(F, name), **options), *shapes


CASES = [
    spatial("conv2d", IMAGE, (3, 3, 4, 5), padding="same", dilation=(1, 2)),
    spatial("conv2d", IMAGE, (3, 2, 2, 6), padding=(2, 1), stride=(2, 3), groups=2),
    spatial("conv2d", IMAGE, (3, 3, 1, 8), padding="valid", stride=2, groups=4),
    spatial("conv1d", LINE, (4, 4, 3), padding=2, stride=2, dilation=2),
    spatial("max_pool2d", IMAGE, size=2),
    spatial("max_pool2d", IMAGE, size=3, stride=2, padding=1, dilation=2),
    spatial("max_pool1d", LINE, size=3),
    spatial("avg_pool2d", IMAGE, size=3, stride=2, padding=1, theirs={"count_include_pad": False}),
    spatial("avg_pool1d", LINE, size=2),
    *[same(name, ROWS) for name in ("relu", "leaky_relu", "elu", "silu", "softplus", "gelu")],
    *[same(name, ROWS, ROWS) for name in ("mse_loss", "l1_loss", "huber_loss")],
    (nn.binary_cross_entropy, F.binary_cross_entropy_with_logits, ROWS, ROWS),
    (
        lambda x: nn.cross_entropy(x, LABELS, ignore_index=2, label_smoothing=0.1),
        lambda x: F.cross_entropy(x, torch.tensor(LABELS), ignore_index=2, label_smoothing=0.1),
        ROWS,
    ),
    (nn.layer_norm, lambda x, scale, bias: F.layer_norm(x, (5,), scale, bias), ROWS, (5,), (5,)),
    (nn.rms_norm, lambda x, scale: F.rms_norm(x, (5,), scale, 1e-6), ROWS, (5,)),
    (partial(nn.attention, causal=True), partial(F.scaled_dot_product_attention, is_causal=True), *[IMAGE] * 3),
    (
        nn.gru_cell,
        lambda x, h, wx, wh, bx, bh: torch.gru_cell(x, h, wx.T, wh.T, bx, bh),
        *[(2, 3), (2, 4), (3, 12), (4, 12), (12,), (12,)],
    ),
    (
        lambda *xs: pt.stack(nn.lstm_cell(*xs)),
        lambda x, h, c, wx, wh, b: torch.stack(torch.lstm_cell(x, (h, c), wx.T, wh.T, b, 0 * b)),
        *[(2, 3), (2, 4), (2, 4), (3, 16), (4, 16), (16,)],
    ),
]


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case):
    ours, theirs, *shapes = case
    rng = np.random.default_rng(0)
    xs = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    inputs = [torch.tensor(x, requires_grad=True) for x in xs]
    result = theirs(*inputs)
    weights = np.asarray(rng.normal(size=result.shape), np.float32)
    expected = [result.detach(), *torch.autograd.grad(result, inputs, torch.tensor(weights))]

    def run(weights, *xs):
        result, pullback = pt.vjp(ours, *xs)
        return [result, *pullback(weights)]

    for stage in (run, pt.function(run)):
        for actual, wanted in zip(stage(weights, *xs), expected, strict=True):
            np.testing.assert_allclose(actual.numpy(), wanted.numpy(), rtol=1e-4, atol=2e-5, strict=True)

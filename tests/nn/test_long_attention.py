"""Long causal attention skips the masked half and is never held whole, and must still equal the plain formula."""

import tracemalloc

import numpy as np
import pytest

import plait as pt
from plait.compiler.cpu.nests import Product


def plain(q, k, v, mask):
    queries, keys = q.shape[-2], k.shape[-2]
    seen = np.tri(queries, keys, keys - queries, dtype=bool) & mask
    return pt.nn.softmax(pt.where(seen, q @ k.mT / q.shape[-1] ** 0.5, -np.inf)) @ v


@pytest.mark.parametrize(("queries", "keys", "mask_shape"), [(401, 401, ()), (390, 450, (2, 1, 450))])
def test_values_and_gradients(queries, keys, mask_shape):
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(2, length, 8)) for length in (queries, keys, keys))
    mask = rng.random(mask_shape) < 0.8 if mask_shape else np.array(True)
    weights = rng.normal(size=q.shape)

    def ours(q, k, v, mask):
        return pt.nn.attention(q, k, v, causal=True, mask=mask if mask_shape else None)

    def run(attend):
        out, pullback = pt.vjp(lambda *qkv: attend(*qkv, mask), q, k, v)
        return out, *pullback(weights)

    expected = run(plain)
    for results in (run(ours), pt.function(lambda: run(ours))()):
        for actual, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-12)


@pytest.mark.parametrize("heads", [1, 3])
def test_the_gradient_of_two_layers_holds_no_whole_scores(heads):
    x = np.random.default_rng(0).normal(size=(heads, 700, 8))

    def slope(attend):
        return pt.grad(lambda x: pt.sum(pt.sin(attend(y := attend(x, 2 * x, -x), x, y + 1))))

    compiled = pt.function(slope(lambda *qkv: pt.nn.attention(*qkv, causal=True)))
    np.testing.assert_allclose(compiled(x), slope(lambda *qkv: plain(*qkv, np.array(True)))(x), atol=1e-10)
    assert max(buffer.size for kernel in compiled.lower(x).kernels for buffer in kernel.writes) < 700 * 700 / 4


def test_attention_written_by_hand_skips_the_masked_half_of_each_product():
    def attend(x):
        return pt.nn.softmax(pt.where(pt.tril(pt.ones((200, 200), dtype=pt.bool)), x @ x.mT / 8, -np.inf)) @ x

    x = np.random.default_rng(0).normal(size=(3, 200, 64))
    compiled = pt.function(attend)
    np.testing.assert_allclose(compiled(x), plain(x, x, x, np.array(True)), atol=1e-12)
    nests = [nest for kernel in compiled.lower(x).kernels for nest in kernel.nests]
    assert [nest.band is not None for nest in nests if isinstance(nest, Product)] == [True, True]


@pytest.mark.parametrize(("shape", "loss"), [((2, 3000, 8), pt.sin), ((8, 1024, 8), pt.positive)])
def test_an_eager_gradient_saves_no_scores(shape, loss):
    x = pt.asarray(np.random.default_rng(0).normal(size=shape))
    slope = pt.grad(lambda x, attend: pt.sum(loss(attend(x, 2 * x, -x))))
    pt.context().clear_caches()
    tracemalloc.start()
    try:
        found = slope(x, lambda *qkv: pt.nn.attention(*qkv, causal=True))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.shape[0] * x.shape[1] ** 2 * 8 / 2
    np.testing.assert_allclose(found, slope(x, lambda *qkv: plain(*qkv, np.array(True))), atol=1e-10)

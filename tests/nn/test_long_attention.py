"""Long causal attention goes block by block, and must equal the plain formula."""

import numpy as np
import pytest

import plait as pt


def plain(q, k, v, mask):
    queries, keys = q.shape[-2], k.shape[-2]
    seen = np.tri(queries, keys, keys - queries, dtype=bool) & mask
    return pt.nn.softmax(pt.where(seen, q @ k.mT / q.shape[-1] ** 0.5, -np.inf)) @ v


@pytest.mark.parametrize(("queries", "keys", "mask_shape"), [(401, 401, ()), (390, 450, (2, 1, 450))])
def test_blocks_give_the_values_and_gradients_of_the_whole(queries, keys, mask_shape):
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(2, length, 8)) for length in (queries, keys, keys))
    mask = rng.random(mask_shape) < 0.8 if mask_shape else np.array(True)
    weights = rng.normal(size=q.shape)

    def blocked(q, k, v, mask):
        return pt.nn.attention(q, k, v, causal=True, mask=mask if mask_shape else None)

    def run(attend):
        out, pullback = pt.vjp(lambda *qkv: attend(*qkv, mask), q, k, v)
        return out, *pullback(weights)

    expected = run(plain)
    for results in (run(blocked), pt.function(lambda: run(blocked))()):
        for actual, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-12)

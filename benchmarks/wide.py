"""Programs as users write them, whether or not that suits a compiler."""

from functools import partial
from itertools import pairwise

import numpy as np
from ml_dtypes import bfloat16

from benchmarks.workloads import Case, Draw, Workload, leaves, map_arrays, weight_count, workload

WIDE: dict[str, Workload] = {}
wide = partial(workload, "wide", into=WIDE)


def function(program: str, flops: int, written: int, *inputs: object, **rest: object) -> Case:
    """A case that reads each input once, and whose sizes are the shapes of the first few."""
    arrays = leaves(inputs)
    sizes = ", ".join("x".join(map(str, array.shape)) for array in arrays[:2])
    return Case(program, sizes, flops, written + sum(array.nbytes for array in arrays), inputs, **rest)


def table(draw: Draw) -> np.ndarray:
    return draw.normal(draw.size(1500, 2200, grows=0.5), draw.size(700, 1100, grows=0.5))


@wide()
def sum_down(draw: Draw) -> Case:
    return function("total", (x := table(draw)).size, 0, x, options={"axis": 0})


@wide()
def sum_across(draw: Draw) -> Case:
    return function("total", (x := table(draw)).size, 0, x, options={"axis": 1})


@wide()
def max_middle(draw: Draw) -> Case:
    x = draw.normal(draw.size(150, 250, grows=1), draw.size(100, 160), draw.size(40, 90))
    return function("greatest", x.size, 0, x, options={"axis": 1})


@wide()
def standardize_columns(draw: Draw) -> Case:
    return function("standardize", 6 * (x := table(draw)).size, x.nbytes, x)


@wide()
def add_transposed(draw: Draw) -> Case:
    return function("add_transposed", (x := table(draw)).size, x.nbytes, x, draw.normal(*x.shape[::-1]))


@wide()
def strided(draw: Draw) -> Case:
    """One level of a Haar transform."""
    x = draw.normal(2 * draw.size(700, 1100, grows=0.5), 2 * draw.size(350, 550, grows=0.5))
    return function("haar", x.size, x.nbytes // 4, x)


def product(draw: Draw, *batch: int, m: int, k: int, n: int, dtype: type = np.float32) -> Case:
    a, b = draw.normal(*batch, m, k).astype(dtype), draw.normal(*batch, k, n).astype(dtype)
    slowness = a.itemsize // 4  # the peak is that of float32
    return function("matmul", 2 * a.size * n * slowness, a.nbytes // k * n, a, b)


@wide()
def matmul_transposed(draw: Draw) -> Case:
    rows = draw.size(1500, 2200, grows=1)
    a, b = draw.normal(rows, draw.size(250, 400)), draw.normal(rows, draw.size(250, 400))
    return function("gram", 2 * a.size * b.shape[1], 0, a, b)


@wide()
def matmul_skinny(draw: Draw) -> Case:
    return product(draw, m=draw.size(8000, 12000, grows=1), k=draw.size(150, 250), n=draw.size(3, 10))


@wide()
def matmul_batched(draw: Draw) -> Case:
    return product(draw, draw.size(200, 300, grows=1), m=draw.size(20, 50), k=draw.size(20, 50), n=draw.size(20, 50))


@wide()
def matrix_vector(draw: Draw) -> Case:
    return function("apply", 2 * (a := table(draw)).size, 0, a, draw.normal(a.shape[1]))


@wide()
def matmul_float64(draw: Draw) -> Case:
    m, k, n = (draw.size(450, 700, grows=1 / 3) for _ in range(3))
    return product(draw, m=m, k=k, n=n, dtype=np.float64)


@wide()
def gravity_float64(draw: Draw) -> Case:
    """Each body's acceleration towards all the others."""
    bodies = draw.size(500, 700, grows=0.5)
    places, masses = draw.rng.normal(size=(bodies, 3)), draw.rng.random(bodies)
    return function("gravity", 40 * bodies**2, places.nbytes, places, masses, tolerance=1e-10)


@wide()
def mlp_bfloat16(draw: Draw) -> Case:
    batch, widths = draw.size(200, 300, grows=1), [draw.size(450, 650) for _ in range(4)]
    inputs = [draw.linear(*shape) for shape in pairwise(widths)], draw.normal(batch, widths[0])
    params, x = map_arrays(lambda array: array.astype(bfloat16), inputs)
    return function("infer", 2 * batch * weight_count(params), 0, x, params, tolerance=0.05)


@wide()
def integer_hash(draw: Draw) -> Case:
    """Hashes keys into buckets."""
    keys = draw.rng.integers(1 << 31, size=draw.size(1_000_000, 1_500_000, grows=1), dtype=np.int32)
    return function("bucket", 10 * keys.size, keys.nbytes, keys, tolerance=0)


@wide()
def embedding_grad(draw: Draw) -> Case:
    """Of a bag of words, in which a few are common."""
    words, width = draw.size(8000, 12000, grows=1), draw.size(50, 100)
    ids = (draw.rng.zipf(1.2, (draw.size(400, 600, grows=1), draw.size(20, 40))) % words).astype(np.int32)
    vectors = draw.normal(words, width)
    return function("embedding_grad", 2 * ids.size * width, 0, vectors, ids, tolerance=1e-2)


def attention(draw: Draw, program: str, length: int, passes: int) -> Case:
    q, k, v = (draw.normal(1, 4, length, 64) for _ in range(3))
    return function(program, 2 * passes * q.size * length, passes * q.nbytes, q, k, v, tolerance=1e-3)


@wide()
def long_attention(draw: Draw) -> Case:
    return attention(draw, "attend", draw.size(1500, 2100, grows=0.5), 1)


@wide()
def long_attention_grads(draw: Draw) -> Case:
    return attention(draw, "attention_grads", draw.size(900, 1300, grows=0.5), 3)


@wide()
def depthwise_conv(draw: Draw) -> Case:
    side, channels = draw.size(40, 60), 8 * draw.size(8, 14)
    x = draw.normal(draw.size(10, 14, grows=1), side, side, channels)
    return function("depthwise", 18 * x.size, x.nbytes, x, draw.normal(3, 3, 1, channels))


@wide()
def lstm(draw: Draw) -> Case:
    """Weights are (out, in), as PyTorch's fused layer wants them."""
    steps, batch, width = draw.size(50, 80), draw.size(20, 40, grows=1), draw.size(100, 160)
    xs, weights = draw.normal(steps, batch, width), draw.normal(2, 4 * width, width, scale=width**-0.5)
    return function("lstm", 16 * xs.size * width, xs.nbytes, xs, *weights, draw.normal(4 * width, scale=0.1))


@wide()
def k_means(draw: Draw) -> Case:
    """The clusters lie well apart, so that no rounding can move a point to another."""
    count, width = draw.size(15000, 25000, grows=1), draw.size(12, 24)
    centres = draw.normal(draw.size(12, 24), width, scale=8)
    points = centres[np.arange(count) % len(centres)] + draw.normal(count, width)
    start = centres + draw.normal(*centres.shape)
    return function("k_means", 2 * count * centres.size, 0, start, draw.rng.permutation(points), repeats=10)


@wide()
def monte_carlo(draw: Draw) -> Case:
    """The mean of a price's highest point. Each framework draws its own numbers, so they agree only roughly."""
    prices, steps = np.ones(draw.size(40_000, 60_000, grows=1), np.float32), draw.size(20, 30)
    return function("highest_price", 30 * prices.size * steps, 0, prices, options={"steps": steps}, tolerance=5e-3)


@wide()
def hessian_vector(draw: Draw) -> Case:
    batch, widths = draw.size(200, 300, grows=1), [draw.size(200, 300) for _ in range(3)]
    params, direction = ([draw.linear(*shape) for shape in pairwise(widths)] for _ in range(2))
    x, y = draw.normal(batch, widths[0]), draw.normal(batch, widths[-1])
    return function("hessian_vector", 12 * batch * weight_count(params), 0, x, y, params, direction)


@wide()
def decode(draw: Draw) -> Case:
    """Greedy decoding with a key-value cache."""
    heads, width, context, words, tokens = 4, 16 * draw.size(14, 18, grows=0.5), 128, 1000, 32
    blocks = [draw.block(width) for _ in range(3)]
    params = {"tokens": draw.normal(words, width), "blocks": blocks, "head": draw.linear(width, words)}
    caches = [[draw.normal(heads, context, width // heads) for _ in range(2)] for _ in blocks]
    state = np.array([1], np.int32), np.array([context - 2 * tokens], np.int32), caches
    read = weight_count([blocks, params["head"], caches])
    return Case("decode", f"{tokens} tokens, width {width}", 2 * read, 4 * read, (state, params), tokens)


@wide(large=False)
def thousand_ops(draw: Draw) -> Case:
    width = draw.size(10, 20)
    x, layers = draw.normal(draw.size(10, 20, grows=1), width), [draw.linear(width, width) for _ in range(143)]
    return function("deep_and_thin", 2 * len(x) * weight_count(layers), x.nbytes, x, layers, tolerance=1e-3)

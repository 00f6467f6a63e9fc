"""An op that meets ever new shapes is not traced for each, and gives the bits that it would if it were."""

import numpy as np
import op_table
import pytest

import plait as pt
from plait.array import composite, families
from plait.base.cache import clear_all

NN = {
    "softmax": (lambda x: pt.nn.softmax(x, -1), [(2, 1, "n")]),
    "softmax of a transpose": (lambda x: pt.nn.log_softmax(x.mT * 2, 0), [(5, "n")]),
    "layer_norm": (pt.nn.layer_norm, [(2, "n", 8), (8,), (8,)]),
    "gelu": (pt.nn.gelu, [("n", 8)]),
    "linear": (pt.nn.linear, [(4, "n", 8), (8, 8), (8,)]),
    "mean": (pt.mean, [("n",)]),
    "mean of columns": (lambda x: pt.mean(x * x + x, 0), [("n", 4)]),
    "mse_loss": (pt.nn.mse_loss, [("n", 4), ("n", 4)]),
    "decoding": (lambda q, k: pt.nn.attention(q, k, k, causal=True), [(2, 1, 8), (2, "n", 8)]),
    "growing": (lambda old, new: pt.concat([old, new], axis=1), [(2, "n", 8), (2, 1, 8)]),
    "heads": (lambda x: pt.reshape(x, (2, x.shape[1], 2, -1)), [(2, "n", 8)]),
}


@pytest.fixture
def traces(monkeypatch):
    names, trace = [], composite._trace
    monkeypatch.setattr(composite, "_trace", lambda name, *rest: names.append(name) or trace(name, *rest))
    clear_all()
    return names


def bits(results):
    arrays = [x.numpy() for x in pt.tree.leaves(results)]
    layouts = [[step for step, size in zip(x.strides, x.shape, strict=True) if size > 1] for x in arrays]
    return [(x.shape, x.dtype, np.where(x != x, 0, x).tobytes(), (x != x).tobytes()) for x in arrays], layouts


def with_gradients(fn, *tensors):
    results, pull = pt.vjp(fn, *tensors)
    return results, pull(results)


def both_ways(monkeypatch, run, sizes):
    clear_all()
    shared = list(map(run, sizes))
    with monkeypatch.context() as patch:
        patch.setattr(families, "OFTEN", 0)
        return shared, list(map(run, sizes))


def drawn(shapes, n):
    rng = np.random.default_rng(n)
    sized = [[n if size == "n" else size for size in shape] for shape in shapes]
    return [pt.asarray(rng.standard_normal(shape, np.float32)) for shape in sized]


@pytest.mark.parametrize("name", ["float32", "int32"])
def test_every_op_keeps_its_bits(name, monkeypatch):
    for row in op_table.rows_for(name):

        def run(length, row=row):
            tensors = list(map(pt.asarray, op_table.inputs(row, name, length)))
            results = [row.call(pt, *tensors)]
            if name == "float32" and row.smooth and not row.is_elementwise and not row.indices:
                results.append(with_gradients(lambda *xs: row.call(pt, *xs), *tensors))
            return bits(results)

        if any(op_table.N in shape for shape in row.shapes):
            shared, own = both_ways(monkeypatch, run, [*range(9, 19), 7, 8, 90])
            assert shared == own, row.name


@pytest.mark.parametrize("case", NN)
@pytest.mark.parametrize(
    "sizes", [[4, 5, 6, 8, 16, 33, 64, 65, 256, 257], [17_000, 17_001, 17_003]], ids=["small", "large"]
)
def test_layers_keep_their_bits_and_their_gradients(case, sizes, monkeypatch):
    fn, shapes = NN[case]
    shared, own = both_ways(
        monkeypatch, lambda n: bits(with_gradients(fn, *drawn(shapes, n))), [*range(17, 29), *sizes]
    )
    assert shared == own


@pytest.mark.parametrize("case", NN)
def test_new_shapes_are_not_traced(case, traces):
    fn, shapes = NN[case]
    for n in range(10, 40):
        if n == 25:
            traces.clear()
        fn(*drawn(shapes, n))
        with_gradients(fn, *drawn(shapes, n))
    assert traces == []


def test_a_shape_that_keeps_coming_gets_a_trace_of_its_own(traces):
    for n in range(10, 30):
        pt.exp(pt.zeros(n))
    traces.clear()
    for _ in range(3 * families.OFTEN):
        assert pt.exp(pt.zeros(30)).tolist() == [1] * 30
    assert traces == ["exp"]


def test_a_count_follows_its_size_in_compiled_code():
    for n in [*range(10, 30), *range(20_000, 20_004)]:
        data = np.arange(n, dtype=np.float64)
        assert pt.mean(data).item() == data.mean()
        assert pt.var(data[:30], correction=1).item() == pytest.approx(data[:30].var(ddof=1))


def test_bad_calls_are_still_refused():
    for n in range(10, 30):
        x = pt.ones(n)
        pt.take(x + x, pt.arange(n))
        with pytest.raises(pt.errors.InvalidArgument, match=rf"add\(float32\[{n}\], float32\[{n + 1}\]\).*broadcast"):
            x + pt.ones(n + 1)
        with pytest.raises(pt.errors.OutOfRange, match=f"test_families.py.*take.*index {n} is out"):
            pt.take(x, pt.arange(1, n + 1))


def test_ties_in_a_sort_share_the_gradient_with_the_same_bits(monkeypatch):
    def run(n):
        x, weights = drawn([(3, "n")] * 2, n)
        return bits(pt.vjp(pt.sort, pt.sign(x))[1](weights))

    shared, own = both_ways(monkeypatch, run, [*range(10, 24), 5, 6, 7, 8])
    assert shared == own


def _forward_over_the_way_back(x):
    y, pull = pt.vjp(pt.cumulative_sum, x)
    return pt.jvp(lambda ct: pull(ct)[0], (y,), (y,)), pt.vmap(pull)(pt.stack([y, y]))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: with_gradients(pt.cumulative_prod, x),
        lambda x: with_gradients(pt.grad(pt.prod), x),
        _forward_over_the_way_back,
    ],
    ids=["running product", "second of a product", "transformed later"],
)
def test_derivatives_that_need_the_sizes(fn, monkeypatch):
    shared, own = both_ways(monkeypatch, lambda n: bits(fn(*drawn([("n",)], n))), range(10, 24))
    assert shared == own

import numpy as np
import op_table
import pytest

import plait as pt
from plait.devices.cpu import hot, native


def results_of(row, arrays):
    results = pt.tree.leaves(row.call(pt, *map(pt.asarray, arrays)))
    return [np.where(x != x, 0, x).tobytes() + (x != x).tobytes() for x in map(np.asarray, results)]


@pytest.mark.parametrize("name", ["float32"])
def test_an_op_gives_the_same_bits_once_it_is_compiled(name, monkeypatch):
    for row in op_table.rows_for(name):
        arrays = op_table.inputs(row, name, 11)  # a length of its own, so that other tests keep NumPy's kernels
        before = results_of(row, arrays)
        with monkeypatch.context() as patch:
            patch.setattr(hot, "HOT_CALLS", 0)
            assert results_of(row, arrays) == before, row.name


def test_a_busy_op_is_compiled_once_whatever_the_layout(monkeypatch):
    layouts, compile = [], native.Native.compile
    monkeypatch.setattr(native.Native, "compile", lambda self, key: layouts.append(key) or compile(self, key))
    data = np.random.default_rng(0).standard_normal((13, 13), np.float32)
    x = pt.asarray(data)
    for _ in range(100):
        pt.argmax(x, 1)
    assert layouts == []
    for _ in range(hot.HOT_CALLS // 2):
        pt.argmax(x, 1)
    for _ in range(2):
        assert pt.argmax(x, 1).tolist() == data.argmax(1).tolist()
        assert pt.argmax(x.mT, 1).tolist() == data.argmax(0).tolist()
    assert layouts == [()]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(255,), (3, 85), (85, 3), (4, 8, 8)])
def test_short_sums_keep_their_bits(shape, dtype, monkeypatch):
    rng = np.random.default_rng(0)
    data = (rng.standard_normal(shape) * 10.0 ** rng.integers(-9, 9, shape)).astype(dtype)

    def sums():
        calls = [(pt.sum, None), *[(op, axis) for op in (pt.sum, pt.cumulative_sum) for axis in (0, -1)]]
        return [op(x, axis).numpy().tobytes() for op, axis in calls for x in (data, np.full_like(data, -0.0))]

    before = sums()
    monkeypatch.setattr(hot, "HOT_CALLS", 0)
    assert sums() == before


def test_an_op_that_is_compiled_in_pieces_keeps_its_bits_and_its_checks(monkeypatch):
    x, labels = pt.asarray(np.random.default_rng(0).standard_normal((2, 9, 9), np.float32)), pt.asarray([range(9)] * 2)

    def results():
        found = [pt.nn.softmax(x, 1), pt.nn.log_softmax(x.mT), pt.nn.attention(x, x, x, causal=True)]
        found += [pt.nn.cross_entropy(x, labels), pt.grad(pt.nn.cross_entropy)(x, labels)]
        with pytest.raises(pt.errors.OutOfRange, match="index 9"):
            pt.nn.cross_entropy(x, labels + 1)
        return [each.numpy().tobytes() for each in [*found, pt.random.Generator(0).normal(19)]]

    before = results()
    monkeypatch.setattr(hot, "HOT_CALLS", 0)
    assert results() == before


def test_long_work_on_a_view_keeps_its_values_and_its_layout(monkeypatch):
    data = np.random.default_rng(0).standard_normal((2, 182, 182), np.float32)
    keys = [np.s_[0, :91, :91], np.s_[0, ::2, ::2], np.s_[1, ::-2, 91:], np.s_[1, 91:, ::-2]]

    def results(x):
        views = [*[x[key] for key in keys], x[keys[0]].T]
        return [a - b for a in views for b in views]

    layouts = [each.numpy().strides for each in results(pt.asarray(data))]
    monkeypatch.setattr(hot, "HOT_CALLS", 0)
    for actual, wanted, strides in zip(results(pt.asarray(data)), results(data), layouts, strict=True):
        assert (actual.numpy().tobytes(), actual.numpy().strides) == (wanted.tobytes(), strides)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: pt.take(x, pt.arange(25), axis=1),
        lambda x: pt.einsum("ab,ab->ba", x, x),
        lambda x: pt.einsum("ab,ab->ba", x.T, x.T),
        lambda x: pt.vjp(lambda x: pt.mean(x, axis=1), x)[1](x[:, 0] + 0)[0],
    ],
)
def test_a_sum_cannot_tell_whether_its_operand_was_compiled(op, monkeypatch):
    x = pt.asarray(np.random.default_rng(0).standard_normal((91, 97)))

    def results():
        y = op(x)
        return y.numpy().strides, [pt.sum(y, axis).numpy().tobytes() for axis in (None, 0, 1)]

    before = results()
    monkeypatch.setattr(hot, "HOT_CALLS", 0)
    assert results() == before

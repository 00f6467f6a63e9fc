"""Optimizers against NumPy. Each test that takes `stage` runs its step eagerly and compiled."""

import copy
from functools import partial

import numpy as np
import pytest

import plait as pt
from plait.base.errors import InvalidArgument

staged = pytest.mark.parametrize("stage", [lambda f: f, pt.function], ids=["eager", "compiled"])
START, GRADS = np.array([1.0, -2.0, 0.5]), np.random.default_rng(0).normal(size=(5, 3))


def sgd(lr, momentum=0.0, nesterov=False, weight_decay=0.0):
    w, velocity = START, 0
    for g in GRADS:
        g = g + weight_decay * w
        velocity = momentum * velocity + g
        w = w - lr * (g + momentum * velocity if nesterov else velocity)
    return w


def adam(lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.0):
    w, m, v = START, 0, 0
    for t, g in enumerate(GRADS, 1):
        m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g * g
        w = w * (1 - lr * weight_decay) - lr * m / (1 - betas[0] ** t) / (np.sqrt(v / (1 - betas[1] ** t)) + eps)
    return w


@pytest.mark.parametrize(
    ("make", "reference", "settings"),
    [
        (pt.optim.SGD, sgd, {}),
        (pt.optim.SGD, sgd, {"momentum": 0.9, "weight_decay": 0.1}),
        (pt.optim.SGD, sgd, {"momentum": 0.9, "nesterov": True}),
        (pt.optim.Adam, adam, {"betas": (0.0, 0.9), "eps": 0.1}),
        (pt.optim.AdamW, adam, {"weight_decay": 0.2}),
    ],
)
def test_steps_match_numpy_with_the_same_bits_eager_and_compiled(make, reference, settings):
    results = []
    for stage in (lambda f: f, pt.function):
        w = pt.Variable(START)
        step = stage(make(w, lr=0.1, **settings).update)
        for g in GRADS:
            step(g)
        results.append(w.numpy())
    np.testing.assert_allclose(results[0], reference(0.1, **settings), rtol=1e-12, strict=True)
    np.testing.assert_array_equal(*results)


class Tied(pt.nn.Module):
    def __init__(self):
        self.first = self.second = pt.Variable([3.0, 4.0])
        self.frozen, self.count, self.mask = pt.Variable([2.0, 2.0], trainable=False), pt.Variable(0), pt.ones(2)
        self.steps = [pt.nn.relu, pt.nn.Dropout(0)]

    def loss(self):
        return pt.sum(self.first * self.frozen * self.mask + self.second)


VIEWS = [lambda model: model, lambda model: model.parameters()]


@staged
@pytest.mark.parametrize("given", VIEWS)
@pytest.mark.parametrize("differentiated", VIEWS)
def test_a_module_or_its_parameters_will_do_and_tied_weights_move_once(stage, given, differentiated):
    model = Tied()
    optimizer = pt.optim.SGD(given(model), lr=0.5)
    stage(lambda: optimizer.update(pt.grad(lambda _: model.loss())(differentiated(model))))()
    assert [x.tolist() for x in (model.first, model.frozen, model.count)] == [[1.5, 2.5], [2, 2], 0]


def test_any_tree_will_do_and_none_skips_a_parameter():
    model, extra = Tied(), pt.Variable([1.0, 1.0])
    params = {"model": model.parameters(), "extra": (extra,)}
    optimizer = pt.optim.SGD(params, lr=0.5)
    optimizer.update(pt.grad(lambda _: model.loss() + pt.sum(extra))(params))
    optimizer.update({"extra": (np.ones(2),), "model": [None]})
    assert (model.first.tolist(), extra.tolist(), int(optimizer.step)) == ([1.5, 2.5], [0, 0], 2)


@staged
@pytest.mark.parametrize("bad", [[np.ones(2), np.ones(3)], [np.ones(2), np.ones(2, int)], [np.ones(2)], {"a": 1.0}])
def test_a_failed_update_changes_nothing(stage, bad):
    optimizer = pt.optim.Adam([pt.Variable([1.0, 2.0]), pt.Variable([3.0, 4.0])])
    before = [x.tolist() for x in pt.tree.leaves(optimizer)]
    with pytest.raises(InvalidArgument, match=r"test_optimizers.py:\d+: Adam.update"):
        stage(optimizer.update)(bad)
    assert [x.tolist() for x in pt.tree.leaves(optimizer)] == before


@staged
def test_changed_settings_take_effect(stage):
    w = pt.Variable(0.0)
    optimizer, rate = pt.optim.SGD(w, lr=1), pt.Variable(8.0)
    step = stage(lambda: optimizer.update(pt.ones(())))

    def move():
        w.assign(4.0)
        step()
        return 4 - float(w)

    assert move() == 1
    optimizer.lr *= 2
    assert move() == 2
    optimizer.lr = lambda step: step + 1
    assert (move(), move()) == (3, 4)
    optimizer.lr = rate
    assert move() == 8
    rate.assign(16.0)
    assert move() == 16
    optimizer.lr, optimizer.momentum = 1, 0.5
    assert (move(), move()) == (1, 1.5)
    optimizer.momentum, optimizer.weight_decay = 0, 0.5
    assert move() == 3
    w.trainable = False
    assert move() == 0


@staged
def test_a_new_rate_needs_no_new_trace(stage):
    w = pt.Variable(0.0)
    optimizer = pt.optim.SGD(w, lr=0)
    step = stage(lambda: optimizer.update(pt.ones(())))
    step()
    misses = pt.context().cache_stats()["misses"]
    for optimizer.lr in range(20):
        step()
    assert (float(w), pt.context().cache_stats()["misses"]) == (-190, misses)


def test_a_deep_copy_trains_apart():
    first = pt.optim.SGD(pt.Variable(0.0), lr=1)
    first.update(1.0)
    second = copy.deepcopy(first)
    second.lr = 10
    second.update(1.0)
    first.update(1.0)
    assert (float(first.params[0]), float(second.params[0])) == (-2, -11)


def test_half_parameters_have_float32_state_and_dead_averages_reach_zero():
    w = pt.Variable([1.0, 1.0], dtype=pt.float16)
    optimizer = pt.optim.Adam(w, lr=0.25)
    optimizer.update(pt.asarray([1e-4, 0.0], dtype=pt.float16))  # its square is zero in float16
    assert (w.dtype, w.tolist()) == (pt.float16, [0.75, 1])
    (mean,) = optimizer.state["mean"]
    mean.assign([1.2e-38, 1.0])
    optimizer.update(pt.zeros_like(w))
    assert (mean.dtype, float(mean[0])) == (pt.float32, 0)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda w: pt.optim.Adam([w, w.read()]), "plain tensor"),
        (lambda w: pt.optim.Adam([]), "no trainable"),
        (lambda w: pt.optim.Adam(pt.Variable(1j)), "complex"),
        (partial(pt.optim.Adam, lr=-1), "lr must"),
        (partial(pt.optim.Adam, lr="0.1"), "lr must"),
        (partial(pt.optim.Adam, betas=(0.9, 1)), "betas"),
        (partial(pt.optim.AdamW, weight_decay=float("nan")), "weight_decay"),
        (partial(pt.optim.SGD, nesterov=True), "needs a momentum"),
        (lambda w: pt.optim.SGD(w, lr=pt.ones(2)).update(1.0), "one number"),
        (lambda w: pt.optim.cosine_decay(1, 0), "steps must"),
        (lambda w: pt.optim.clip_by_global_norm(w, -1), "max_norm"),
    ],
)
def test_bad_settings_are_named(make, reason):
    with pytest.raises(InvalidArgument, match=reason):
        make(pt.Variable(1.0))


def test_schedules():
    cases = [
        (pt.optim.linear_decay(5, 4, final=1), [5, 4, 3, 2, 1, 1]),
        (pt.optim.cosine_decay(5, 3, final=1), [5, 4, 2, 1, 1, 1]),
        (pt.optim.exponential_decay(1, 2, 4), [1, 2, 4, 8, 16, 32]),
        (pt.optim.exponential_decay(1, 2, 4, staircase=True), [1, 1, 4, 4, 16, 16]),
        (pt.optim.warmup(4, 4), [1, 2, 3, 4, 4, 4]),
        (pt.optim.warmup(pt.optim.linear_decay(4, 2), 2), [2, 4, 4, 2, 0, 0]),
    ]
    compiled = pt.function(lambda steps: [schedule(steps) for schedule, _ in cases])(pt.arange(6))
    for (schedule, expected), rates in zip(cases, compiled, strict=True):
        np.testing.assert_allclose([float(schedule(step)) for step in range(6)], expected, rtol=1e-12)
        np.testing.assert_allclose(rates.numpy(), expected, rtol=1e-12)


@staged
def test_clipping(stage):
    clip = stage(lambda a, b: pt.optim.clip_by_global_norm({"a": a, "b": [b, None]}, 10))
    for size, expected in [(0, 0), (1, 1), (100, 2), (1e30, 2), (np.nan, np.nan)]:
        result = clip(pt.asarray([3.0 * size]), pt.asarray(-4.0 * size))
        np.testing.assert_allclose([result["a"].item(), result["b"][0].item()], [3 * expected, -4 * expected], 1e-6)
        assert result["a"].dtype is pt.float32


@staged
def test_a_modules_norm_is_that_of_its_parameters(stage):
    model = Tied()
    model.mask = None
    norm = stage(lambda: pt.optim.global_norm(pt.grad(lambda m: pt.sum(m.first * m.frozen + m.second))(model)))()
    assert float(norm) == pytest.approx(18**0.5)


class Shared(pt.nn.Module):
    def __init__(self):
        self.table, self.head = pt.nn.Embedding(1, 2), pt.nn.Linear(1, 2)
        self.head.weight, self.layers = self.table.weight, [pt.nn.Linear(1, 1, bias=False)] * 2


def sum_of(model):
    return sum(pt.sum(x) for x in model.parameters())


ROUTES = {
    "mapped": lambda model: pt.tree.map(lambda x: x * 1, pt.grad(sum_of)(model)),
    "compiled": pt.function(pt.grad(sum_of)),
    "accumulated": lambda model: pt.scan(
        lambda total, _: (pt.tree.map(lambda a, b: a + b / 2, total, pt.grad(sum_of)(model)), None),
        pt.tree.map(pt.zeros_like, model),
        length=2,
    )[0],
    "in a dict": lambda model: pt.tree.map(lambda x: x * 1, pt.grad(lambda _: sum_of(model))(vars(model))),
}


@staged
@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_a_tied_gradient_counts_once_however_it_came(stage, route):
    model = Shared()
    grads = stage(lambda: route(model))()
    assert float(pt.optim.global_norm(grads)) == pytest.approx(5**0.5)
    assert float(pt.optim.global_norm([grads, pt.tree.map(pt.negative, grads)])) == pytest.approx(10**0.5)
    for leaf in pt.tree.leaves(pt.optim.clip_by_global_norm(grads, 1.0)):
        np.testing.assert_allclose(leaf.numpy(), 5**-0.5, rtol=1e-6)


def test_a_copy_with_variables_of_its_own_is_not_tied():
    grads = pt.tree.map(lambda x: x * 1, pt.grad(sum_of)(pt.tree.map(pt.Variable, Shared())))
    assert float(pt.optim.global_norm(grads)) == pytest.approx(8**0.5)


def test_parameters_may_come_from_a_generator():
    w = pt.Variable(1.0)
    pt.optim.SGD((x for x in [w]), lr=0.5).update([pt.ones(())])
    assert float(w) == 0.5

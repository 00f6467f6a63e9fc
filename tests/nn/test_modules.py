"""Modules, their state, and their first weights."""

import numpy as np
import pytest

import plait as pt
from plait.base.errors import InvalidArgument

nn = pt.nn
staged = pytest.mark.parametrize("stage", [lambda f: f, pt.function], ids=["eager", "compiled"])


class Shared(nn.Module):
    def __init__(self):
        self.first = nn.Linear(2, 2)
        self.rest = {"again": self.first, "more": [nn.BatchNorm(2), nn.Dropout()]}
        self.width = 2


def test_shared_parts_are_listed_once_and_modes_reach_them_all():
    model = Shared()
    norm, dropout = model.rest["more"]
    assert list(map(id, model.parameters())) == list(map(id, [*model.first.parameters(), norm.scale, norm.bias]))
    assert model.modules() == [model, model.first, norm, dropout]
    assert not any(module.training for module in model.eval().modules())
    assert all(module.training for module in model.train().modules())


def test_a_module_inside_itself_is_refused_but_prints():
    model = Shared()
    model.first.parent = model
    assert "parent=..." in repr(model)
    for use in (model.parameters, model.eval):
        with pytest.raises(InvalidArgument, match="hold itself"):
            use()


def test_repr_shows_shapes_and_settings():
    assert repr(nn.Sequential(nn.Linear(2, 3, bias=False), nn.relu)) == (
        "Sequential(layers=[Linear(weight=float32[2, 3], bias=None), Apply(function=relu)])"
    )


def test_sequential_refuses_a_class_in_place_of_a_layer():
    with pytest.raises(pt.errors.InvalidArgument, match="Dropout is a class"):
        nn.Sequential(nn.relu, nn.Dropout)


def test_sequential_is_a_tree_of_variables_and_follows_edits_when_compiled():
    model, x = nn.Sequential(nn.Linear(2, 3), nn.relu), pt.asarray([[1.0, -2.0]])
    assert all(isinstance(leaf, pt.Variable) for leaf in pt.tree.leaves(model))
    compiled = pt.function(model)
    expected = np.maximum(x.numpy() @ model.layers[0].weight.numpy() + model.layers[0].bias.numpy(), 0)
    np.testing.assert_allclose(compiled(x).numpy(), expected, atol=1e-6)
    model.layers.append(pt.negative)
    np.testing.assert_allclose(compiled(x).numpy(), -expected, atol=1e-6)


@staged
def test_batch_norm_tracks_moments_in_training_and_uses_them_after(stage):
    x = np.random.default_rng(0).normal(3, 2, (4, 5, 2))
    norm = nn.BatchNorm(2, momentum=0.25, dtype=pt.float64)
    run = stage(lambda x: pt.grad(lambda m: (pt.sum(y := m(x)), y), has_aux=True)(norm)[1])
    np.testing.assert_allclose(run(x).numpy(), (x - x.mean((0, 1))) / np.sqrt(x.var((0, 1)) + 1e-5))
    norm.eval()
    mean, variance = 0.25 * x.mean((0, 1)), 0.75 + 0.25 * x.var((0, 1), ddof=1)
    np.testing.assert_allclose(run(x).numpy(), (x - mean) / np.sqrt(variance + 1e-5))
    np.testing.assert_allclose([norm.mean.numpy(), norm.variance.numpy()], [mean, variance])


def test_dropout_draws_anew_and_the_same_when_compiled():
    layer, x, runs = nn.Dropout(0.75), pt.ones(4000), []
    for run in (layer, pt.function(layer)):
        pt.random.seed(0)
        runs.append([run(x).numpy(), run(x).numpy()])
        layer.eval()
        assert run(x).tolist() == x.tolist()
        layer.train()
    np.testing.assert_array_equal(*runs)
    first, second = runs[0]
    assert set(first) == {0, 4}
    assert np.mean(first) == pytest.approx(1, abs=0.1)
    assert np.mean(first * second) == pytest.approx(1, abs=0.2)


def test_dropouts_gradient_has_its_mask_and_a_rate_of_one_gives_zeros():
    y, pullback = pt.vjp(lambda x: nn.dropout(x, generator=pt.random.Generator(1)), pt.ones(50))
    assert pullback(pt.ones(50))[0].tolist() == y.tolist()
    assert nn.dropout([1.0, np.inf], 1).tolist() == [0, 0]


def test_layers_pass_their_weights_and_settings_on():
    x, settings = pt.random.normal((2, 6, 5, 4)), {"stride": 2, "padding": 1, "dilation": 2, "groups": 2}
    flat, row = x[0], x[0, 0]
    conv1, conv2 = nn.Conv1d(4, 6, 3, **settings), nn.Conv2d(4, 6, (3, 2), **settings)
    gru, lstm, table, zeros = nn.GRUCell(4, 3), nn.LSTMCell(4, 3), nn.Embedding(5, 2), pt.zeros((5, 3))
    assert conv2.weight.shape == (3, 2, 2, 6)
    for actual, expected in [
        (conv1(flat), nn.conv1d(flat, conv1.weight, **settings) + conv1.bias),
        (conv2(x), nn.conv2d(x, conv2.weight, **settings) + conv2.bias),
        (nn.LayerNorm(4, eps=1)(x), nn.layer_norm(x, eps=1)),
        (nn.RMSNorm(4, eps=1)(x), nn.rms_norm(x, eps=1)),
        (gru(row), nn.gru_cell(row, zeros, *gru.parameters())),
        (lstm(row)[1], nn.lstm_cell(row, zeros, zeros, *lstm.parameters())[1]),
        (table([4, 0]), table.weight[[4, 0]]),
    ]:
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), atol=1e-6, strict=True)


def test_first_weights_have_the_stated_variance():
    pt.random.seed(0)
    shape, init = (3, 3, 10, 40), nn.init
    for weights, variance in [
        (init.glorot_uniform(shape, 2), 8 / 450),
        (init.glorot_normal(shape), 2 / 450),
        (init.he_uniform(shape), 2 / 90),
        (init.he_normal(shape), 2 / 90),
        (nn.Conv2d(10, 40, 3).weight, 1 / 270),
    ]:
        assert weights.shape == shape
        assert np.mean(weights.numpy() ** 2) == pytest.approx(variance, rel=0.08)


def test_orthogonal_weights():
    tall, wide = nn.init.orthogonal((2, 3, 4), gain=2).numpy().reshape(6, 4), nn.init.orthogonal((4, 6)).numpy()
    np.testing.assert_allclose([tall.T @ tall / 4, wide @ wide.T], [np.eye(4)] * 2, atol=1e-5)


def test_lanes_of_vmap_drop_different_elements():
    first, second = pt.vmap(nn.dropout)(pt.ones((2, 100))).tolist()
    assert first != second


def test_batch_norm_of_a_named_size_refuses_one_row_and_keeps_its_state():
    norm = nn.BatchNorm(1, momentum=1)
    compiled = pt.function(norm, signature=[pt.Spec(("n", 1), pt.float32)])
    compiled(pt.asarray([[1.0], [3.0]]))
    with pytest.raises(InvalidArgument, match="several values"):
        compiled(pt.asarray([[5.0]]))
    assert (norm.mean.item(), norm.variance.item()) == (2, 2)


def test_copies_without_variables_share_one_trace_and_their_settings_count():
    class Scaled(nn.Module):
        def __init__(self):
            self.inner, self.scale, self.offsets = nn.Linear(1, 1, bias=False), 2, [0]

    traces = []

    @pt.function
    def step(model):
        traces.append(None)
        return pt.tree.map(lambda x: x * model.scale + model.offsets[0], model)

    model = pt.tree.map(pt.ones_like, Scaled())
    for _ in range(3):
        model = step(model)
    assert (model.inner.weight.item(), len(traces)) == (8, 1)
    model.scale = 3
    assert step(model).inner.weight.item() == 24
    model.offsets[0] = 1
    assert step(model).inner.weight.item() == 25
    with pytest.raises(pt.errors.FailedPrecondition, match="module copy"):
        pt.function(lambda model: model.eval().inner.weight)(model)

"""Models that Keras exports, against TensorFlow's own answers."""

import numpy as np
import pytest

import plait as pt
from benchmarks import keras_models
from plait.formats.program import Code

tf, keras = pytest.importorskip("tensorflow"), pytest.importorskip("keras")
layers = keras.layers
pytestmark = pytest.mark.filterwarnings("ignore:::keras", "ignore:::tensorflow")


def assert_close(actual, expected, tolerance=1e-4):
    expected = np.asarray(tf.convert_to_tensor(expected))
    np.testing.assert_allclose(actual.numpy(), expected, tolerance, tolerance * np.abs(expected).max(), strict=True)


@pytest.fixture(scope="module", params=keras_models.NAMES)
def exported(request, tmp_path_factory):
    original, folder = keras_models.build(request.param, side=None), tmp_path_factory.mktemp("keras")
    original.export(str(folder), verbose=False)
    return request.param, original, pt.load(folder)


def test_answers_match_at_several_sizes_from_one_graph(exported, monkeypatch):
    name, original, model = exported
    assert model.outputs["output_0"].shape[0] == model.inputs["x"].shape[0]
    monkeypatch.delattr(Code, "trace")
    for batch, size in [(1, 64), (3, 45), (2, 96)]:
        x = keras_models.example(name, batch, size)
        expected = original(x).numpy()
        assert_close(model(x=x)["output_0"], expected)
    assert np.abs(expected[0] - expected[1]).max() > 0.005 * np.abs(expected).max(), "the input should matter"


def test_gradients_match_and_fine_tuning_learns(exported):
    name, original, model = exported
    x, labels = keras_models.example(name, 2, 32), np.array([1, 7])
    with tf.GradientTape() as tape:
        their_loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, original(x)))
    expected = tape.gradient(their_loss, original.trainable_weights)
    parameters = model.parameters()
    optimizer = pt.optim.SGD(parameters, lr=1e-3)

    @pt.function
    def step():
        loss, grads = pt.value_and_grad(lambda _: pt.nn.cross_entropy(model(x=x)["output_0"], labels))(parameters)
        optimizer.update(grads)
        return loss, grads

    loss, grads = step()
    assert_close(loss, their_loss)
    by_variable = dict(zip(map(id, parameters), grads, strict=True))
    assert len(by_variable) == len(expected)
    ours, theirs = zip(
        *[
            (by_variable[id(model.variables[weight.path])].numpy().ravel(), tf.convert_to_tensor(grad).numpy().ravel())
            for weight, grad in zip(original.trainable_weights, expected, strict=True)
        ],
        strict=True,
    )
    ours, theirs = np.concatenate(ours), np.concatenate(theirs)
    assert np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs)
    assert [float(step()[0]) for _ in range(3)][-1] < float(loss)


def test_dropout_exported_for_training_draws_what_tensorflow_draws(tmp_path):
    given = keras.Input((50,), name="x")
    keras.Model(given, layers.Dropout(0.5, seed=1)(given, training=True)).export(str(tmp_path), verbose=False)
    ours, theirs, x = pt.load(tmp_path), tf.saved_model.load(tmp_path), np.ones((2, 50), "float32")
    draws = [ours(x=x)["output_0"] for _ in range(2)]
    assert (draws[0] != draws[1]).numpy().any()
    for draw in draws:
        assert_close(draw, theirs.serve(x))


def on_sequences(x):
    masked = layers.Masking()(x)
    chain = [
        layers.Conv1D(4, 3, padding="causal", dilation_rate=2),
        layers.SeparableConv1D(4, 3, strides=2, padding="same"),
        layers.Conv1DTranspose(4, 3, strides=2),
        layers.MaxPooling1D(),
        layers.UpSampling1D(),
        layers.AveragePooling1D(3, 2, "same"),
        layers.ZeroPadding1D(),
        layers.Cropping1D(),
        layers.SimpleRNN(4, return_sequences=True, go_backwards=True),
        layers.GRU(4, reset_after=False, return_sequences=True),
        layers.Attention(use_scale=True),
        layers.AdditiveAttention(),
        layers.RMSNormalization(),
        layers.UnitNormalization(),
        layers.GlobalMaxPooling1D(),
        layers.RepeatVector(2),
    ]
    results = [layers.LSTM(3)(masked), layers.GlobalAveragePooling1D()(masked)]
    results += [layers.GroupQueryAttention(2, 4, 2)(x, x), layers.Dot(-1, normalize=True)([x, x])]
    for layer in chain:
        results.append(x := layer([x, x]) if "Attention" in type(layer).__name__ else layer(x))
    return results


def on_images(x):
    return [
        layer(x)
        for layer in [
            layers.Conv2D(4, 3, groups=2, dilation_rate=2),
            layers.SeparableConv2D(3, 3, depth_multiplier=2, dilation_rate=2, padding="same"),
            layers.Conv2DTranspose(3, 3, strides=2, padding="same"),
            layers.UpSampling2D(),
            layers.UpSampling2D(interpolation="bilinear"),
            layers.Resizing(5, 7),
            layers.CenterCrop(4, 4),
            layers.Cropping2D(1),
            layers.Rescaling(0.5, 1.0),
            layers.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 1]),
            layers.GroupNormalization(2),
            layers.PReLU(keras.initializers.Constant(0.25), shared_axes=[1, 2]),
            layers.ReLU(2.0, 0.1, 0.5),
            layers.Permute((3, 1, 2)),
            layers.Flatten(),
            layers.SpatialDropout2D(0.5),
            *map(
                layers.Activation,
                ["hard_silu", "hard_sigmoid", "mish", "selu", "silu", "celu", "softplus", "log_softmax", "gelu"],
            ),
        ]
    ]


def on_videos(x):
    return [
        layers.ConvLSTM2D(2, 3, return_sequences=True)(x),
        layers.TimeDistributed(layers.Conv2D(2, 3))(x),
        layers.MaxPooling3D()(layers.Conv3DTranspose(2, 2)(layers.Conv3D(2, 2)(x))),
    ]


@pytest.mark.parametrize(
    ("build", "shape"), [(on_sequences, (None, 4)), (on_images, (None, None, 4)), (on_videos, (4, 6, 6, 2))]
)
def test_the_usual_layers(tmp_path, build, shape, monkeypatch):
    keras.utils.set_random_seed(0)
    given = keras.Input(shape, name="x")
    original = keras.Model(given, build(given))
    keras_models.make_lifelike(original, None)
    original.export(str(tmp_path), verbose=False)
    model = pt.load(tmp_path)
    model.program()
    monkeypatch.delattr(Code, "trace")  # one graph must serve all sizes
    for batch, size in [(1, 9), (3, 12)]:
        x = np.random.default_rng(0).normal(size=(batch, *[n or size for n in shape])).astype("float32")
        x[0, -2:] = 0  # for the mask
        actual = model(x=x)
        for n, expected in enumerate(original(x)):
            assert_close(actual[f"output_{n}"], expected)

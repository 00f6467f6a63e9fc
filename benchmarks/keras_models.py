"""Times models exported from Keras in Plait beside TensorFlow. Run it as `python -m benchmarks.keras_models`.

Sequences have 128 tokens. The models have random weights, and are exported on the first run.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.serving import Inputs, compare
from benchmarks.worker import import_quietly

IMAGE_MODELS = {"resnet": "ResNet50", "mobilenet": "MobileNetV2"}
NAMES = [*IMAGE_MODELS, "recurrent", "attention"]
VOCABULARY = 1000


def example(name: str, batch: int, size: int | None = None) -> np.ndarray:
    """`size` is the side of an image, or the length of a sequence."""
    rng = np.random.default_rng([batch, size or 0])
    if name in IMAGE_MODELS:
        return rng.standard_normal((batch, size or 224, size or 224, 3), np.float32)
    return rng.integers(0, VOCABULARY, (batch, size or 128), np.int32)


def build(name: str, side: int | None = 224) -> Any:
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    if name in IMAGE_MODELS:
        given = keras.Input((side, side, 3), name="x")
        application = getattr(keras.applications, IMAGE_MODELS[name])
        x = application(include_top=False, weights=None, input_shape=(side, side, 3), pooling="avg", input_tensor=given)
        x = x.output
    else:
        given = keras.Input((None,), dtype="int32", name="x")
        x = layers.Embedding(VOCABULARY, 256, embeddings_initializer=keras.initializers.RandomNormal(0, 1))(given)
    if name == "recurrent":
        x = layers.GRU(128)(layers.Bidirectional(layers.LSTM(128, return_sequences=True))(x))
    if name == "attention":
        for _ in range(4):
            x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 64)(x, x, use_causal_mask=True))
            x = layers.LayerNormalization()(x + layers.Dense(256)(layers.Dense(1024, activation="gelu")(x)))
        x = layers.GlobalAveragePooling1D()(x)
    model = keras.Model(given, layers.Dense(1000 if name in IMAGE_MODELS else 10)(x))
    make_lifelike(model, example(name, 4, side or 64))
    return model


def make_lifelike(model: Any, x: Any) -> None:
    """Fresh biases and statistics are zeros and ones, which hide mistakes, and let a deep model's signal die out."""
    rng = np.random.default_rng(0)
    ranges = {"bias": (-0.2, 0.2), "beta": (0.0, 1.0), "gamma": (0.3, 0.7)}
    for weight in model.weights:
        if weight.name in ranges:
            weight.assign(rng.uniform(*ranges[weight.name], weight.shape))
    if norms := [layer for layer in model.layers if hasattr(layer, "moving_variance")]:
        for layer in norms:
            layer.momentum = 0.0
        model(x, training=True)


def model_file(name: str, folder: Path) -> Path:
    if not ((path := folder / f"keras-{name}") / "saved_model.pb").exists():
        import_quietly("tensorflow")
        build(name).export(str(path), verbose=False)
    return path


def tensorflow(path: Path, threads: int, xla: bool = False) -> Callable[[Inputs], np.ndarray]:
    tf = import_quietly("tensorflow")
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    loaded = tf.saved_model.load(str(path))
    serve = tf.function(loaded.serve, jit_compile=True) if xla else loaded.serve
    return lambda given, loaded=loaded: serve(given["x"]).numpy()  # the function needs its variables kept alive


if __name__ == "__main__":
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    peers = {"TensorFlow": tensorflow, "its XLA": partial(tensorflow, xla=True)}
    compare(__doc__, NAMES, peers, model_file, lambda name, batch: {"x": example(name, batch)})

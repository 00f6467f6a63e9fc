"""Times models exported from Keras in Plait beside TensorFlow. Run it as `python -m benchmarks.keras_models`.

Each measurement has a process of its own. The models have random weights, and are exported on the first run.
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.models import Inputs, alone, measure, plait, warm_up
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


def export(name: str, folder: Path) -> None:
    import_quietly("tensorflow")
    build(name).export(str(folder), verbose=False)


def tensorflow(path: Path, threads: int, xla: bool = False) -> Callable[[Inputs], np.ndarray]:
    tf = import_quietly("tensorflow")
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    loaded = tf.saved_model.load(str(path))
    serve = tf.function(loaded.serve, jit_compile=True) if xla else loaded.serve
    return lambda given, loaded=loaded: serve(given["x"]).numpy()  # the function needs its variables kept alive


RUNTIMES = [plait, tensorflow, partial(tensorflow, xla=True)]


def main() -> None:
    from plait.devices.cpu.threads import thread_count

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--seconds", type=float, default=3, help="for how long to repeat each inference")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), f"plait-models-{os.getuid()}"))
    args, threads, ratios = parser.parse_args(), thread_count(), {}
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    print(f"{threads} threads; sequences have 128 tokens. Each triple is Plait, TensorFlow's graph, then its XLA.")
    print(f"{'model':<10}{'batch':>6}{'inference, ms':>27}{'speed':>8}{'peak, MiB':>18}{'first answer, s':>21}")
    caches = tempfile.TemporaryDirectory()
    for name in args.models:
        if not ((path := args.folder / f"keras-{name}") / "saved_model.pb").exists():
            alone(export, name, path)
        warm_up(path, {"x": example(name, 1)}, threads, Path(caches.name, name))
        for batch in args.batches:
            job = path, {"x": example(name, batch)}, threads, args.seconds
            ours, *theirs = results = [alone(measure, runtime, *job) for runtime in RUNTIMES]
            if not np.abs(ours.sample - theirs[0].sample).max() <= 1e-4 * max(1, np.abs(theirs[0].sample).max()):
                sys.exit(f"error: Plait and TensorFlow give different answers for {name}")
            ratios.setdefault(batch, []).append(speed := min(each.inference for each in theirs) / ours.inference)
            times, peaks, starts = (
                "".join(format(getattr(each, field), form) for each in results)
                for field, form in (("inference", "9.2f"), ("memory", "6.0f"), ("start", "7.2f"))
            )
            print(f"{name:<10}{batch:>6}{times}{speed:>7.2f}x{peaks}{starts}", flush=True)
    caches.cleanup()
    for batch, speeds in ratios.items():
        mean = statistics.geometric_mean(speeds)
        print(f"At batch {batch}, Plait is {mean:.2f} times as fast as the better of the two (the goal is 1.5).")


if __name__ == "__main__":
    main()

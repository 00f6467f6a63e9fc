"""TensorFlow, on the CPU only. The modes are "eager", "graph" and "xla"."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from benchmarks.workloads import LEARNING_RATE, Case, leaves, map_arrays


def scope(device: str) -> AbstractContextManager[None]:
    tf.config.set_visible_devices([], "GPU")
    return nullcontext()


def wait(result: Any) -> None:
    """Calls on the CPU are synchronous."""


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.numpy()


def prepare(case: Case, mode: str, device: str) -> Callable[[], Any]:
    stage = (lambda f: f) if mode == "eager" else partial(tf.function, jit_compile=mode == "xla", autograph=False)
    program = case.bind(globals())
    if not case.is_training:
        function = repeated(program, case.repeats) if case.repeats else program
        return partial(stage(function), *map_arrays(tf.constant, case.inputs))

    params = map_arrays(tf.Variable, case.params)
    weights = leaves(params)
    update = adam(weights)
    batches = cycle(map_arrays(tf.constant, case.batches))

    @stage
    def step(x: Tensor, y: Tensor) -> Tensor:
        with tf.GradientTape() as tape:
            loss = program(params, x, y)
        update(tape.gradient(loss, weights))
        return loss

    return lambda: step(*next(batches))


def adam(weights: list[tf.Variable]) -> Callable[[list[Tensor]], None]:
    """Adam as one fused op for each weight; Keras's optimizer takes a dozen."""
    moments = [(tf.Variable(tf.zeros_like(w)), tf.Variable(tf.zeros_like(w))) for w in weights]
    count = tf.Variable(0.0)
    rates = {name: tf.constant(value) for name, value in {"lr": LEARNING_RATE, "beta1": 0.9, "beta2": 0.999}.items()}

    def update(grads: list[Tensor]) -> None:
        steps = count.assign_add(1.0)
        powers = {"beta1_power": rates["beta1"] ** steps, "beta2_power": rates["beta2"] ** steps}
        epsilon = 1e-8 * tf.sqrt(1 - powers["beta2_power"])  # this op adds it before correcting the bias, not after
        for w, (m, v), grad in zip(weights, moments, grads, strict=True):
            tf.raw_ops.ResourceApplyAdam(
                var=w.handle,
                m=m.handle,
                v=v.handle,
                grad=tf.convert_to_tensor(grad),
                epsilon=epsilon,
                **rates,
                **powers,
            )

    return update


def repeated(body: Callable[..., Tensor], times: int) -> Callable[..., Tensor]:
    def loop(state: Tensor, *constants: Tensor) -> Tensor:
        return tf.while_loop(lambda i, _: i < times, lambda i, state: (i + 1, body(state, *constants)), (0, state))[1]

    return loop


def add(a: Tensor, b: Tensor) -> Tensor:
    return tf.add(a, b)


def elementwise(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return tf.tanh(a * b + c) * 0.5 + tf.exp(-(a * a)) * tf.nn.relu(b)


def softmax(x: Tensor) -> Tensor:
    return tf.nn.softmax(x, axis=-1)


def layer_norm(x: Tensor, norm: Any) -> Tensor:
    mean, variance = tf.nn.moments(x, axes=[1], keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 1e-5) * norm["scale"] + norm["bias"]


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return tf.matmul(a, b)


def nearest(points: Tensor, centres: Tensor) -> Tensor:
    return tf.reduce_min(tf.reduce_sum(tf.math.squared_difference(points[:, None], centres[None]), -1), -1)


def linear(x: Tensor, layer: Any) -> Tensor:
    return tf.nn.bias_add(tf.matmul(x, layer["w"]), layer["b"])


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def mlp_loss(params: Any, x: Tensor, y: Tensor) -> Tensor:
    for layer in params[:-1]:
        x = tf.nn.relu(linear(x, layer))
    return cross_entropy(linear(x, params[-1]), y)


def transformer_loss(params: Any, tokens: Tensor, targets: Tensor, heads: int) -> Tensor:
    batch, time = tokens.shape
    future = tf.constant(np.triu(np.full((time, time), -1e30, np.float32), 1))
    x = tf.reshape(tf.gather(params["tokens"], tokens) + params["positions"], (batch * time, -1))
    for block in params["blocks"]:
        qkv = tf.reshape(linear(layer_norm(x, block["attention_norm"]), block["qkv"]), (batch, time, 3, heads, -1))
        q, k, v = tf.unstack(tf.transpose(qkv, (2, 0, 3, 1, 4)))
        mixed = tf.nn.softmax(tf.matmul(q / math.sqrt(q.shape[-1]), k, transpose_b=True) + future) @ v
        x = x + linear(tf.reshape(tf.transpose(mixed, (0, 2, 1, 3)), x.shape), block["out"])
        x = x + linear(tf.nn.gelu(linear(layer_norm(x, block["mlp_norm"]), block["up"])), block["down"])
    return cross_entropy(linear(layer_norm(x, params["norm"]), params["head"]), tf.reshape(targets, (-1,)))


def cnn_loss(params: Any, x: Tensor, y: Tensor) -> Tensor:
    for layer in params["convolutions"]:
        x = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, layer["w"], 1, "SAME"), layer["b"]))
        x = tf.nn.max_pool2d(x, 2, 2, "VALID")
    return cross_entropy(linear(tf.reshape(x, (x.shape[0], -1)), params["head"]), y)


def diffuse(u: Tensor) -> Tensor:
    p = tf.pad(u, ((1, 1), (1, 1)))
    return u + 0.2 * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u)


def per_example_grads(params: Any, x: Tensor, y: Tensor) -> Any:
    def grads(example: tuple[Tensor, Tensor]) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(params)
            loss = mlp_loss(params, *example)
        return tape.gradient(loss, params)

    return tf.vectorized_map(grads, (x[:, None], y[:, None]))


def total(x: Tensor, axis: int) -> Tensor:
    return tf.reduce_sum(x, axis)


def greatest(x: Tensor, axis: int) -> Tensor:
    return tf.reduce_max(x, axis)


def standardize(x: Tensor) -> Tensor:
    mean, variance = tf.nn.moments(x, axes=[0])
    return (x - mean) / tf.sqrt(variance)


def add_transposed(a: Tensor, b: Tensor) -> Tensor:
    return a + tf.transpose(b)


def haar(x: Tensor) -> Tensor:
    return (x[::2, ::2] - x[::2, 1::2] - x[1::2, ::2] + x[1::2, 1::2]) / 2


def gram(a: Tensor, b: Tensor) -> Tensor:
    return tf.matmul(a, b, transpose_a=True)


def apply(a: Tensor, x: Tensor) -> Tensor:
    return tf.linalg.matvec(a, x)


def gravity(places: Tensor, masses: Tensor) -> Tensor:
    gaps = places[None] - places[:, None]
    squares = tf.reduce_sum(gaps * gaps, -1) + 0.01
    return tf.reduce_sum(gaps * (masses / (squares * tf.sqrt(squares)))[..., None], 1)


def infer(x: Tensor, params: Any) -> Tensor:
    for layer in params:
        x = tf.nn.relu(linear(x, layer))
    return tf.cast(x, tf.float32)


def bucket(keys: Tensor) -> Tensor:
    for _ in range(2):
        keys = (keys ^ tf.bitwise.right_shift(keys, 16)) * 0x45D9F3B
    return (keys ^ tf.bitwise.right_shift(keys, 16)) % 1009


def gradient(loss: Callable[[Any], Tensor], at: Any) -> Any:
    with tf.GradientTape() as tape:
        tape.watch(at)
        value = loss(at)
    return tape.gradient(value, at)


def embedding_grad(vectors: Tensor, ids: Tensor) -> Tensor:
    slices = gradient(lambda table: tf.reduce_sum(tf.tanh(tf.reduce_mean(tf.gather(table, ids), 1))), vectors)
    return tf.convert_to_tensor(slices)


def attend(q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None = None) -> Tensor:
    seen = tf.range(k.shape[-2]) <= tf.range(q.shape[-2])[:, None] if seen is None else seen
    return tf.nn.softmax(tf.where(seen, tf.matmul(q / math.sqrt(q.shape[-1]), k, transpose_b=True), -1e30)) @ v


def attention_grads(*qkv: Tensor) -> Any:
    return gradient(lambda qkv: tf.reduce_sum(tf.square(attend(*qkv))), qkv)


def depthwise(x: Tensor, w: Tensor) -> Tensor:
    return tf.nn.relu(tf.nn.depthwise_conv2d(x, tf.reshape(w, (3, 3, -1, 1)), (1, 1, 1, 1), "SAME"))


def lstm(xs: Tensor, w: Tensor, u: Tensor, bias: Tensor) -> Tensor:
    def step(state: Any, x: Tensor) -> Any:
        gates = tf.matmul(x, w, transpose_b=True) + tf.matmul(state[0], u, transpose_b=True) + bias
        admit, forget, candidate, output = tf.split(gates, 4, -1)
        c = tf.sigmoid(forget) * state[1] + tf.sigmoid(admit) * tf.tanh(candidate)
        return tf.sigmoid(output) * tf.tanh(c), c

    return tf.scan(step, xs, (tf.zeros_like(xs[0]), tf.zeros_like(xs[0])))[0]


def k_means(centres: Tensor, points: Tensor) -> Tensor:
    closest = tf.argmin(tf.reduce_sum(centres * centres, 1) - 2 * tf.matmul(points, centres, transpose_b=True), 1)
    return tf.math.unsorted_segment_mean(points, closest, centres.shape[0])


def highest_price(prices: Tensor, steps: int) -> Tensor:
    def step(state: Any) -> Any:
        prices = state[0] * tf.exp(0.001 + 0.03 * tf.random.normal(state[0].shape))
        return prices, tf.maximum(state[1], prices)

    return tf.reduce_mean(repeated(step, steps)((prices, prices))[1])


def hessian_vector(x: Tensor, y: Tensor, params: Any, direction: Any) -> Any:
    def loss(params: Any) -> Tensor:
        return tf.reduce_mean(tf.square(linear(tf.tanh(linear(x, params[0])), params[1]) - y))

    def slope(params: Any) -> Tensor:
        pairs = zip(leaves(gradient(loss, params)), leaves(direction), strict=True)
        return tf.add_n([tf.reduce_sum(grad * step) for grad, step in pairs])

    return gradient(slope, params)


def decode(state: Any, params: Any) -> Any:
    token, position, old_caches = state
    x, (heads, context, _), caches = tf.gather(params["tokens"], token), old_caches[0][0].shape, []
    places = tf.stack([tf.range(heads), tf.tile(position, [heads])], 1)
    for block, cache in zip(params["blocks"], old_caches, strict=True):
        q, *new = tf.unstack(tf.reshape(linear(layer_norm(x, block["attention_norm"]), block["qkv"]), (3, heads, -1)))
        caches.append([tf.tensor_scatter_nd_update(old, places, row) for old, row in zip(cache, new, strict=True)])
        mixed = attend(q[:, None], *caches[-1], tf.range(context) <= position)
        x = x + linear(tf.reshape(mixed, x.shape), block["out"])
        x = x + linear(tf.nn.gelu(linear(layer_norm(x, block["mlp_norm"]), block["up"])), block["down"])
    return tf.argmax(linear(x, params["head"]), -1, tf.int32), position + 1, caches


def deep_and_thin(x: Tensor, layers: Any) -> Tensor:
    for layer in layers:
        h = tf.tanh(linear(x, layer))
        x = x + 0.1 * (h - tf.reduce_mean(h, -1, keepdims=True))
    return x

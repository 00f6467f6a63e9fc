"""JAX. The one mode is "compiled"."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from benchmarks.workloads import LEARNING_RATE, Case, leaves, map_arrays


@contextmanager
def scope(device: str) -> Iterator[None]:
    jax.config.update("jax_platforms", "cuda" if device == "gpu" else "cpu")
    with jax.default_matmul_precision("highest" if device == "gpu" else None):
        yield


def wait(result: Any) -> None:
    jax.block_until_ready(result)


def to_numpy(tensor: Array) -> np.ndarray:
    return np.asarray(tensor)


def prepare(case: Case, mode: str, device: str) -> Callable[[], Any]:
    # Training steps gain from being queued while the last one runs. Other calls are quicker on the caller's thread.
    jax.config.update("jax_cpu_enable_async_dispatch", case.is_training)
    jax.config.update("jax_enable_x64", any(array.dtype == np.float64 for array in leaves(case.inputs)))
    program = case.bind(globals())
    if not case.is_training:
        function = repeated(program, case.repeats) if case.repeats else program
        return partial(jax.jit(function), *map_arrays(jax.device_put, case.inputs))

    optimizer = optax.adam(LEARNING_RATE)
    params = map_arrays(jnp.array, case.params)
    # Flat state spares each call a walk over the tree.
    state, structure = jax.tree.flatten((params, optimizer.init(params)))
    batches = cycle(map_arrays(jax.device_put, case.batches))

    @partial(jax.jit, donate_argnums=0)
    def update(state: list[Array], x: Array, y: Array) -> tuple[list[Array], Array]:
        params, moments = jax.tree.unflatten(structure, state)
        loss, grads = jax.value_and_grad(program)(params, x, y)
        updates, moments = optimizer.update(grads, moments)
        return jax.tree.leaves((optax.apply_updates(params, updates), moments)), loss

    def step() -> Array:
        nonlocal state
        state, loss = update(state, *next(batches))
        return loss

    return step


def repeated(body: Callable[..., Array], times: int) -> Callable[..., Array]:
    return lambda start, *constants: jax.lax.fori_loop(0, times, lambda _, state: body(state, *constants), start)


def add(a: Array, b: Array) -> Array:
    return a + b


def elementwise(a: Array, b: Array, c: Array) -> Array:
    return jnp.tanh(a * b + c) * 0.5 + jnp.exp(-(a * a)) * jax.nn.relu(b)


def softmax(x: Array) -> Array:
    return jax.nn.softmax(x, axis=-1)


def layer_norm(x: Array, norm: Any) -> Array:
    return jax.nn.standardize(x, axis=-1, epsilon=1e-5) * norm["scale"] + norm["bias"]


def matmul(a: Array, b: Array) -> Array:
    return a @ b


def nearest(points: Array, centres: Array) -> Array:
    return jnp.square(points[:, None, :] - centres[None, :, :]).sum(-1).min(-1)


def linear(x: Array, layer: Any) -> Array:
    return x @ layer["w"] + layer["b"]


def cross_entropy(logits: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def mlp_loss(params: Any, x: Array, y: Array) -> Array:
    for layer in params[:-1]:
        x = jax.nn.relu(linear(x, layer))
    return cross_entropy(linear(x, params[-1]), y)


def transformer_loss(params: Any, tokens: Array, targets: Array, heads: int) -> Array:
    batch, time = tokens.shape
    x = (params["tokens"][tokens] + params["positions"]).reshape(batch * time, -1)
    for block in params["blocks"]:
        qkv = linear(layer_norm(x, block["attention_norm"]), block["qkv"]).reshape(batch, time, 3, heads, -1)
        mixed = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
        x = x + linear(mixed.reshape(x.shape), block["out"])
        hidden = jax.nn.gelu(linear(layer_norm(x, block["mlp_norm"]), block["up"]), approximate=False)
        x = x + linear(hidden, block["down"])
    return cross_entropy(linear(layer_norm(x, params["norm"]), params["head"]), targets.ravel())


def cnn_loss(params: Any, x: Array, y: Array) -> Array:
    for layer in params["convolutions"]:
        x = jax.lax.conv_general_dilated(x, layer["w"], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        batch, height, width, channels = x.shape
        # Pooling by a reshape has a much faster gradient than reduce_window has.
        x = jax.nn.relu(x + layer["b"]).reshape(batch, height // 2, 2, width // 2, 2, channels).max((2, 4))
    return cross_entropy(linear(x.reshape(len(x), -1), params["head"]), y)


def diffuse(u: Array) -> Array:
    p = jnp.pad(u, 1)
    return u + 0.2 * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u)


def per_example_grads(params: Any, x: Array, y: Array) -> Any:
    return jax.vmap(jax.grad(mlp_loss), in_axes=(None, 0, 0))(params, x[:, None], y[:, None])


def total(x: Array, axis: int) -> Array:
    return x.sum(axis)


def greatest(x: Array, axis: int) -> Array:
    return x.max(axis)


def standardize(x: Array) -> Array:
    return (x - x.mean(0)) / x.std(0)


def add_transposed(a: Array, b: Array) -> Array:
    return a + b.T


def haar(x: Array) -> Array:
    return (x[::2, ::2] - x[::2, 1::2] - x[1::2, ::2] + x[1::2, 1::2]) / 2


def gram(a: Array, b: Array) -> Array:
    return a.T @ b


apply = matmul


def gravity(places: Array, masses: Array) -> Array:
    gaps = places[None] - places[:, None]
    squares = (gaps * gaps).sum(-1) + 0.01
    return (gaps * (masses / (squares * jnp.sqrt(squares)))[..., None]).sum(1)


def infer(x: Array, params: Any) -> Array:
    for layer in params:
        x = jax.nn.relu(linear(x, layer))
    return x.astype(jnp.float32)


def bucket(keys: Array) -> Array:
    for _ in range(2):
        keys = (keys ^ keys >> 16) * 0x45D9F3B
    return (keys ^ keys >> 16) % 1009


def embedding_grad(vectors: Array, ids: Array) -> Array:
    return jax.grad(lambda table: jnp.tanh(table[ids].mean(1)).sum())(vectors)


def attend(*qkv: Array) -> Array:
    return jax.nn.dot_product_attention(*[x.swapaxes(1, 2) for x in qkv], is_causal=True).swapaxes(1, 2)


def attention_grads(*qkv: Array) -> Any:
    return jax.grad(lambda qkv: jnp.square(attend(*qkv)).sum())(qkv)


def depthwise(x: Array, w: Array) -> Array:
    layout = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": x.shape[-1]}
    return jax.nn.relu(jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", **layout))


def lstm(xs: Array, w: Array, u: Array, bias: Array) -> Array:
    def step(state: Any, x: Array) -> Any:
        admit, forget, candidate, output = jnp.split(x @ w.T + state[0] @ u.T + bias, 4, -1)
        c = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
        h = jax.nn.sigmoid(output) * jnp.tanh(c)
        return (h, c), h

    return jax.lax.scan(step, (jnp.zeros_like(xs[0]), jnp.zeros_like(xs[0])), xs)[1]


def k_means(centres: Array, points: Array) -> Array:
    members = jax.nn.one_hot(((centres * centres).sum(1) - 2 * (points @ centres.T)).argmin(1), len(centres))
    return members.T @ points / members.sum(0)[:, None]


def highest_price(prices: Array, steps: int) -> Array:
    def step(state: Any, key: Array) -> Any:
        prices = state[0] * jnp.exp(0.001 + 0.03 * jax.random.normal(key, state[0].shape))
        return (prices, jnp.maximum(state[1], prices)), None

    return jax.lax.scan(step, (prices, prices), jax.random.split(jax.random.key(0), steps))[0][1].mean()


def hessian_vector(x: Array, y: Array, params: Any, direction: Any) -> Any:
    def loss(params: Any) -> Array:
        return jnp.square(linear(jnp.tanh(linear(x, params[0])), params[1]) - y).mean()

    return jax.jvp(jax.grad(loss), (params,), (direction,))[1]


def decode(state: Any, params: Any) -> Any:
    token, position, old_caches = state
    x, (heads, context, width), caches = params["tokens"][token], old_caches[0][0].shape, []
    for block, cache in zip(params["blocks"], old_caches, strict=True):
        q, *new = linear(layer_norm(x, block["attention_norm"]), block["qkv"]).reshape(3, heads, 1, -1)
        keys, values = (jax.lax.dynamic_update_slice_in_dim(*pair, position[0], 1) for pair in zip(cache, new))  # noqa: B905
        caches.append([keys, values])
        mixed = jax.nn.softmax(q @ keys.mT * width**-0.5, where=jnp.arange(context) <= position) @ values
        x = x + linear(mixed.reshape(x.shape), block["out"])
        hidden = jax.nn.gelu(linear(layer_norm(x, block["mlp_norm"]), block["up"]), approximate=False)
        x = x + linear(hidden, block["down"])
    return linear(x, params["head"]).argmax(-1), position + 1, caches


def deep_and_thin(x: Array, layers: Any) -> Array:
    for layer in layers:
        h = jnp.tanh(linear(x, layer))
        x = x + 0.1 * (h - h.mean(-1, keepdims=True))
    return x

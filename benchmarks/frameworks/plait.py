"""Plait. The modes are "eager" and "compiled"."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

import plait as pt
from benchmarks.workloads import LEARNING_RATE, Case, map_arrays

Tensor = pt.Tensor


def scope(device: str) -> AbstractContextManager[Any]:
    return pt.device("GPU:0") if device == "gpu" else nullcontext()


def wait(result: Any) -> None:
    pt.context().wait()


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.numpy()


def prepare(case: Case, mode: str, device: str) -> Callable[[], Any]:
    stage = pt.function if mode == "compiled" else lambda function: function
    program = case.bind(globals())
    if not case.is_training:
        function = repeated(program, case.repeats) if case.repeats else program
        return partial(stage(function), *map_arrays(pt.asarray, case.inputs))

    params = map_arrays(lambda array: pt.Variable(pt.asarray(array)), case.params)
    optimizer = pt.optim.Adam(params, lr=LEARNING_RATE)
    batches = cycle(map_arrays(pt.asarray, case.batches))

    @stage
    def step(x: Tensor, y: Tensor) -> Tensor:
        loss, grads = pt.value_and_grad(program)(params, x, y)
        optimizer.update(grads)
        return loss

    return lambda: step(*next(batches))


def repeated(body: Callable[..., Tensor], times: int) -> Callable[..., Tensor]:
    def loop(start: Tensor, *constants: Tensor) -> Tensor:
        return pt.scan(lambda state, _: (body(state, *constants), None), start, None, length=times)[0]

    return loop


def add(a: Tensor, b: Tensor) -> Tensor:
    return a + b


def elementwise(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return pt.tanh(a * b + c) * 0.5 + pt.exp(-(a * a)) * pt.nn.relu(b)


def softmax(x: Tensor) -> Tensor:
    return pt.nn.softmax(x, axis=-1)


def layer_norm(x: Tensor, norm: Any) -> Tensor:
    return pt.nn.layer_norm(x, norm["scale"], norm["bias"])


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def nearest(points: Tensor, centres: Tensor) -> Tensor:
    return pt.min(pt.sum(pt.square(points[:, None, :] - centres[None, :, :]), axis=-1), axis=-1)


def linear(x: Tensor, layer: Any) -> Tensor:
    return x @ layer["w"] + layer["b"]


def mlp_loss(params: Any, x: Tensor, y: Tensor) -> Tensor:
    for layer in params[:-1]:
        x = pt.nn.relu(linear(x, layer))
    return pt.nn.cross_entropy(linear(x, params[-1]), y)


def transformer_loss(params: Any, tokens: Tensor, targets: Tensor, heads: int) -> Tensor:
    batch, time = tokens.shape
    x = params["tokens"][tokens] + params["positions"]
    for block in params["blocks"]:
        qkv = linear(layer_norm(x, block["attention_norm"]), block["qkv"])
        qkv = pt.permute_dims(pt.reshape(qkv, (batch, time, 3, heads, -1)), (2, 0, 3, 1, 4))
        mixed = pt.nn.attention(qkv[0], qkv[1], qkv[2], causal=True)
        x = x + linear(pt.reshape(pt.permute_dims(mixed, (0, 2, 1, 3)), x.shape), block["out"])
        x = x + linear(pt.nn.gelu(linear(layer_norm(x, block["mlp_norm"]), block["up"])), block["down"])
    logits = linear(layer_norm(x, params["norm"]), params["head"])
    return pt.nn.cross_entropy(pt.reshape(logits, (batch * time, -1)), pt.reshape(targets, (-1,)))


def cnn_loss(params: Any, x: Tensor, y: Tensor) -> Tensor:
    for layer in params["convolutions"]:
        x = pt.nn.max_pool2d(pt.nn.relu(pt.nn.conv2d(x, layer["w"], padding="same") + layer["b"]), 2)
    return pt.nn.cross_entropy(linear(pt.reshape(x, (x.shape[0], -1)), params["head"]), y)


def diffuse(u: Tensor) -> Tensor:
    p = pt.pad(u, ((1, 1), (1, 1)))
    return u + 0.2 * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u)


def per_example_grads(params: Any, x: Tensor, y: Tensor) -> Any:
    return pt.vmap(lambda row, label: pt.grad(mlp_loss)(params, row[None], label[None]))(x, y)


def total(x: Tensor, axis: int) -> Tensor:
    return pt.sum(x, axis)


def greatest(x: Tensor, axis: int) -> Tensor:
    return pt.max(x, axis)


def standardize(x: Tensor) -> Tensor:
    return (x - pt.mean(x, 0)) / pt.std(x, 0)


def add_transposed(a: Tensor, b: Tensor) -> Tensor:
    return a + b.T


def haar(x: Tensor) -> Tensor:
    return (x[::2, ::2] - x[::2, 1::2] - x[1::2, ::2] + x[1::2, 1::2]) / 2


def gram(a: Tensor, b: Tensor) -> Tensor:
    return a.T @ b


apply = matmul


def gravity(places: Tensor, masses: Tensor) -> Tensor:
    gaps = places[None] - places[:, None]
    squares = pt.sum(gaps * gaps, -1) + 0.01
    return pt.sum(gaps * (masses / (squares * pt.sqrt(squares)))[..., None], 1)


def infer(x: Tensor, params: Any) -> Tensor:
    for layer in params:
        x = pt.nn.relu(linear(x, layer))
    return x.astype(pt.float32)


def bucket(keys: Tensor) -> Tensor:
    for _ in range(2):
        keys = (keys ^ keys >> 16) * 0x45D9F3B
    return (keys ^ keys >> 16) % 1009


def embedding_grad(vectors: Tensor, ids: Tensor) -> Tensor:
    return pt.grad(lambda table: pt.sum(pt.tanh(pt.mean(pt.nn.embedding(ids, table), 1))))(vectors)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return pt.nn.attention(q, k, v, causal=True)


def attention_grads(*qkv: Tensor) -> Any:
    return pt.grad(lambda qkv: pt.sum(pt.square(attend(*qkv))))(qkv)


def depthwise(x: Tensor, w: Tensor) -> Tensor:
    return pt.nn.relu(pt.nn.conv2d(x, w, groups=x.shape[-1]))


def lstm(xs: Tensor, w: Tensor, u: Tensor, bias: Tensor) -> Tensor:
    start = pt.zeros_like(xs[0])
    return pt.nn.lstm(xs, start, start, w.T, u.T, bias)[0]


def k_means(centres: Tensor, points: Tensor) -> Tensor:
    members = pt.nn.one_hot(pt.argmin(pt.sum(centres * centres, 1) - 2 * (points @ centres.T), 1), len(centres))
    return members.T @ points / pt.sum(members, 0)[:, None]


def highest_price(prices: Tensor, steps: int) -> Tensor:
    def step(state: Any) -> Any:
        prices = state[0] * pt.exp(0.001 + 0.03 * pt.random.normal(state[0].shape))
        return prices, pt.maximum(state[1], prices)

    return pt.mean(repeated(step, steps)((prices, prices))[1])


def hessian_vector(x: Tensor, y: Tensor, params: Any, direction: Any) -> Any:
    def loss(params: Any) -> Tensor:
        return pt.nn.mse_loss(linear(pt.tanh(linear(x, params[0])), params[1]), y)

    return pt.jvp(pt.grad(loss), (params,), (direction,))[1]


def decode(state: Any, params: Any) -> Any:
    token, position, caches = state
    x, (heads, context, _) = params["tokens"][token], caches[0][0].shape
    for block, (keys, values) in zip(params["blocks"], caches, strict=True):
        q, k, v = linear(layer_norm(x, block["attention_norm"]), block["qkv"]).reshape(3, heads, 1, -1)
        keys[:, position], values[:, position] = k, v
        mixed = pt.nn.attention(q, keys, values, mask=pt.arange(context) <= position)
        x = x + linear(mixed.reshape(x.shape), block["out"])
        x = x + linear(pt.nn.gelu(linear(layer_norm(x, block["mlp_norm"]), block["up"])), block["down"])
    return pt.argmax(linear(x, params["head"]), -1).astype(pt.int32), position + 1, caches


def deep_and_thin(x: Tensor, layers: Any) -> Tensor:
    for layer in layers:
        h = pt.tanh(linear(x, layer))
        x = x + 0.1 * (h - pt.mean(h, -1, keepdims=True))
    return x

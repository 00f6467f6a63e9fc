"""PyTorch. The modes are "eager" and "compiled"."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch
import torch._dynamo  # torch.optim loads this on first use; here it counts as an import, not as time or memory at work
import torch.nn.functional as F
from torch import Tensor

from benchmarks.workloads import LEARNING_RATE, Case, leaves, map_arrays

# torch.compile unrolls loops. On the CPU it gets at most this many iterations at a time; on a GPU, one graph is best.
UNROLL = 10


@contextmanager
def scope(device: str) -> Iterator[None]:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch.compiler.reset()  # or a call would first fail the guards of earlier workloads
    yield


def wait(result: Any) -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True)


def prepare(case: Case, mode: str, device: str) -> Callable[[], Any]:
    compiled, on_gpu = mode == "compiled", device == "gpu"
    tensor = partial(torch.tensor, device="cuda" if on_gpu else "cpu")

    def fixed(array: np.ndarray) -> Tensor:
        """A tensor that a CUDA graph may use where it lies, without a copy."""
        value = tensor(array.astype(np.float32)).bfloat16() if array.dtype.name == "bfloat16" else tensor(array)
        if compiled and on_gpu:
            torch._dynamo.mark_static_address(value)
        return value

    def stage(function: Callable[..., Any]) -> Callable[..., Any]:
        if not compiled:
            return function
        return torch.compile(function, fullgraph=True, dynamic=False, mode="reduce-overhead" if on_gpu else None)

    program = case.bind(globals())
    if case.is_training:
        batches = cycle(map_arrays(tensor, case.batches))
        step = stage(whole_step(program, case.params, fixed)) if compiled else eager_step(program, case.params, fixed)
        return lambda: step(*next(batches))
    inputs = map_arrays(fixed, case.inputs)
    if not case.repeats:
        return partial(stage(program), *inputs)
    unroll = case.repeats if on_gpu or not compiled else math.gcd(case.repeats, UNROLL)
    return partial(repeated(stage(repeated(program, unroll)), case.repeats // unroll), *inputs)


def eager_step(loss_of: Callable[..., Tensor], weights: Any, tensor: Callable[..., Tensor]) -> Callable[..., Tensor]:
    params = map_arrays(lambda array: tensor(array).requires_grad_(), weights)
    optimizer = torch.optim.Adam(leaves(params), lr=LEARNING_RATE, fused=True)

    def step(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = loss_of(params, x, y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def whole_step(loss_of: Callable[..., Tensor], weights: Any, tensor: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Loss, gradients and Adam in one graph, which compiles to a faster step than `backward` and `torch.optim` do."""
    params = map_arrays(tensor, weights)
    state = [(p, tensor(np.zeros(p.shape, np.float32)), tensor(np.zeros(p.shape, np.float32))) for p in leaves(params)]
    count = tensor(np.zeros((), np.float32))

    def step(x: Tensor, y: Tensor) -> Tensor:
        grads, loss = torch.func.grad_and_value(loss_of)(params, x, y)
        count.add_(1)
        rate, correction = LEARNING_RATE / (1 - 0.9**count), (1 - 0.999**count).rsqrt()
        for (p, m, v), grad in zip(state, leaves(grads), strict=True):
            m.lerp_(grad, 0.1)
            v.lerp_(grad * grad, 0.001)
            p.sub_(rate * m / (v.sqrt() * correction + 1e-8))
        return loss

    return step


def repeated(body: Callable[..., Tensor], times: int) -> Callable[..., Tensor]:
    def loop(state: Tensor, *constants: Tensor) -> Tensor:
        for _ in range(times):
            state = body(state, *constants)
        return state

    return loop


def add(a: Tensor, b: Tensor) -> Tensor:
    return a + b


def elementwise(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return torch.tanh(a * b + c) * 0.5 + torch.exp(-(a * a)) * F.relu(b)


def softmax(x: Tensor) -> Tensor:
    return F.softmax(x, dim=-1)


def layer_norm(x: Tensor, norm: Any) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], norm["scale"], norm["bias"])


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def nearest(points: Tensor, centres: Tensor) -> Tensor:
    return (points[:, None, :] - centres[None, :, :]).square().sum(-1).amin(-1)


def linear(x: Tensor, layer: Any) -> Tensor:
    return torch.addmm(layer["b"], x, layer["w"])


def mlp_loss(params: Any, x: Tensor, y: Tensor) -> Tensor:
    for layer in params[:-1]:
        x = F.relu(linear(x, layer))
    return F.cross_entropy(linear(x, params[-1]), y)


def transformer_loss(params: Any, tokens: Tensor, targets: Tensor, heads: int) -> Tensor:
    batch, time = tokens.shape
    x = (F.embedding(tokens, params["tokens"]) + params["positions"]).flatten(0, 1)
    for block in params["blocks"]:
        qkv = linear(layer_norm(x, block["attention_norm"]), block["qkv"])
        q, k, v = (part.transpose(1, 2) for part in qkv.view(batch, time, 3, heads, -1).unbind(2))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + linear(mixed.transpose(1, 2).reshape(x.shape), block["out"])
        x = x + linear(F.gelu(linear(layer_norm(x, block["mlp_norm"]), block["up"])), block["down"])
    return F.cross_entropy(linear(layer_norm(x, params["norm"]), params["head"]), targets.flatten())


def cnn_loss(params: Any, x: Tensor, y: Tensor) -> Tensor:
    x = x.permute(0, 3, 1, 2)  # a view in channels-last format, which is PyTorch's fastest
    for layer in params["convolutions"]:
        x = F.max_pool2d(F.relu(F.conv2d(x, layer["w"].permute(3, 2, 0, 1), layer["b"], padding=1)), 2)
    return F.cross_entropy(linear(x.permute(0, 2, 3, 1).flatten(1), params["head"]), y)


def diffuse(u: Tensor) -> Tensor:
    p = F.pad(u, (1, 1, 1, 1))
    return u + 0.2 * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u)


def per_example_grads(params: Any, x: Tensor, y: Tensor) -> Any:
    return torch.vmap(torch.func.grad(mlp_loss), in_dims=(None, 0, 0))(params, x[:, None], y[:, None])


def total(x: Tensor, axis: int) -> Tensor:
    return x.sum(axis)


def greatest(x: Tensor, axis: int) -> Tensor:
    return x.amax(axis)


def standardize(x: Tensor) -> Tensor:
    return (x - x.mean(0)) / x.std(0, correction=0)


def add_transposed(a: Tensor, b: Tensor) -> Tensor:
    return a + b.T


def haar(x: Tensor) -> Tensor:
    return (x[::2, ::2] - x[::2, 1::2] - x[1::2, ::2] + x[1::2, 1::2]) / 2


def gram(a: Tensor, b: Tensor) -> Tensor:
    return a.T @ b


apply = matmul


def gravity(places: Tensor, masses: Tensor) -> Tensor:
    gaps = places[None] - places[:, None]
    squares = (gaps * gaps).sum(-1) + 0.01
    return (gaps * (masses / (squares * squares.sqrt()))[..., None]).sum(1)


def infer(x: Tensor, params: Any) -> Tensor:
    for layer in params:
        x = F.relu(linear(x, layer))
    return x.float()


def bucket(keys: Tensor) -> Tensor:
    for _ in range(2):
        keys = (keys ^ keys >> 16) * 0x45D9F3B
    return (keys ^ keys >> 16) % 1009


def gradient(loss: Callable[[Any], Tensor], at: Any) -> Any:
    """Eagerly, autograd is quicker than `torch.func`, but only that can be compiled whole."""
    if torch.compiler.is_compiling():
        return torch.func.grad(loss)(at)
    at = map_arrays(lambda tensor: tensor.detach().requires_grad_(), at)
    loss(at).backward()
    return map_arrays(lambda tensor: tensor.grad, at)


def embedding_grad(vectors: Tensor, ids: Tensor) -> Tensor:
    return gradient(lambda table: F.embedding(ids, table).mean(1).tanh().sum(), vectors)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def attention_grads(*qkv: Tensor) -> Any:
    return gradient(lambda qkv: attend(*qkv).square().sum(), qkv)


def depthwise(x: Tensor, w: Tensor) -> Tensor:
    return F.relu(F.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), None, 1, 1, 1, x.shape[-1])).permute(
        0, 2, 3, 1
    )


def lstm(xs: Tensor, w: Tensor, u: Tensor, bias: Tensor) -> Tensor:
    """The fused op under `nn.LSTM`."""
    start = torch.zeros_like(xs[:1])
    with torch.no_grad():
        return torch.lstm(xs, (start, start), (w, u, bias, torch.zeros_like(bias)), True, 1, 0.0, False, False, False)[
            0
        ]


def k_means(centres: Tensor, points: Tensor) -> Tensor:
    closest = torch.addmm((centres * centres).sum(1), points, centres.T, alpha=-2).min(1).indices
    members = torch.zeros(len(points), len(centres), device=points.device).scatter_(1, closest[:, None], 1.0)
    return members.T @ points / members.sum(0)[:, None]


def highest_price(prices: Tensor, steps: int) -> Tensor:
    highest = prices
    for _ in range(steps):
        prices = prices * torch.exp(0.001 + 0.03 * torch.randn_like(prices))
        highest = torch.maximum(highest, prices)
    return highest.mean()


def hessian_vector(x: Tensor, y: Tensor, params: Any, direction: Any) -> Any:
    def loss(params: Any) -> Tensor:
        return (linear(torch.tanh(linear(x, params[0])), params[1]) - y).square().mean()

    return torch.func.jvp(torch.func.grad(loss), (params,), (direction,))[1]


def decode(state: Any, params: Any) -> Any:
    token, position, caches = state
    x, (heads, context, _) = params["tokens"][token], caches[0][0].shape
    seen = torch.arange(context, device=x.device)[None] <= position
    for block, (keys, values) in zip(params["blocks"], caches, strict=True):
        q, k, v = linear(layer_norm(x, block["attention_norm"]), block["qkv"]).view(3, heads, 1, -1).unbind()
        keys[:, position], values[:, position] = k, v
        mixed = F.scaled_dot_product_attention(q[None], keys[None], values[None], seen)
        x = x + linear(mixed.reshape(x.shape), block["out"])
        x = x + linear(F.gelu(linear(layer_norm(x, block["mlp_norm"]), block["up"])), block["down"])
    return linear(x, params["head"]).argmax(-1).int(), position + 1, caches


def deep_and_thin(x: Tensor, layers: Any) -> Tensor:
    for layer in layers:
        h = torch.tanh(linear(x, layer))
        x = x + 0.1 * (h - h.mean(-1, keepdim=True))
    return x

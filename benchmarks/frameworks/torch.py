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
        value = tensor(array)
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

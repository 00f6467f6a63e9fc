"""What is measured, in no framework's terms: sizes, inputs, and the least work that each job needs.

To add a workload, write a function here that returns a `Case`, and its program in each file of `frameworks/`.
"""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pydoc_data.topics import topics
from typing import Any

import numpy as np

LEARNING_RATE = 1e-3
BATCHES = 16
SCALES = {"small": 0.1, "usual": 1, "large": 10}  # multiples of the work
ADAM_BYTES = 24  # for each weight: it and its two moments are read and written

Layer = dict[str, np.ndarray]


@dataclass(frozen=True)
class Case:
    """One call of a program. It takes one of three forms:

    - a function: `program(*inputs)`;
    - a loop, when `repeats` is set: `inputs[0] = program(*inputs)`, that many times;
    - a training step, when `params` is set: Adam on the loss `program(params, x, y)`, cycling through `batches`.
    """

    program: str
    sizes: str
    flops: int
    bytes: int  # read plus written; in a loop, by one iteration, like flops
    inputs: tuple[Any, ...] = ()
    repeats: int = 0
    params: Any = None
    batches: tuple[tuple[np.ndarray, np.ndarray], ...] = ()
    options: dict[str, int] = field(default_factory=dict)  # keyword arguments of the program
    tolerance: float = 1e-4

    @property
    def is_training(self) -> bool:
        return self.params is not None

    def bind(self, programs: dict[str, Any]) -> Callable[..., Any]:
        """This case's program from a framework's file, with its options filled in."""
        return partial(programs[self.program], **self.options) if self.options else programs[self.program]


class Draw:
    """Sizes and float32 arrays from a seed."""

    def __init__(self, seed: int, name: str, device: str, scale: str = "usual") -> None:
        self.rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        self.on_gpu, self.work = device == "gpu", SCALES[scale]

    def size(self, low: int, high: int, gpu: int = 1, grows: float = 0) -> int:
        """A size from low to high, which is `gpu` times as large on a GPU, and `grows` as that power of the work."""
        return max(1, round(int(self.rng.integers(low, high + 1)) * self.work**grows)) * (gpu if self.on_gpu else 1)

    def normal(self, *shape: int, scale: float = 1.0) -> np.ndarray:
        values = self.rng.standard_normal(shape, dtype=np.float32)
        values *= scale
        return values

    def linear(self, *shape: int) -> Layer:
        return {"w": self.normal(*shape, scale=math.prod(shape[:-1]) ** -0.5), "b": self.normal(shape[-1], scale=0.02)}

    def norm(self, width: int) -> Layer:
        return {"scale": 1 + self.normal(width, scale=0.02), "bias": self.normal(width, scale=0.02)}

    def block(self, width: int) -> dict[str, Layer]:
        """Of a transformer."""
        return {
            "attention_norm": self.norm(width),
            "qkv": self.linear(width, 3 * width),
            "out": self.linear(width, width),
            "mlp_norm": self.norm(width),
            "up": self.linear(width, 4 * width),
            "down": self.linear(4 * width, width),
        }

    def labelled(self, batch: int, *shape: int, classes: int) -> tuple[tuple[np.ndarray, np.ndarray], ...]:
        """Batches with something to learn, so that a wrong update shows in the loss."""
        centres = self.normal(classes, *shape, scale=0.2)
        labels = self.rng.integers(classes, size=(BATCHES, batch))
        return tuple((self.normal(batch, *shape) + centres[y], y) for y in labels)


@dataclass(frozen=True)
class Workload:
    name: str
    suite: str
    large: bool  # has enough work for several threads
    draw: Callable[[Draw], Case]

    def case(self, seed: int, device: str = "cpu", scale: str = "usual") -> Case:
        return self.draw(Draw(seed, self.name, device, scale))


WORKLOADS: dict[str, Workload] = {}


def workload(suite: str, large: bool = True, into: dict[str, Workload] = WORKLOADS) -> Callable[..., Any]:
    def register(draw: Callable[[Draw], Case]) -> Callable[[Draw], Case]:
        into[draw.__name__] = Workload(draw.__name__, suite, large, draw)
        return draw

    return register


def map_arrays(convert: Callable[[np.ndarray], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_arrays(convert, tree[key]) for key in sorted(tree)}  # one order, whoever made the dict
    if isinstance(tree, list | tuple):
        return type(tree)(map_arrays(convert, value) for value in tree)
    return convert(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_arrays(found.append, tree)
    return found


def weight_count(params: Any) -> int:
    return sum(leaf.size for leaf in leaves(params))


def training_flops(forward: list[int]) -> int:
    """From each layer's multiply-adds: a forward product and two backward, but the data needs no gradient."""
    return 6 * sum(forward) - 2 * forward[0]


@workload("core", large=False)
def tiny_op(draw: Draw) -> Case:
    n = draw.size(9, 31, grows=1)
    return Case("add", f"{n}", n, 12 * n, (draw.normal(n), draw.normal(n)))


@workload("core")
def elementwise(draw: Draw) -> Case:
    rows, columns = draw.size(1000, 1400, gpu=16, grows=1), draw.size(700, 1000, gpu=4)
    inputs = tuple(draw.normal(rows, columns) for _ in range(3))
    return Case("elementwise", f"{rows}x{columns}", 10 * rows * columns, 16 * rows * columns, inputs)


@workload("core")
def softmax(draw: Draw) -> Case:
    rows, columns = draw.size(1800, 2600, gpu=32, grows=1), draw.size(300, 700, gpu=2)
    x = draw.normal(rows, columns, scale=3)
    return Case("softmax", f"{rows}x{columns}", 5 * x.size, 2 * x.nbytes, (x,))


@workload("core")
def layer_norm(draw: Draw) -> Case:
    rows, columns = draw.size(1800, 2600, gpu=32, grows=1), draw.size(300, 800, gpu=2)
    x = draw.normal(rows, columns)
    return Case("layer_norm", f"{rows}x{columns}", 7 * x.size, 2 * x.nbytes, (x, draw.norm(columns)))


def matmul(draw: Draw, low: int, high: int, gpu: int) -> Case:
    m, k, n = (draw.size(low, high, gpu, grows=1 / 3) for _ in range(3))
    inputs = draw.normal(m, k), draw.normal(k, n)
    return Case("matmul", f"{m}x{k} @ {k}x{n}", 2 * m * k * n, 4 * (m * k + k * n + m * n), inputs)


@workload("core", large=False)
def matmul_small(draw: Draw) -> Case:
    return matmul(draw, 40, 100, gpu=4)


@workload("core")
def matmul_large(draw: Draw) -> Case:
    return matmul(draw, 900, 1400, gpu=4)


@workload("core")
def broadcast_reduce(draw: Draw) -> Case:
    """The squared distance from each point to the nearest centre."""
    points, centres, width = draw.size(900, 1300, gpu=16, grows=1), draw.size(150, 250, gpu=4), draw.size(20, 44)
    inputs = draw.normal(points, width), draw.normal(centres, width)
    sizes = f"{points} points, {centres} centres, width {width}"
    return Case("nearest", sizes, 3 * points * centres * width, 4 * ((points + centres) * width + points), inputs)


def mlp(draw: Draw, batch: int, widths: list[int]) -> Case:
    params = [draw.linear(*shape) for shape in pairwise(widths)]
    return Case(
        "mlp_loss",
        f"batch {batch}, widths {'-'.join(map(str, widths))}",
        training_flops([batch * layer["w"].size for layer in params]),
        ADAM_BYTES * weight_count(params),
        params=params,
        batches=draw.labelled(batch, widths[0], classes=widths[-1]),
    )


@workload("core", large=False)
def mlp_small(draw: Draw) -> Case:
    return mlp(draw, draw.size(24, 48, gpu=4, grows=1), [*(draw.size(40, 100, gpu=2) for _ in range(3)), 10])


@workload("core")
def mlp_large(draw: Draw) -> Case:
    widths = [draw.size(700, 850, gpu=2), draw.size(450, 650, gpu=4), draw.size(450, 650, gpu=4), 10]
    return mlp(draw, draw.size(200, 300, gpu=8, grows=1), widths)


@workload("core")
def transformer(draw: Draw) -> Case:
    """A pre-norm GPT on the characters of Python's language reference."""
    batch, context = draw.size(16, 24, gpu=2, grows=1), draw.size(64, 100, gpu=3)
    layers, heads = 4, draw.size(4, 4, gpu=2)
    width = heads * 4 * draw.size(7, 9, gpu=2)
    characters, text = np.unique(list("".join(topics.values())[:100_000]), return_inverse=True)
    params = {
        "tokens": draw.normal(len(characters), width, scale=0.1),
        "positions": draw.normal(context, width, scale=0.1),
        "blocks": [draw.block(width) for _ in range(layers)],
        "norm": draw.norm(width),
        "head": draw.linear(width, len(characters)),
    }
    windows = draw.rng.integers(len(text) - context, size=(BATCHES, batch, 1)) + np.arange(context)
    # Attention counts only the half that the causal mask leaves.
    per_token = layers * (12 * width * width + context * width) + width * len(characters)
    return Case(
        "transformer_loss",
        f"batch {batch}, context {context}, width {width}, {layers} layers, {heads} heads",
        6 * batch * context * per_token,
        ADAM_BYTES * weight_count(params),
        params=params,
        batches=tuple((text[window], text[window + 1]) for window in windows),
        options={"heads": heads},
    )


@workload("library")
def cnn(draw: Draw) -> Case:
    """Two rounds of 3x3 convolution, relu and 2x2 pooling, then a linear layer. Images are NHWC, filters HWIO."""
    batch, side = draw.size(40, 72, gpu=8, grows=1), 4 * draw.size(6, 8, gpu=2)
    first, second = draw.size(20, 36, gpu=2), draw.size(40, 72, gpu=2)
    convolutions = [draw.linear(3, 3, 3, first), draw.linear(3, 3, first, second)]
    params = {"convolutions": convolutions, "head": draw.linear((side // 4) ** 2 * second, 10)}
    products = [batch * (side >> depth) ** 2 * layer["w"].size for depth, layer in enumerate(convolutions)]
    return Case(
        "cnn_loss",
        f"batch {batch}, {side}x{side}, channels 3-{first}-{second}",
        training_flops([*products, batch * params["head"]["w"].size]),
        ADAM_BYTES * weight_count(params),
        params=params,
        batches=draw.labelled(batch, side, side, 3, classes=10),
    )


@workload("library", large=False)
def matmul_loop(draw: Draw) -> Case:
    rows, n, repeats = draw.size(5, 12), draw.size(10, 24), 10 * draw.size(20, 40, grows=1)
    # A rotation neither shrinks the state nor magnifies rounding errors, so the result depends on every iteration.
    rotation = np.linalg.qr(draw.normal(n, n)).Q
    inputs = draw.normal(rows, n), rotation
    sizes = f"{rows}x{n} @ {n}x{n}, {repeats} times"
    return Case("matmul", sizes, 2 * rows * n * n, 4 * (2 * rows * n + n * n), inputs, repeats)


@workload("library")
def stencil_loop(draw: Draw) -> Case:
    """Heat spreads over a plate whose edges are held at zero."""
    rows, columns = (draw.size(400, 600, gpu=8, grows=0.5) for _ in range(2))
    repeats = 10 * draw.size(4, 8)
    plate = draw.normal(rows, columns)
    return Case("diffuse", f"{rows}x{columns}, {repeats} times", 7 * plate.size, 2 * plate.nbytes, (plate,), repeats)


@workload("library")
def per_example_grads(draw: Draw) -> Case:
    batch, widths = draw.size(80, 140, gpu=8, grows=1), [draw.size(70, 130, gpu=2), draw.size(70, 130, gpu=2), 10]
    params = [draw.linear(*shape) for shape in pairwise(widths)]
    x, y = draw.labelled(batch, widths[0], classes=10)[0]
    sizes = f"batch {batch}, widths {'-'.join(map(str, widths))}"
    entries = batch * weight_count(params)
    return Case("per_example_grads", sizes, 3 * entries, 4 * entries, (params, x, y))

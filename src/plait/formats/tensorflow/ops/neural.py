"""Activations, products, norms and losses."""

import math

import plait as pt
from plait.array.tensor import Tensor
from plait.base.dtypes import DType
from plait.base.errors import InvalidArgument
from plait.formats.symbolic.sizes import matched
from plait.formats.tensorflow.ops.registry import op, unary
from plait.formats.tensorflow.ops.sizes import in_shape, matched_by_label
from plait.formats.tensorflow.ops.windows import Format, Layout

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772

unary(
    Relu=pt.nn.relu,
    Relu6=lambda x: pt.where(x >= 6, 6, pt.nn.relu(x)),
    Elu=pt.nn.elu,
    Selu=lambda x: _SELU_SCALE * pt.nn.elu(x, _SELU_ALPHA),
    Softplus=pt.nn.softplus,
    Softsign=lambda x: x / (1 + pt.abs(x)),
    Softmax=pt.nn.softmax,
    LogSoftmax=pt.nn.log_softmax,
    L2Loss=lambda x: pt.sum(x * x) / 2,
)


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.2) -> Tensor:
    return pt.nn.leaky_relu(x, alpha)


@op("BiasAdd", "BiasAddV1")
def bias_add(x: Tensor, bias: Tensor, *, data_format: Format = "NHWC") -> Tensor:
    layout = Layout(data_format)
    x = layout.inward(x)
    return layout.outward(in_shape(x, (*x.shape[:-1], *bias.shape)) + bias)


@op("MatMul")
def matmul(a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    if (a.ndim, b.ndim) != (2, 2):
        raise InvalidArgument(f"the operands must be matrices, not {a.shape} and {b.shape}")
    return batch_matmul(a.mT if transpose_a else a, b.mT if transpose_b else b)


@op("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(
    a: Tensor, b: Tensor, *, adj_x: bool = False, adj_y: bool = False, Tout: DType | None = None
) -> Tensor:
    a, b = (pt.astype(pt.conj(x).mT if flag else x, Tout or x.dtype) for x, flag in ((a, adj_x), (b, adj_y)))
    a, b = matched_by_label(
        [a, b], [[*range(2 - a.ndim, 0), "rows", "inner"], [*range(2 - b.ndim, 0), "inner", "columns"]]
    )
    return a @ b


@op("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    labels = []
    for term, x in zip(equation.replace(" ", "").partition("->")[0].split(","), operands, strict=True):
        before, _, after = term.partition("...")
        labels.append([*before, *range(len(before + after) - x.ndim, 0), *after])
    return pt.einsum(equation, *matched_by_label(operands, labels))


@op(
    "FusedBatchNorm",
    "FusedBatchNormV2",
    "FusedBatchNormV3",
    outputs=("y", "batch_mean", "batch_variance", "reserve_space_1", "reserve_space_2", "reserve_space_3"),
)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-4,
    exponential_avg_factor: float = 1.0,
    data_format: Format = "NHWC",
    is_training: bool = True,
) -> tuple[Tensor, ...]:
    layout = Layout(data_format)
    wide = layout.inward(pt.astype(x, scale.dtype))
    running = mean, variance
    if is_training:
        axes, count = tuple(range(x.ndim - 1)), math.prod(wide.shape[:-1])
        mean, variance = pt.mean(wide, axes), pt.var(wide, axes)
        fresh = mean, variance * count / pt.maximum(pt.asarray(count - 1, dtype=variance.dtype), 1)
        share = exponential_avg_factor
        running = fresh if share == 1 else [(1 - share) * a + share * b for a, b in zip(running, fresh, strict=True)]  # type: ignore[assignment]
    y = (wide - mean) * (scale / pt.sqrt(variance + epsilon)) + offset
    return pt.astype(layout.outward(y), x.dtype), *running, mean, variance, pt.zeros((), dtype=scale.dtype)


@op("LRN")
def local_response_norm(
    x: Tensor, *, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5
) -> Tensor:
    squares = pt.pad(x * x, [(0, 0)] * 3 + [(depth_radius, depth_radius)])
    return x * (bias + alpha * pt.sum(pt.nn.sliding_windows(squares, 2 * depth_radius + 1), -1)) ** -beta


@op("SoftmaxCrossEntropyWithLogits", outputs=("loss", "backprop"))
def cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    logits, labels = pt.broadcast_arrays(*matched(logits, labels))
    return -pt.sum(labels * pt.nn.log_softmax(logits), -1), pt.nn.softmax(logits) - labels


@op("SparseSoftmaxCrossEntropyWithLogits", outputs=("loss", "backprop"))
def sparse_cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    labels = in_shape(labels, logits.shape[:1])
    chosen = pt.astype(labels[:, None] == pt.arange(logits.shape[1]), logits.dtype)
    return pt.nn.cross_entropy(logits, labels, reduction="none"), pt.nn.softmax(logits) - chosen

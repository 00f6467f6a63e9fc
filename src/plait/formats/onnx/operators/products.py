"""Products of matrices."""

import plait as pt
from plait.array.tensor import Tensor
from plait.base.errors import InvalidArgument
from plait.formats.onnx.operators.registry import operator
from plait.formats.symbolic.sizes import fitted, matched, simplest


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    rows = max(b.ndim - 2, 0)
    inner = simplest([a.shape[-1], b.shape[rows]])
    a, b = matched(fitted(a, -1, inner), fitted(b, rows, inner), skip=2)
    return a @ b


@operator("Gemm")
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Tensor:
    if not a.ndim or b.ndim != 2:
        raise InvalidArgument(f"it multiplies matrices, not the shapes {a.shape} and {b.shape}")
    result = matmul(a.mT if transA and a.ndim > 1 else a, b.mT if transB else b)
    result = result if alpha == 1 else result * alpha
    if c is not None and beta != 0:
        result = pt.add(*matched(result, c if beta == 1 else c * beta))
    return result.astype(a.dtype)


@operator("Einsum")
def einsum(*tensors: Tensor, equation: str) -> Tensor:
    return pt.einsum(equation, *tensors).astype(tensors[0].dtype)


@operator("Det")
def determinant(x: Tensor) -> Tensor:
    return pt.linalg.det(x.astype(x.dtype.widened)).astype(x.dtype)

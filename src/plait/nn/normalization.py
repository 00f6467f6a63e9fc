"""Functions that bring activations to a standard scale."""

import plait as pt
from plait.array.composite import composite
from plait.array.statistics import in_full_precision
from plait.array.tensor import Tensor


@composite()
def layer_norm(x: Tensor, /, scale: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """Bring the last axis to mean 0 and variance 1, then multiply by `scale` and add `bias`."""
    x, dtype = in_full_precision(x)
    centred = x - pt.mean(x, -1, keepdims=True)
    result = centred * (1 / pt.sqrt(pt.mean(centred * centred, -1, keepdims=True) + eps))
    result = result if scale is None else result * scale
    return pt.astype(result if bias is None else result + bias, dtype)

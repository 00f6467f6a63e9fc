"""Adam."""

from collections.abc import Callable, Sequence
from typing import Any

import plait as pt
from plait.array.composite import composite
from plait.array.tensor import Tensor
from plait.base.errors import InvalidArgument
from plait.optim.optimizer import Optimizer, Rate, without_subnormals


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015). The moments of 16-bit parameters are kept in float32."""

    def __init__(
        self, params: Any, lr: Rate = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        if not all(0 <= beta < 1 for beta in betas):
            raise InvalidArgument(f"each beta must be in [0, 1), not {betas}").at(type(self).__name__)
        super().__init__(params, lr, slots=2)
        self.betas, self.eps = betas, eps

    def rule(self, lr: Tensor, step: Tensor) -> Callable[..., Sequence[Tensor]]:
        size, boost = _corrections(lr, step, *self.betas)
        return lambda *tensors: _adam(*tensors, size, boost, *self.betas, self.eps)


@composite(2)
def _corrections(lr: Tensor, step: Tensor, beta1: float, beta2: float) -> tuple[Tensor, Tensor]:
    """The moments start at zero, and these factors make up for it."""
    count = pt.astype(step, pt.float64)
    return lr / (1 - beta1**count), 1 / pt.sqrt(1 - beta2**count)


@composite(6)
def _adam(
    param: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    size: Tensor,
    boost: Tensor,
    beta1: float,
    beta2: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    weights, grad, size, boost = (pt.astype(x, mean.dtype) for x in (param, grad, size, boost))
    mean = without_subnormals(beta1 * mean + (1 - beta1) * grad)
    square = without_subnormals(beta2 * square + (1 - beta2) * (grad * grad))
    return pt.astype(weights - size * mean / (pt.sqrt(square) * boost + eps), param.dtype), mean, square

"""Adam and AdamW."""

from typing import Any

import plait as pt
from plait.array.tensor import Tensor
from plait.base.errors import InvalidArgument
from plait.optim.optimizer import Optimizer, Rate, require_at_least_zero, without_subnormals


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015)."""

    def __init__(
        self, params: Any, lr: Rate = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        self.betas, self.eps = betas, eps
        super().__init__(params, lr)
        self.add_state("mean")
        self.add_state("square")

    def check_settings(self) -> None:
        require_at_least_zero(eps=self.eps)
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise InvalidArgument(f"betas must be two numbers in [0, 1), not {self.betas}")

    def rule(self, lr: Tensor, step: Tensor, param: Tensor, grad: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        (mean, square), (beta1, beta2) = state, self.betas
        mean = without_subnormals(beta1 * mean + (1 - beta1) * grad)
        square = without_subnormals(beta2 * square + (1 - beta2) * (grad * grad))
        # The averages start at zero, and these factors make up for it.
        size, boost = (lr / (1 - beta1**step)).astype(param.dtype), (1 / pt.sqrt(1 - beta2**step)).astype(param.dtype)
        return param - size * mean / (pt.sqrt(square) * boost + self.eps), mean, square


class AdamW(Adam):
    """Adam that also shrinks each parameter by `lr * weight_decay` at each step (Loshchilov and Hutter, 2019)."""

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        self.weight_decay = weight_decay
        super().__init__(params, lr, betas, eps)

    def check_settings(self) -> None:
        super().check_settings()
        require_at_least_zero(weight_decay=self.weight_decay)

    def rule(self, lr: Tensor, step: Tensor, param: Tensor, grad: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        return super().rule(lr, step, param * (1 - lr * self.weight_decay).astype(param.dtype), grad, *state)

"""Stochastic gradient descent."""

from typing import Any

from plait.array.tensor import Tensor
from plait.base.errors import InvalidArgument
from plait.optim.optimizer import Optimizer, Rate, require_at_least_zero, without_subnormals


class SGD(Optimizer):
    """Gradient descent, with `momentum` (Nesterov's if asked), and `weight_decay * param` added to each gradient."""

    def __init__(
        self, params: Any, lr: Rate = 1e-3, momentum: float = 0.0, nesterov: bool = False, weight_decay: float = 0.0
    ) -> None:
        self._momentum, self.nesterov, self.weight_decay = momentum, nesterov, weight_decay
        super().__init__(params, lr)
        self.momentum = momentum

    @property
    def momentum(self) -> float:
        return self._momentum

    @momentum.setter
    def momentum(self, momentum: float) -> None:
        self._momentum = momentum
        if momentum and not self.state:  # plain descent needs no memory
            self.add_state("velocity")

    def check_settings(self) -> None:
        require_at_least_zero(momentum=self.momentum, weight_decay=self.weight_decay)
        if self.nesterov and not self.momentum:
            raise InvalidArgument("nesterov needs a momentum above 0")

    def rule(self, lr: Tensor, step: Tensor, param: Tensor, grad: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        if self.weight_decay:
            grad = grad + self.weight_decay * param
        if state:
            velocity = without_subnormals(self.momentum * state[0] + grad)
            grad, state = grad + self.momentum * velocity if self.nesterov else velocity, (velocity,)
        return param - lr.astype(param.dtype) * grad, *state

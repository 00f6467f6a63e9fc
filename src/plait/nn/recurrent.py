"""Recurrent networks, by the step or along a whole sequence. The gates are in PyTorch's order."""

from typing import Any

import plait as pt
from plait.array.arguments import located
from plait.array.composite import composite
from plait.array.convert import as_tensor
from plait.array.tensor import Tensor
from plait.base.errors import InvalidArgument
from plait.nn.layers import linear, uniform_weights
from plait.nn.module import Module


@composite(4)
def gru_cell(
    x: Tensor,
    h: Tensor,
    input_weight: Tensor,
    hidden_weight: Tensor,
    /,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> Tensor:
    """The next hidden state. The last axis of each weight and bias holds the reset, update and candidate parts."""
    return _gru_step(linear(x, input_weight, input_bias), h, hidden_weight, hidden_bias)


@located
def gru(
    xs: Tensor,
    h: Tensor,
    input_weight: Tensor,
    hidden_weight: Tensor,
    /,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`gru_cell` along the first axis of `xs`. Gives every `h`, stacked, and the last."""
    return _gru_steps(_input_gates(xs, input_weight, input_bias), h, hidden_weight, hidden_bias)


@composite(3)
def _gru_steps(gates: Tensor, h: Tensor, hidden_weight: Tensor, hidden_bias: Tensor | None) -> tuple[Tensor, Tensor]:
    def step(h: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
        return (_gru_step(gates, h, hidden_weight, hidden_bias),) * 2

    return pt.scan(step, h, gates)[::-1]


def _gru_step(gates: Tensor, h: Tensor, hidden_weight: Tensor, hidden_bias: Tensor | None) -> Tensor:
    x_reset, x_update, x_new = _parts(gates, 3)
    h_reset, h_update, h_new = _parts(linear(h, hidden_weight, hidden_bias), 3)
    candidate = pt.tanh(x_new + pt.sigmoid(x_reset + h_reset) * h_new)
    return candidate + pt.sigmoid(x_update + h_update) * (h - candidate)


@composite(5)
def lstm_cell(
    x: Tensor, h: Tensor, c: Tensor, input_weight: Tensor, hidden_weight: Tensor, /, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The next `(h, c)`. The last axis of each weight and bias holds the input, forget, candidate and output parts."""
    return _lstm_step(linear(x, input_weight, bias), h, c, hidden_weight)


@located
def lstm(
    xs: Tensor, h: Tensor, c: Tensor, input_weight: Tensor, hidden_weight: Tensor, /, bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """`lstm_cell` along the first axis of `xs`. Gives every `h`, stacked, then the last `h` and `c`."""
    return _lstm_steps(_input_gates(xs, input_weight, bias), h, c, hidden_weight)


@composite(4)
def _lstm_steps(gates: Tensor, h: Tensor, c: Tensor, hidden_weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    def step(state: tuple[Tensor, Tensor], gates: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        state = _lstm_step(gates, *state, hidden_weight)
        return state, state[0]

    (h, c), every = pt.scan(step, (h, c), gates)
    return every, h, c


def _lstm_step(gates: Tensor, h: Tensor, c: Tensor, hidden_weight: Tensor) -> tuple[Tensor, Tensor]:
    admit, forget, candidate, output = _parts(gates + h @ hidden_weight, 4)
    c = pt.sigmoid(forget) * c + pt.sigmoid(admit) * pt.tanh(candidate)
    return pt.sigmoid(output) * pt.tanh(c), c


def _input_gates(xs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For all the steps at once, since one tall product is quicker than many short ones."""
    if (xs := as_tensor(xs)).ndim < 2:
        raise InvalidArgument("a sequence needs an axis of time and an axis of features")
    return linear(xs, weight, bias)


def _parts(gates: Tensor, count: int) -> tuple[Tensor, ...]:
    return pt.unstack(gates.reshape(*gates.shape[:-1], count, gates.shape[-1] // count), axis=-2)


def _zero_state(x: Tensor, hidden_weight: Tensor) -> Tensor:
    return pt.zeros((*x.shape[:-1], hidden_weight.shape[0]), dtype=hidden_weight.dtype, device=hidden_weight.device)


class GRUCell(Module):
    """`h = cell(x, h)`. The state starts at zero if it is not given."""

    def __init__(self, n_in: int, width: int, *, dtype: Any = None) -> None:
        self.input_weight = uniform_weights((n_in, 3 * width), width, dtype)
        self.hidden_weight = uniform_weights((width, 3 * width), width, dtype)
        self.input_bias = uniform_weights((3 * width,), width, dtype)
        self.hidden_bias = uniform_weights((3 * width,), width, dtype)

    def __call__(self, x: Tensor, h: Tensor | None = None) -> Tensor:
        h = _zero_state(x, self.hidden_weight) if h is None else h
        return gru_cell(x, h, self.input_weight, self.hidden_weight, self.input_bias, self.hidden_bias)


class LSTMCell(Module):
    """`h, c = cell(x, (h, c))`. The state starts at zero if it is not given."""

    def __init__(self, n_in: int, width: int, *, dtype: Any = None) -> None:
        self.input_weight = uniform_weights((n_in, 4 * width), width, dtype)
        self.hidden_weight = uniform_weights((width, 4 * width), width, dtype)
        self.bias = uniform_weights((4 * width,), width, dtype)

    def __call__(self, x: Tensor, state: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        h, c = (_zero_state(x, self.hidden_weight),) * 2 if state is None else state
        return lstm_cell(x, h, c, self.input_weight, self.hidden_weight, self.bias)

"""Recurrent layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import plait as pt
from plait.array.tensor import Tensor
from plait.base.errors import InvalidArgument
from plait.formats.onnx.operators import elementwise
from plait.formats.onnx.operators.indexing import reverse_sequence
from plait.formats.onnx.operators.registry import operator
from plait.formats.symbolic.sizes import fitted

Direction = Literal["forward", "reverse", "bidirectional"]
Names = list[
    Literal["Relu", "Tanh", "Sigmoid", "LeakyRelu", "ThresholdedRelu", "HardSigmoid", "Elu", "Softsign", "Softplus"]
]
Activation = Callable[[Tensor], Tensor]
State = list[Tensor]

_ACTIVATIONS: dict[str, tuple[Any, dict[str, float]]] = {
    "Relu": (elementwise.relu, {}),
    "Tanh": (pt.tanh, {}),
    "Sigmoid": (pt.sigmoid, {}),
    "Softsign": (elementwise.softsign, {}),
    "Softplus": (elementwise.softplus, {}),
    "LeakyRelu": (elementwise.leaky_relu, {"alpha": 0.01}),
    "ThresholdedRelu": (elementwise.thresholded_relu, {"alpha": 1.0}),
    "Elu": (elementwise.elu, {"alpha": 1.0}),
    "HardSigmoid": (elementwise.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
}


def _activations(names: Sequence[str], alphas: list[float] | None, betas: list[float] | None) -> list[Activation]:
    """Each takes the next alpha and the next beta, if it has a use for them."""
    given = {"alpha": iter(alphas or ()), "beta": iter(betas or ())}
    chosen = [_ACTIVATIONS[name] for name in names]
    return [partial(fn, **{key: next(given[key], usual) for key, usual in needs.items()}) for fn, needs in chosen]


@dataclass
class _Cell:
    """One direction of a layer."""

    side: int
    weights: Tensor
    bias: Tensor | None
    functions: list[Activation]
    clip: float | None

    def mixed(self, hidden: Tensor, gates: slice = slice(None)) -> Tensor:
        result = hidden @ self.weights[gates].mT
        return result if self.bias is None else result + self.bias[gates]

    def activate(self, which: int, x: Tensor) -> Tensor:
        return self.functions[which](x if self.clip is None else pt.clip(x, -self.clip, self.clip))


def _recur(
    step: Callable[[_Cell, Tensor, State], State],
    inputs: Sequence[Any],
    initial: Sequence[Tensor | None],
    functions: list[Activation],
    usual: list[Activation],
    hidden_size: int | None,
    direction: str,
    layout: int,
    clip: float | None,
) -> tuple[Tensor, ...]:
    x, w, r, bias, lengths = inputs
    x = pt.moveaxis(x, 0, layout)
    starts = [None if each is None else pt.moveaxis(each, 0, layout) for each in initial]
    (time, batch, _), sides, size = x.shape, 2 if direction == "bidirectional" else 1, r.shape[-1]
    if hidden_size not in (None, size) or w.shape[0] != sides:
        raise InvalidArgument(f"weights of shape {r.shape} do not suit its direction and hidden_size")
    if len(functions := functions or usual * sides) < len(usual) * sides:
        raise InvalidArgument(f"it needs {len(usual) * sides} activations")
    lengths = None if lengths is None else fitted(lengths, 0, batch)

    def turned(y: Tensor) -> Tensor:
        return pt.flip(y, axis=0) if lengths is None else reverse_sequence(y, lengths, batch_axis=1, time_axis=0)

    def run(side: int) -> list[Tensor]:
        own, recurrent = (None, None) if bias is None else pt.unstack(bias[side].reshape(2, -1))
        cell = _Cell(side, r[side], recurrent, functions[side * len(usual) :], clip)
        is_backwards = side or direction == "reverse"
        projected = (turned(x) if is_backwards else x) @ w[side].mT

        def trip(state: State, item: tuple[Tensor, Tensor]) -> tuple[State, Tensor]:
            new = step(cell, item[0], state)
            if lengths is None:
                return new, new[0]
            is_live = (item[1] < lengths)[:, None]
            return [pt.where(is_live, *pair) for pair in zip(new, state, strict=True)], pt.where(is_live, new[0], 0)

        state = [pt.zeros((batch, size), dtype=x.dtype) if s is None else fitted(s[side], 0, batch) for s in starts]
        final, y = pt.scan(trip, state, (projected if own is None else projected + own, pt.arange(time)))
        final = final if lengths is None else [pt.where((lengths > 0)[:, None], each, 0) for each in final]
        return [turned(y) if is_backwards else y, *final]

    every, *last = zip(*map(run, range(sides)), strict=True)
    y = pt.stack(every, axis=1)
    return pt.moveaxis(y, 2, 0) if layout else y, *[pt.stack(each, axis=layout) for each in last]


@operator("RNN")
def simple(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    direction: Direction,
    activations: Names,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    clip: float | None = None,
) -> tuple[Tensor, ...]:
    def step(cell: _Cell, item: Tensor, state: State) -> State:
        return [cell.activate(0, item + cell.mixed(state[0]))]

    functions = _activations(activations, activation_alpha, activation_beta)
    return _recur(step, (x, w, r, bias, lengths), [hidden], functions, [pt.tanh], hidden_size, direction, layout, clip)


@operator("GRU")
def gated(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    direction: Direction,
    linear_before_reset: int,
    activations: Names | None = None,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    clip: float | None = None,
) -> tuple[Tensor, ...]:
    size = r.shape[-1]
    gates, rest = slice(2 * size), slice(2 * size, None)

    def step(cell: _Cell, item: Tensor, state: State) -> State:
        (old,) = state
        opened = cell.activate(0, item[:, gates] + cell.mixed(old, gates))
        update, reset = opened[:, :size], opened[:, size:]
        recalled = reset * cell.mixed(old, rest) if linear_before_reset else cell.mixed(reset * old, rest)
        return [(1 - update) * cell.activate(1, item[:, rest] + recalled) + update * old]

    functions, usual = _activations(activations or (), activation_alpha, activation_beta), [pt.sigmoid, pt.tanh]
    return _recur(step, (x, w, r, bias, lengths), [hidden], functions, usual, hidden_size, direction, layout, clip)


@operator("LSTM")
def long_short_term(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    direction: Direction,
    input_forget: int,
    activations: Names | None = None,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    clip: float | None = None,
) -> tuple[Tensor, ...]:
    size = r.shape[-1]

    def step(cell: _Cell, item: Tensor, state: State) -> State:
        sums = pt.unstack((item + cell.mixed(state[0])).reshape(item.shape[0], 4, size), axis=1)

        def gate(n: int, seen: Tensor) -> Tensor:
            peek = None if peepholes is None else peepholes[cell.side, n * size : (n + 1) * size] * seen
            return cell.activate(0, sums[n] if peek is None else sums[n] + peek)

        enter = gate(0, state[1])
        kept = (1 - enter if input_forget else gate(2, state[1])) * state[1] + enter * cell.activate(1, sums[3])
        return [gate(1, kept) * cell.functions[2](kept), kept]

    functions = _activations(activations or (), activation_alpha, activation_beta)
    inputs, usual = (x, w, r, bias, lengths), [pt.sigmoid, pt.tanh, pt.tanh]
    return _recur(step, inputs, [hidden, memory], functions, usual, hidden_size, direction, layout, clip)

"""What all optimizers share."""

from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

import plait as pt
from plait.array import tree
from plait.array.containers import Container, Parameters
from plait.array.tensor import Tensor
from plait.array.variable import Variable
from plait.base import dtypes
from plait.base.errors import Error, InvalidArgument

Rate: TypeAlias = float | Tensor | Callable[[Tensor], Any]


class Optimizer(Container):
    """Updates the trainable variables of `params`: a module, its `.parameters()`, or any other tree.

    `lr` is a number, a tensor, or a function of the number of steps taken. Any setting may be changed later, and a
    compiled step follows. A subclass defines `rule`, and calls `add_state` for what it keeps between steps.
    """

    def __init__(self, params: Any, lr: Rate) -> None:
        params = list(params) if isinstance(params, Iterator) else params
        if any(isinstance(x, Tensor | np.ndarray) and not isinstance(x, Variable) for x in _outer_leaves(params)):
            raise self._invalid("a parameter is a plain tensor; wrap it in pt.Variable")
        variables = {id(x): x for x in tree.leaves(params) if isinstance(x, Variable) and x.trainable}
        self.params = [x for x in variables.values() if x.dtype.kind in dtypes.INEXACT]
        if not self.params:
            raise self._invalid("there is no trainable variable among the parameters")
        if any(x.dtype.kind == "complex" for x in self.params):
            raise self._invalid("a parameter is complex; keep its real and imaginary parts in two variables")
        device = self.params[0].device
        self.step = Variable(0, trainable=False, device=device)
        self.state: dict[str, list[Variable]] = {}
        # In a variable, a new rate needs no new compile. It stays out of the tree, so no checkpoint overrides it.
        self._constant = SimpleNamespace(lr=Variable(0, trainable=False, dtype=pt.float64, device=device))
        self.lr = lr
        self._layouts = _Layouts(self.params, params)
        self._compiled = pt.function(_take_step)
        self.check_settings()

    @property
    def lr(self) -> Rate:
        return self._number if self._varying is None else self._varying

    @lr.setter
    def lr(self, lr: Any) -> None:
        if callable(lr) or isinstance(lr, Tensor):
            self._varying = lr
            return
        if not isinstance(lr, int | float | np.floating | np.integer) or not 0 <= lr < np.inf:
            raise self._invalid(f"lr must be a number from 0 up, a tensor or a function of the step, not {lr!r}")
        self._constant.lr.assign(lr)
        self._number, self._varying = float(lr), None

    def add_state(self, name: str) -> None:
        """Keep one more variable like each parameter, from zero. For 16-bit parameters it is float32."""
        zeros = (pt.zeros_like(x, dtype=x.dtype.widened) for x in self.params)
        self.state[name] = [Variable(x, trainable=False) for x in zeros]

    def check_settings(self) -> None:
        """Raise `InvalidArgument` if a setting makes no sense."""

    def rule(self, lr: Tensor, step: Tensor, param: Tensor, grad: Tensor, *state: Tensor) -> Sequence[Tensor]:
        """A parameter's new value, then its new state. `lr` and `step`, which counts from 1, are float64 scalars."""
        raise NotImplementedError

    def update(self, grads: Any) -> None:
        """Take one step, or raise and change nothing.

        `grads` is shaped like the parameters: for a module, either like it or like its `.parameters()`. None leaves
        that parameter as it is.
        """
        try:
            self._compiled(self, self._rate(), *self._layouts.gradients(grads))
        except Error as error:
            raise error.at(f"{type(self).__name__}.update") from None

    def _rate(self) -> Tensor:
        source = self._constant.lr if self._varying is None else self._varying
        lr = pt.asarray(source(self.step.read()) if callable(source) else source, dtype=pt.float64)
        if lr.ndim:
            raise InvalidArgument(f"lr must be one number, not a tensor of shape {lr.shape}")
        return lr

    def _invalid(self, reason: str) -> InvalidArgument:
        return InvalidArgument(reason).at(type(self).__name__)


def _take_step(optimizer: Optimizer, lr: Tensor, *gradients: Tensor | None) -> None:
    """Compiled even for an eager update, so that it is one pass over memory, in place, and all or nothing."""
    optimizer.check_settings()
    step = optimizer.step + 1
    count, updates = step.astype(pt.float64), [(optimizer.step, step)]
    for param, grad, *state in zip(optimizer.params, gradients, *optimizer.state.values(), strict=True):
        if grad is None or not param.trainable:
            continue
        if grad.shape != param.shape or grad.dtype.kind != "float":
            raise InvalidArgument(f"a gradient is {grad._value.spec}, but its parameter is {param._value.spec}")
        wide = param.dtype.widened
        results = optimizer.rule(lr, count, param.astype(wide), grad.astype(wide), *[x.read() for x in state])
        updates += zip([param, *state], results, strict=True)
    for variable, new in updates:
        variable.assign(new.astype(variable.dtype))


def _outer_leaves(params: Any) -> list[Any]:
    """The leaves outside any module. One inside may be a constant, such as a mask."""
    return tree.flatten(params, tree.is_container)[0]


class _Layouts:
    """The shapes of tree in which gradients may come, by the type of their root, and each parameter's place there."""

    def __init__(self, params: list[Variable], given: Any) -> None:
        self.by_type: dict[type, tuple[tree.Structure, list[int]]] = {}
        for each in (params, given.owner if isinstance(given, Parameters) else params, given):
            leaves, structure = tree.flatten(each := _as_transforms_give(each))
            places = {id(leaf): place for place, leaf in enumerate(leaves)}
            if all(id(param) in places for param in params):  # a user may have added to the owner's list
                self.usual = self.by_type[type(each)] = structure, [places[id(param)] for param in params]

    def gradients(self, grads: Any) -> list[Tensor | None]:
        structure, places = self.by_type.get(type(grads), self.usual)
        leaves = tree.matching_leaves(structure, grads)
        return [x if x is None or type(x) is Tensor else pt.asarray(x) for x in map(leaves.__getitem__, places)]


def _as_transforms_give(params: Any) -> Any:
    """The same tree, in which the result of `.parameters()` has become a plain list."""
    return tree.map(lambda leaf: leaf, params)


def require_at_least_zero(**settings: float) -> None:
    for name, setting in settings.items():
        if not setting >= 0:
            raise InvalidArgument(f"{name} must be at least 0, not {setting}")


def without_subnormals(x: Tensor) -> Tensor:
    """A dead unit's running average decays to a subnormal and sticks there, which some CPUs compute very slowly."""
    return pt.where(abs(x) < float(np.finfo(x.dtype.dtype).smallest_normal), 0, x)

"""What all optimizers share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import plait as pt
from plait.array import tree
from plait.array.containers import Container, Parameters
from plait.array.convert import as_tensor, scalar_beside
from plait.array.tensor import Tensor
from plait.array.variable import Variable
from plait.base.errors import Error, InvalidArgument

Rate = float | Tensor | Callable[[Tensor], Any]


class Optimizer(Container):
    """Updates the trainable variables of `params`, which is any tree. `lr` may be a function of the step, from 0."""

    def __init__(self, params: Any, lr: Rate, slots: int) -> None:
        leaves = tree.leaves(params)
        if any(type(leaf) is Tensor for leaf in tree.flatten(params, tree.is_container)[0]):
            raise InvalidArgument("a parameter is a plain tensor; wrap it in pt.Variable").at(type(self).__name__)
        self.params = list({id(x): x for x in leaves if isinstance(x, Variable) and x.trainable}.values())
        if not self.params:
            raise InvalidArgument("there is no trainable variable among the parameters").at(type(self).__name__)
        self.lr = lr
        self.step = Variable(pt.zeros((), dtype=pt.int64, device=self.params[0].device), trainable=False)
        self.state = [
            [Variable(pt.zeros_like(param, dtype=param.dtype.widened), trainable=False) for _ in range(slots)]
            for param in self.params
        ]
        trees = [list(params), params.owner] if isinstance(params, Parameters) else [params]
        trees += [params.parameters()[:]] if isinstance(params, Container) and hasattr(params, "parameters") else []
        self._gather = _Gatherer(self.params, trees)

    def rule(self, lr: Tensor, step: Tensor) -> Callable[..., Sequence[Tensor]]:
        """For one step, counted from 1: a function from a parameter, its gradient and its state to the new ones."""
        raise NotImplementedError

    def update(self, grads: Any) -> None:
        """Take one step. `grads` has the structure of the parameters; None leaves that one as it is."""
        try:
            gradients = self._gather(grads)
        except Error as error:
            raise error.at(f"{type(self).__name__}.update") from None
        lr = self.lr(self.step.read()) if callable(self.lr) else self.lr
        precise = pt.Spec((), pt.float64, self.step.device)
        rule = self.rule(
            pt.astype(lr, pt.float64) if isinstance(lr, Tensor) else scalar_beside(lr, precise), self.step + 1
        )
        for param, gradient, state in zip(self.params, gradients, self.state, strict=True):
            if gradient is not None:
                for variable, new in zip([param, *state], rule(param, gradient, *state), strict=True):
                    variable.assign(new)
        self.step.assign_add(1)


class _Gatherer:
    """Picks each parameter's gradient from a tree shaped like one of `trees`, and checks all before any is used."""

    def __init__(self, params: list[Variable], trees: list[Any]) -> None:
        self.shapes = [param.shape for param in params]
        self.layouts = []
        for each in trees:
            leaves, structure = tree.flatten(each)
            places = {id(leaf): position for position, leaf in enumerate(leaves)}
            self.layouts.append((structure, [places[id(param)] for param in params]))

    def __call__(self, grads: Any) -> list[Tensor | None]:
        structure, places = next((each for each in self.layouts if each[0].type is type(grads)), self.layouts[0])
        leaves = tree.matching_leaves(structure, grads)
        gradients = [None if leaves[place] is None else as_tensor(leaves[place]) for place in places]
        for gradient, shape in zip(gradients, self.shapes, strict=True):
            if gradient is not None and (gradient.shape != shape or gradient.dtype.kind != "float"):
                raise InvalidArgument(
                    f"a gradient is {gradient._value.spec}, but its parameter is floats of shape {shape}"
                )
        return gradients


def without_subnormals(x: Tensor) -> Tensor:
    """A dead unit's running average decays to a subnormal and sticks there, which some CPUs compute very slowly."""
    return pt.where(abs(x) < float(np.finfo(x.dtype.dtype).smallest_normal), 0, x)

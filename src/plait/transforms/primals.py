"""The arguments of a function that is differentiated, in either mode."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from plait.array import ties, tree
from plait.array.convert import as_tensor, operands
from plait.array.elementwise import astype
from plait.array.tensor import Tensor
from plait.array.variable import Variable
from plait.base.errors import InvalidArgument
from plait.core.state import Frame
from plait.core.value import Value
from plait.transforms.rules import is_inexact

_NUMBERS = (Tensor, np.ndarray, np.generic, int, float, complex)
_LEAF = tree.flatten(0)[1]


class Primals:
    """A tree whose inputs are wrapped by `watch(position, value)`.

    Variables are rebound in the frame instead, so that a read through a closure is differentiated too.
    """

    def __init__(self, primals: Any, frame: Frame, watch: Callable[[int, Value], Value], name: str) -> None:
        self.watched: dict[int, Value] = {}
        """By the position of the leaf. A variable that is at two places has one value."""
        self.leaves: list[Any] = []
        outer, outline = tree.flatten(primals, tree.is_container)
        structures: list[tree.Structure] = []
        given, is_copy = [], False
        for node in outer:
            if tree.is_container(node):
                leaves, structure = tree.flatten(node)
                new = self._watch(leaves, _inputs_of(leaves), frame, watch)
                is_copy |= new is not leaves
                given.append(node if new is leaves else structure.unflatten(new))
            elif isinstance(node, _NUMBERS) and is_inexact(tensor := as_tensor(node)):
                structure = _LEAF
                given += self._watch([tensor], [0], frame, watch)
            else:
                what = as_tensor(node)._value.spec if isinstance(node, _NUMBERS) else type(node).__name__
                raise InvalidArgument(f"only floats have derivatives, and an input is {what}").at(name)
            structures.append(structure)
        self.given, rest = outline.unflatten(given), iter(structures)
        is_flat = all(structure is _LEAF for structure in structures)
        self.structure: Any = outline if is_flat else outline.transform(None, lambda _: next(rest))
        if is_copy or ties.has_ties(self.leaves):  # in a copy, each place is an input of its own
            self.structure = ties.noted(self.structure, self.leaves)

    def _watch(
        self, leaves: list[Any], places: Iterable[int], frame: Frame, watch: Callable[[int, Value], Value]
    ) -> list[Any]:
        """The leaves that the function should get: the same list, if those at `places` are all variables."""
        given, start = leaves, len(self.leaves)
        self.leaves += leaves
        for n in places:
            leaf = leaves[n]
            if isinstance(leaf, Variable):
                if leaf._cell not in frame.bound:
                    frame.bound[leaf._cell] = watch(start + n, leaf._value)
                self.watched[start + n] = frame.bound[leaf._cell]
            else:
                self.watched[start + n] = watch(start + n, leaf._value)
                given = list(leaves) if given is leaves else given
                given[n] = Tensor(self.watched[start + n])
        return given


def _inputs_of(leaves: list[Any]) -> Iterator[int]:
    """In a module, the trainable variables; or the tensors, if it is a copy that has no variables."""
    has_variables = any(isinstance(leaf, Variable) for leaf in leaves)
    for position, leaf in enumerate(leaves):
        is_input = isinstance(leaf, Variable) and leaf.trainable if has_variables else isinstance(leaf, Tensor)
        if is_input and is_inexact(leaf):
            yield position


def tangent_for(value: Value, given: Any, what: str) -> Value:
    """A tangent or cotangent from the user, in the dtype of the value that it belongs to."""
    tangent = operands(Tensor(value), given)[1]
    if tangent.shape != value.shape:
        raise InvalidArgument(f"a {what} of shape {tangent.shape} does not match {value.spec}")
    return astype(tangent, value.dtype)._value

"""The base of layers and models."""

from collections.abc import Iterator
from typing import Any, Self

from plait.array import tree
from plait.array.containers import Container, Parameters
from plait.array.variable import Variable


class Module(Container):
    """A tree of variables, made of whatever its attributes hold. Subclasses define `__call__`."""

    training = True

    def parameters(self) -> list[Variable]:
        """The trainable variables, each once."""
        found = {id(leaf): leaf for leaf in tree.leaves(self) if isinstance(leaf, Variable) and leaf.trainable}
        return Parameters(found.values(), self)

    def modules(self) -> Iterator["Module"]:
        """This module and all those inside it."""
        yield self
        for leaf in tree.flatten(self, lambda node: isinstance(node, Module) and node is not self)[0]:
            if isinstance(leaf, Module) and leaf is not self:
                yield from leaf.modules()

    def train(self, mode: bool = True) -> Self:
        """Set `training` here and in every module inside."""
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __call__")

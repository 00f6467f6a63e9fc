"""The base of layers and models."""

import reprlib
import textwrap
from collections.abc import Callable
from typing import Any, Self

from plait.array import tree
from plait.array.containers import Container, Parameters
from plait.array.tensor import Tensor
from plait.array.variable import Variable
from plait.base import dtypes
from plait.base.errors import InvalidArgument, Unimplemented


class Module(Container):
    """A tree of variables, made of whatever its attributes hold. Subclasses define `__call__`.

    Variables and modules may be shared. A module may not hold one that holds it.
    """

    training = True

    def parameters(self) -> list[Variable]:
        """The trainable variables, each once. Integers cannot be trained."""
        found = {id(leaf): leaf for leaf in tree.leaves(self) if isinstance(leaf, Variable)}
        return Parameters([x for x in found.values() if x.trainable and x.dtype.kind in dtypes.INEXACT], self)

    def modules(self) -> list["Module"]:
        """This module and all those inside it, each once."""
        found: dict[int, Module] = {}

        def visit(node: Any) -> bool:
            is_repeat = id(node) in found
            if isinstance(node, Module):
                found[id(node)] = node
            return is_repeat

        tree.leaves(self)  # makes every class of module known as a node, so that one pass visits them all
        tree.flatten(self, is_leaf=visit)
        return list(found.values())

    def train(self, mode: bool = True) -> Self:
        """Set `training` here and in every module inside."""
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise Unimplemented("a module must define __call__").at(type(self).__name__)

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        shown = [name for name in vars(self) if not name.startswith("_") and name != "training"]
        fields = [f"{name}={_describe(getattr(self, name))}" for name in shown]
        return _bracketed(f"{type(self).__name__}(", fields, ")")


def _describe(held: Any) -> str:
    if isinstance(held, Tensor):
        return f"{held.dtype}{list(held.shape)}"
    if isinstance(held, Module):
        return repr(held)
    if isinstance(held, list | tuple) and any(isinstance(item, Module | Tensor) for item in held):
        return _bracketed("[", [_describe(item) for item in held], "]")
    if isinstance(held, dict) and any(isinstance(item, Module | Tensor) for item in held.values()):
        return _bracketed("{", [f"{key!r}: {_describe(item)}" for key, item in held.items()], "}")
    return getattr(held, "__name__", None) or reprlib.repr(held)


def _bracketed(start: str, items: list[str], end: str) -> str:
    line = f"{start}{', '.join(items)}{end}"
    lines = textwrap.indent("".join(f"{item},\n" for item in items), "  ")
    return line if len(line) <= 110 and "\n" not in line else f"{start}\n{lines}{end}"


class Sequential(Module):
    """Applies its `layers` in turn. Each is a module or a plain function."""

    def __init__(self, *layers: Callable[[Any], Any]) -> None:
        if not all(map(callable, layers)):
            raise InvalidArgument("each argument must be a module or a function; spread a list with *").at("Sequential")
        if classes := [layer.__name__ for layer in layers if isinstance(layer, type) and issubclass(layer, Module)]:
            raise InvalidArgument(f"{classes[0]} is a class; make a layer with {classes[0]}(...)").at("Sequential")
        self.layers = [layer if isinstance(layer, Module) else Apply(layer) for layer in layers]

    def __call__(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x


class Apply(Module):
    """A function as a module, so that it is no leaf of the tree that holds it."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __call__(self, x: Any) -> Any:
        return self.function(x)

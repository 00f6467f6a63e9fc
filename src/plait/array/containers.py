"""The base of objects that are trees of variables."""

from collections.abc import Iterable
from typing import Any


class Container:
    """To `pt.tree` and the transforms, its children are the attributes that hold tensors or other containers.

    `pt.function` takes one by identity, and watches the attributes that it reads. A copy with no variables, such as
    a gradient, is a value like any other tree.
    """


class Parameters(list[Any]):
    """A container's trainable variables. Knowing their `owner` lets an optimizer take the owner's gradient too."""

    def __init__(self, variables: Iterable[Any], owner: Container) -> None:
        super().__init__(variables)
        self.owner = owner

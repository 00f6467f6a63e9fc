"""A finished graph in the form of a Python function, so that `pt.function` can take one."""

from typing import Any

from plait.array.tensor import Tensor
from plait.base.errors import InvalidArgument
from plait.core.graph import Graph


class Replay:
    """Takes the graph's inputs by position or name. Gives its one output, or else a tuple of them."""

    def __init__(self, graph: Graph) -> None:
        graph.verify()
        self.graph, self.__qualname__ = graph, graph.name
        self.names = list(graph.input_names or (f"input{n}" for n in range(len(graph.inputs))))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        if len(given) != len(self.names) or list(kwargs) != self.names[len(args) :]:
            reason = f"its inputs are {self.names}, but it got {len(args)} by position and {list(kwargs)} by name"
            raise InvalidArgument(reason).at(self.graph.name)
        if not all(isinstance(x, Tensor) for x in given):
            raise InvalidArgument("each input must be one tensor").at(self.graph.name)
        results = tuple(map(Tensor, self.graph.replay([x._value for x in given])))
        return results[0] if len(results) == 1 else results

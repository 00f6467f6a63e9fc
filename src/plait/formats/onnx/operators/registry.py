"""The table of operators. Each is a function whose parameters are the node's inputs, and then its attributes by name.

Annotations say in what form it takes each. Defaults of attributes come from ONNX's schema for the file's opset. The
keywords `version` and `outputs` give it the version of that schema and the number of outputs that are asked for.
"""

import inspect
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias, TypeVar

from plait.array.tensor import Tensor
from plait.base.cache import cached_property
from plait.formats.onnx import folding
from plait.formats.symbolic import values
from plait.formats.symbolic.values import Value

NEWEST_OPSET = 29
"""A later version of an operator may mean something else, so it runs only if it has a function body."""

Sizes: TypeAlias = Annotated[Any, values.sizes]
"""An input's elements as a list, which may hold symbolic sizes."""
Size: TypeAlias = Annotated[Any, lambda value: values.only(values.sizes(value))]
Numbers: TypeAlias = Annotated[Any, values.numbers]
Number: TypeAlias = Annotated[Any, lambda value: values.only(values.numbers(value))]
Raw: TypeAlias = Any
"""An input as it is: a tensor, a `Known`, a sequence or None."""

F = TypeVar("F", bound=Callable[..., Any])


def without_none(annotation: Any) -> Any:
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return typing.get_args(annotation)[0]
    return annotation


@dataclass(eq=False)
class Operator:
    kind: str
    fn: Callable[..., Any]
    folds: bool

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.fn).parameters)

    @cached_property
    def _readers(self) -> list[Callable[[Value], Any] | None]:
        forms = [without_none(p.annotation) for p in self.parameters.values() if p.kind <= p.VAR_POSITIONAL]
        plain = {Any: None, Tensor: values.tensor, inspect.Parameter.empty: values.tensor}
        return [plain[form] if form in plain else getattr(form, "__metadata__", [values.tensor])[0] for form in forms]

    def _reader(self, position: int) -> Callable[[Value], Any] | None:
        return self._readers[min(position, len(self._readers) - 1)]

    def is_setting(self, position: int) -> bool:
        """Whether that input's values are needed while tracing."""
        return self._reader(position) not in (None, values.tensor)

    def __call__(self, inputs: list[Value], attrs: dict[str, Any]) -> Sequence[Value]:
        def run(given: Sequence[Value]) -> Sequence[Value]:
            arguments = [x if x is None or not (read := self._reader(n)) else read(x) for n, x in enumerate(given)]
            results = self.fn(*arguments, **attrs)
            return results if isinstance(results, tuple) else (results,)

        return (self.folds and folding.folded(self.kind, inputs, attrs, run)) or run(inputs)


OPERATORS: dict[str, Operator] = {}


def operator(*kinds: str, folds: bool = True) -> Callable[[F], F]:
    """Register a function that gives one value or a tuple. With `folds`, small constant inputs are computed once."""

    def register(fn: F) -> F:
        OPERATORS.update({kind: Operator(kind, fn, folds) for kind in kinds})
        return fn

    return register

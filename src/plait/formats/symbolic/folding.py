"""Computes, while tracing, the nodes whose inputs are small constants or sizes. Shapes stay symbolic that way."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plait.array.tensor import Tensor
from plait.base.dims import Dim, Undecidable
from plait.base.dtypes import DType
from plait.base.errors import FailedPrecondition
from plait.core.trace import trace
from plait.formats.symbolic.values import Known, Value, tensor, untraced

_SMALL = 1024  # elements

Run = Callable[[Sequence[Value]], Sequence[Value]]


def is_small(count: Dim) -> bool:
    return isinstance(count, int) and count <= _SMALL


def is_foldable(inputs: Sequence[Value]) -> bool:
    given = [value for value in inputs if value is not None]
    return bool(given) and all(isinstance(value, Known) and value.size <= _SMALL for value in given)


def is_symbolic(inputs: Sequence[Value]) -> bool:
    return any(isinstance(value, Known) and value.is_symbolic for value in inputs)


def computed(run: Run, inputs: Sequence[Value]) -> list[Known] | None:
    """The results for constant inputs, unless they are large."""
    with untraced():
        try:  # traced first, so that nothing large is computed only to be dropped
            graph, constants = trace(lambda: [tensor(value)._value for value in run(inputs)], [], records_lines=False)
            if any(value.spec.size > _SMALL for value in graph.outputs):
                return None
            results = list(map(Tensor, graph.replay(constants)))
        except FailedPrecondition:  # the shapes depend on the values
            results = [tensor(value) for value in run(inputs)]
        return [Known(x.numpy()) for x in results] if all(x.size <= _SMALL for x in results) else None


def moved(run: Run, inputs: Sequence[Any], sources: slice) -> list[Known] | None:
    """For a node that only rearranges the elements of some inputs: number those, and see which number goes where."""
    items: list[Dim] = []
    dtype, numbered = inputs[sources][0].dtype, list(inputs)
    for n in range(len(inputs))[sources]:
        numbered[n] = Known(np.arange(len(items), len(items) + inputs[n].size).reshape(inputs[n].shape))
        items += inputs[n].array.ravel().tolist()
    if is_symbolic(numbered) or not (results := computed(run, numbered)):
        return None
    return [Known(np.array(items, object)[result.array], dtype) for result in results]


def elementwise(rule: Callable[..., Any], inputs: Sequence[Any], dtype: DType) -> list[Known] | None:
    """`rule` of the sizes at each position, or None if only a call can tell."""
    try:
        return [Known(np.frompyfunc(rule, len(inputs), 1)(*[value.array.astype(object) for value in inputs]), dtype)]
    except (Undecidable, OverflowError):
        return None

"""Calls to Python from inside a compiled or transformed function."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plait.array import tree
from plait.array.convert import as_tensor, asarray
from plait.array.promotion import SCALARS, result_type
from plait.array.tensor import Tensor
from plait.base.errors import InvalidArgument
from plait.core.op import Op, register
from plait.core.spec import Spec


def _kernel(*arrays: np.ndarray, fn: Callable[..., Sequence[np.ndarray]], specs: tuple[Spec, ...]) -> Any:
    # The arrays may be memory that the running program will use again. A new context has NumPy's warnings on.
    return contextvars.Context().run(fn, [array.copy() for array in arrays], specs)


host_call = register(Op("callback", lambda *inputs, fn, specs: specs, _kernel, has_effect=True, many_results=True))


def _as_result(leaf: Any, spec: Spec) -> np.ndarray:
    """A copy, since the function may keep what it returned."""
    is_number = isinstance(leaf, SCALARS) and result_type(spec.dtype, leaf) is spec.dtype
    tensor = asarray(leaf, dtype=spec.dtype if is_number else None)
    if not tensor._value.spec.fits(spec):
        raise InvalidArgument(f"the function gave {tensor._value.spec}, but its spec is {spec}")
    return tensor.numpy()


def callback(fn: Callable[..., Any], result_specs: Any, /, *args: Any) -> Any:
    """`fn(*args)`, with NumPy arrays in place of tensors, called when the program runs: compiled too, and in order.

    `result_specs` is a tree of `pt.Spec` or of tensors, whose shapes and dtypes the result has, or None for no result.
    Under `pt.vmap`, `fn` is called for each lane. It has no derivative unless `pt.custom_vjp` gives it one.
    """
    patterns, shape = tree.flatten(result_specs)
    if not callable(fn) or not all(isinstance(pattern, Spec | Tensor | np.ndarray) for pattern in patterns):
        raise InvalidArgument("it takes a function, and a tree of pt.Spec for its result").at("callback")
    leaves, structure = tree.flatten(args)
    places = [n for n, leaf in enumerate(leaves) if isinstance(leaf, Tensor | np.ndarray)]
    inputs = [as_tensor(leaves[n])._value for n in places]
    for n in places:
        leaves[n] = None  # a graph must not keep the tensors of the call that was traced

    def on_arrays(arrays: list[np.ndarray], specs: Sequence[Spec]) -> list[np.ndarray]:
        given = dict(enumerate(leaves)) | dict(zip(places, arrays, strict=True))
        result = fn(*structure.unflatten(given.values()))
        return list(map(_as_result, tree.matching_leaves(shape, result), specs)) if specs else []

    results = host_call(*inputs, fn=on_arrays, specs=tuple(Spec(pattern.shape, pattern.dtype) for pattern in patterns))
    return shape.unflatten(map(Tensor, results))

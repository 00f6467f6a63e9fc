"""Gradients of functions of trees."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plait.array import tree
from plait.array.convert import as_tensor, operands
from plait.array.elementwise import astype
from plait.array.tensor import Tensor
from plait.array.variable import Variable
from plait.base import dtypes
from plait.base.errors import Error, InvalidArgument
from plait.core import scope
from plait.core.state import Frame
from plait.core.value import Value, full
from plait.transforms.tape import Tape

_NUMBERS = (Tensor, np.ndarray, np.generic, int, float, complex)


class _Recording:
    """One run of a function under a tape. Variables are rebound, so that a read through a closure is watched too."""

    def __init__(self, fn: Callable[..., Any], primals: Sequence[Any], has_aux: bool) -> None:
        self.tape, self.frame = Tape(), Frame()
        self.inputs: list[Value | None] = []
        self.structures: list[tuple[list[Any], tree.Structure]] = []
        arguments = [self._watch(primal) for primal in primals]
        try:
            with scope.changed(frame=self.frame):
                result = fn(*arguments)
                if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                    raise InvalidArgument("with has_aux, the function must return a pair").at("grad")
                result, aux = result if has_aux else (result, None)
                leaves, self.structure = tree.flatten(result)
                self.outputs = [as_tensor(leaf)._value for leaf in leaves]
        finally:
            self.entries = self.tape.close()
        self.result = self.structure.unflatten([Tensor(self.tape.unwrap(value)) for value in self.outputs])
        self.aux = tree.map(lambda x: Tensor(self.tape.unwrap(x._value)) if type(x) is Tensor else x, aux)

    def _watch(self, primal: Any) -> Any:
        for leaf in tree.flatten(primal, tree.is_container)[0]:  # a module may hold counters and settings
            if not tree.is_container(leaf) and not (
                isinstance(leaf, _NUMBERS) and as_tensor(leaf).dtype.kind in dtypes.INEXACT
            ):
                what = as_tensor(leaf)._value.spec if isinstance(leaf, _NUMBERS) else type(leaf).__name__
                raise InvalidArgument(f"only floats have gradients, and an input is {what}").at("grad")
        leaves, structure = tree.flatten(primal)
        given = list(leaves)
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, Variable):
                if leaf._cell not in self.frame.bound:
                    self.frame.bound[leaf._cell] = self.tape.watch(leaf._value)
                self.inputs.append(self.frame.bound[leaf._cell])
            elif isinstance(leaf, _NUMBERS) and (
                isinstance(leaf, Tensor) or as_tensor(leaf).dtype.kind in dtypes.INEXACT
            ):
                self.inputs.append(watched := self.tape.watch(as_tensor(leaf)._value))
                given[position] = Tensor(watched)
            else:
                self.inputs.append(None)
        self.structures.append((leaves, structure))
        return primal if all(a is b for a, b in zip(leaves, given, strict=True)) else structure.unflatten(given)

    def commit(self) -> None:
        """Pass the function's assignments on."""
        for cell, value in self.frame.written.items():
            cell.write(self.tape.unwrap(value))
        for tensor, old in self.frame.rebound.values():
            new, tensor._value = tensor._value, old
            tensor._rebind(self.tape.unwrap(new))

    def pull_back(self, cotangents: Sequence[Value], entries: list[Any]) -> tuple[Any, ...]:
        sources = [value for value in self.inputs if value is not None]
        found, inputs = iter(self.tape.pull_back(entries, self.outputs, cotangents, sources)), iter(self.inputs)
        return tuple(
            structure.unflatten([leaf if next(inputs) is None else Tensor(next(found)) for leaf in leaves])
            for leaves, structure in self.structures
        )


def vjp(fn: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fn(*primals)`, and a function from a cotangent of that to a tuple of cotangents, one for each primal.

    With `has_aux`, `fn` returns a pair whose second part is not differentiated, and comes last here.
    """
    recording = _Recording(fn, primals, has_aux)
    recording.commit()

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        values = []
        try:
            for out, leaf in zip(recording.outputs, tree.matching_leaves(recording.structure, cotangent), strict=True):
                given = operands(Tensor(out), leaf)[1]
                if given.shape != out.shape:
                    raise InvalidArgument(f"a cotangent of shape {given.shape} does not match the result {out.spec}")
                values.append(astype(given, out.dtype)._value)
        except Error as error:
            raise error.at("vjp") from None
        return recording.pull_back(values, list(recording.entries))

    return (recording.result, pullback, recording.aux) if has_aux else (recording.result, pullback)


def value_and_grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that gives the scalar `fn(*args)` and its gradient for the arguments at `argnums`.

    A gradient has the structure of its argument. With `has_aux`, `fn` returns `(scalar, aux)` and so does the first
    part of the result.
    """
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(fn, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not all(-len(args) <= n < len(args) for n in positions) or len({n % len(args) for n in positions}) < len(
            positions
        ):
            raise InvalidArgument(f"argnums={argnums} does not name distinct ones of {len(args)} arguments").at("grad")

        def partial(*primals: Any) -> Any:
            given = list(args)
            for position, primal in zip(positions, primals, strict=True):
                given[position] = primal
            return fn(*given, **kwargs)

        recording = _Recording(partial, [args[position] for position in positions], has_aux)
        result = recording.result
        if not isinstance(result, Tensor) or result.shape or result.dtype.kind != "float":
            what = result._value.spec if isinstance(result, Tensor) else type(result).__name__
            raise InvalidArgument(f"the function must return a float with no axes, not {what}; sum it, or use vjp").at(
                "grad"
            )
        gradients = recording.pull_back([full(result._value.spec, 1)], recording.entries)
        recording.commit()
        return (result, recording.aux) if has_aux else result, gradients[0] if isinstance(argnums, int) else gradients

    return differentiated


def grad(fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the gradient of the scalar `fn(*args)`, and with `has_aux` the pair `(gradient, aux)`."""
    both = value_and_grad(fn, argnums, has_aux)

    @functools.wraps(fn, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient

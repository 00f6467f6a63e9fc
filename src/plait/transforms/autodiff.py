"""Gradients of functions of trees."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from plait.array import tree
from plait.array.convert import as_tensor
from plait.array.tensor import Tensor
from plait.base.errors import Error, InvalidArgument
from plait.core import scope
from plait.core.spec import Spec
from plait.core.state import Frame
from plait.core.value import Value, full
from plait.transforms.primals import Primals, tangent_for
from plait.transforms.rules import filled
from plait.transforms.staging import pass_on
from plait.transforms.tape import Tape


class _Recording:
    """One run of a function under a tape."""

    def __init__(self, fn: Callable[..., Any], primals: Sequence[Any], has_aux: bool) -> None:
        self.tape, self.frame = Tape(), Frame()
        self.primals = Primals(tuple(primals), self.frame, lambda _, value: self.tape.watch(value), "grad")
        try:
            with scope.changed(frame=self.frame):
                result = fn(*self.primals.given)
                if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                    raise InvalidArgument("with has_aux, the function must return a pair").at("grad")
                result, aux = result if has_aux else (result, None)
                leaves, self.structure = tree.flatten(result)
                self.outputs = [as_tensor(leaf)._value for leaf in leaves]
        finally:
            self.entries = self.tape.close()
        self.result = self.structure.unflatten([Tensor(self.tape.unwrap(value)) for value in self.outputs])
        self.aux = tree.map(self._unwrapped, aux) if has_aux else None

    def _unwrapped(self, leaf: Any) -> Any:
        return Tensor(self.tape.unwrap(leaf._value)) if type(leaf) is Tensor else leaf

    def commit(self) -> None:
        pass_on(self.frame, self.tape.unwrap)

    def pull_back(self, cotangents: Sequence[Value], entries: list[Any]) -> tuple[Any, ...]:
        """Tied weights get one tensor at all their places, so that a norm can count it once."""
        watched = self.primals.watched
        sources = list(dict.fromkeys(watched.values()))
        found = self.tape.pull_back(entries, self.outputs, cotangents, sources)
        gradients = dict(zip(sources, map(Tensor, filled(found, sources)), strict=True))
        return self.primals.structure.unflatten(
            gradients[watched[n]] if n in watched else _no_gradient(leaf) for n, leaf in enumerate(self.primals.leaves)
        )


def _no_gradient(leaf: Any) -> Any:
    return Tensor(full(Spec(leaf.shape, leaf.dtype, leaf.device), 0)) if isinstance(leaf, Tensor) else leaf


def vjp(fn: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fn(*primals)`, and a function from a cotangent of that to a tuple of cotangents, one for each primal.

    With `has_aux`, `fn` returns a pair whose second part is not differentiated, and comes last here.
    """
    recording = _Recording(fn, primals, has_aux)
    recording.commit()

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        try:
            pairs = zip(recording.outputs, tree.matching_leaves(recording.structure, cotangent), strict=True)
            values = [tangent_for(out, leaf, "cotangent") for out, leaf in pairs]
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
            is_pair = isinstance(result, tuple) and len(result) == 2 and not has_aux
            cure = "pass has_aux=True if the second item is extra" if is_pair else "sum it, or use vjp"
            raise InvalidArgument(f"the function must return a float with no axes, not {what}; {cure}").at("grad")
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

"""`pt.custom_vjp`: a function with a gradient of the user's own.

Directly under a tape, the rules are called as they are. Anywhere else they are traced, and travel with the op.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from plait.array import tree
from plait.array.convert import as_tensor
from plait.array.tensor import Tensor
from plait.base.errors import Error, FailedPrecondition, InvalidArgument, Unimplemented
from plait.core import dispatch, scope
from plait.core.state import Frame
from plait.core.value import Value
from plait.transforms import custom_op
from plait.transforms.control.homes import as_one_op, sent_home
from plait.transforms.control.public import Form
from plait.transforms.control.staged import Staged, changed_by, commit
from plait.transforms.primals import tangent_for
from plait.transforms.rules import Tangents, filled, is_inexact, parts
from plait.transforms.staging import pass_on
from plait.transforms.tape import Tape

MAX_ORDER = 3
"""Rules often call their own function, so tracing them must stop somewhere."""

_order = ContextVar("plait_rule_order", default=0)


class _Flat:
    """The tensors of a tree. All else in it stays as it is."""

    def __init__(self, given: Any) -> None:
        leaves, self.structure = tree.flatten(given)
        self.places = [n for n, leaf in enumerate(leaves) if isinstance(leaf, Tensor | np.ndarray)]
        self.values = [as_tensor(leaves[n])._value for n in self.places]
        self.leaves = dict(enumerate(leaves)) | dict.fromkeys(self.places)

    def tree(self, values: Sequence[Value]) -> Any:
        return self.structure.unflatten(
            (self.leaves | dict(zip(self.places, map(Tensor, values), strict=True))).values()
        )


class _Call:
    """The function and its rules, on the values of one call."""

    def __init__(self, custom: "CustomVjp", args: tuple[Any, ...]) -> None:
        self.custom, self.args = custom, _Flat(args)
        self.form = Form("custom_vjp", "the results of the function and its forward rule")

    def primal(self, *values: Value) -> list[Value]:
        return self.form.values(self.custom._fn(*self.args.tree(values)))

    def forward(self, *values: Value) -> list[Value]:
        """The results, and then the residuals."""
        if self.custom._rules is None:
            raise FailedPrecondition("the function has no rules; give them with defvjp").at("custom_vjp")
        result = self.custom._rules[0](*self.args.tree(values))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise InvalidArgument("the forward rule must return a pair: the result and the residuals").at("custom_vjp")
        self.residuals = _Flat(result[1])
        return self.form.values(result[0]) + self.residuals.values

    def backward(self, residuals: Sequence[Value], cotangents: Sequence[Value]) -> Tangents:
        assert self.custom._rules is not None
        line = scope.blamed()
        with scope.blaming(None):
            result = self.custom._rules[1](self.residuals.tree(residuals), self.form.tree(cotangents))
        try:
            leaves = _leaves_or_none(self.args.structure, result)
            return [
                None if leaves[n] is None or not is_inexact(value) else tangent_for(value, leaves[n], "cotangent")
                for n, value in zip(self.args.places, self.args.values, strict=True)
            ]
        except Error as error:
            raise error.at("the backward rule of custom_vjp", line) from None

    def record(self, tape: Tape) -> Sequence[Value] | None:
        """None if the function's closure holds values of an inner transform, which only a trace can find."""
        frame = Frame()
        with scope.changed(frame=frame):
            outputs = self.forward(*map(tape.unwrap, self.args.values))
        if any(value.handler.level > tape.level for value in outputs):
            for tensor, old in frame.rebound.values():
                tensor._value = old
            return None
        pass_on(frame, lambda value: value)
        results, residuals = parts(list(map(tape.unwrap, outputs)), len(self.form.specs))

        def pull(cotangents: Tangents) -> Tangents:
            # What the function read through its closure gets the ordinary gradient, by way of the inner results.
            return [*self.backward(residuals, filled(cotangents, results)), *cotangents]

        return tape.record([*self.args.values, *outputs[: len(results)]], results, pull)

    def stage(self) -> Sequence[Value]:
        specs = [value.spec for value in self.args.values]
        primal = Staged(self.primal, specs)
        count, token = len(primal.specs), _order.set(_order.get() + 1)
        try:
            forward, backward = self._stage_rules(count)
            failure = None
        except Exception as error:  # it matters only if the function is differentiated
            forward, backward, failure = primal, primal, error.with_traceback(None)
        finally:
            _order.reset(token)
        states = changed_by([primal, forward])

        def run_forward(*values: Value) -> list[Value]:
            results, residuals, updates = parts(forward.replay(values, states), count, len(forward.specs) - count)
            return [*results, *updates, *residuals]

        def run_backward(residuals: Sequence[Value], cotangents: Sequence[Value]) -> list[Value]:
            return backward.replay([*residuals, *cotangents[:count]], {})

        rules = failure or (run_forward, run_backward)
        with as_one_op():
            outputs = custom_op.attach(lambda *xs: primal.replay(xs, states), rules, self.args.values)
        results, updates = parts(sent_home(outputs, primal.homes(states)), count)
        commit(states, updates)
        return results

    def _stage_rules(self, count: int) -> tuple[Staged, Staged]:
        if _order.get() > MAX_ORDER:
            raise Unimplemented(f"traced rules have derivatives up to order {MAX_ORDER}").at("custom_vjp")
        args = self.args.values
        forward = Staged(self.forward, [value.spec for value in args])
        results, residuals = parts(forward.specs, count)
        backward = Staged(
            lambda *values: filled(self.backward(*parts(values, len(residuals))), args, map(is_inexact, args)),
            [*residuals, *results],
        )
        if backward.changed:
            raise Unimplemented("a traced backward rule cannot assign or draw; do that in the forward rule").at(
                "custom_vjp"
            )
        return forward, backward


def _leaves_or_none(structure: tree.Structure, cotangents: Any) -> list[Any]:
    """One for each leaf of the arguments. None may stand for a whole argument."""
    arguments = structure.children()
    if not isinstance(cotangents, tuple | list) or len(cotangents) != len(arguments):
        raise InvalidArgument(f"it must return a tuple with a cotangent for each of {len(arguments)} arguments")
    return [
        leaf
        for argument, given in zip(arguments, cotangents, strict=True)
        for leaf in ([None] * argument.num_leaves if given is None else tree.matching_leaves(argument, given))
    ]


class CustomVjp:
    """A function with a gradient of its own. See `pt.custom_vjp`."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        self._rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
        """`forward(*args)` gives `(result, residuals)`, and `backward(residuals, cotangent)` a tuple of cotangents.

        That has one for each argument, where None stands for zeros.
        """
        if not callable(forward) or not callable(backward):
            raise InvalidArgument("the rules must be functions").at("defvjp")
        self._rules = forward, backward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            bound = inspect.signature(self._fn).bind(*args, **kwargs)
            bound.apply_defaults()
            if bound.kwargs:
                raise InvalidArgument("its rules take every argument by position").at("custom_vjp")
            args = bound.args
        call = _Call(self, args)
        handler = dispatch.transform_for(call.args.values)
        if handler is None:
            return call.form.tree(call.primal(*call.args.values))
        results = call.record(handler) if isinstance(handler, Tape) and handler.is_open else None
        return call.form.tree(call.stage() if results is None else results)


def custom_vjp(fn: Callable[..., Any]) -> CustomVjp:
    """`fn`, with the gradient that its `defvjp(forward, backward)` gives in place of the usual one."""
    if not callable(fn):
        raise InvalidArgument(f"it takes a function, not {type(fn).__name__}").at("custom_vjp")
    return CustomVjp(fn)

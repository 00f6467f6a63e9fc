"""Branches and loops. Each compiles to a native one if its shapes stay fixed, and otherwise runs op by op."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

import plait as pt
from plait.array.tensor import Tensor
from plait.base.errors import FailedPrecondition, InvalidArgument, OutOfRange, ResourceExhausted
from plait.formats.onnx.body import Closure
from plait.formats.onnx.operators.registry import Raw, operator
from plait.formats.symbolic.sizes import fitted, is_negative
from plait.formats.symbolic.values import Known, Value, is_tracing, numbers, only, sizes, tensor

_MOST_UNROLLED = 256  # trips
_TRUE = Known(np.True_)


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    return list(map(tensor, values))


def _truth(flag: Value) -> bool:
    return bool(only(numbers(flag)))


@operator("If", folds=False)
def branch(flag: Raw, *, then_branch: Closure, else_branch: Closure) -> tuple[Value, ...]:
    if isinstance(flag, Known) or not is_tracing():
        return tuple((then_branch if _truth(flag) else else_branch)())
    try:
        return tuple(pt.cond(flag.reshape(()), lambda: _tensors(then_branch()), lambda: _tensors(else_branch())))
    except (InvalidArgument, OutOfRange) as error:  # the branches differ in shape, or one is not meant for these inputs
        raise FailedPrecondition(error.reason or str(error)) from None


@operator("Loop", folds=False)
def loop(limit: Raw = None, flag: Raw = None, *carries: Raw, body: Closure) -> tuple[Value, ...]:
    if is_tracing():
        try:
            return tuple(_native_loop(limit, flag, _tensors(carries), body))
        except (InvalidArgument, FailedPrecondition, ResourceExhausted):
            pass  # shapes change from trip to trip, or the results grow until a condition holds
    most, trips = None if limit is None else only(numbers(limit)), []
    for trip in itertools.count() if most is None else range(most):
        if flag is not None and not _truth(flag):
            break
        if is_tracing() and trip >= _MOST_UNROLLED:
            raise FailedPrecondition("its shapes change from trip to trip, and it has too many trips to unroll")
        going, *results = body(Known(np.int64(trip)), _TRUE if flag is None else flag, *carries)
        flag, carries = None if flag is None else going, tuple(results[: len(carries)])
        trips.append(_tensors(results[len(carries) :]))
    if trips or len(body.body.outputs) == 1 + len(carries):
        return *carries, *map(pt.stack, zip(*trips, strict=True))
    return *carries, *_counted_loop(0, None, _tensors(carries), body)[len(carries) :]


def _counted_loop(count: Any, flag: Value, carries: list[Tensor], body: Closure) -> list[Tensor]:
    def step(state: list[Tensor], _: None) -> tuple[list[Tensor], list[Tensor]]:
        going, *results = body(state[0], _TRUE, *state[1:])
        if flag is not None and not _truth(going):
            raise FailedPrecondition("it stops early")
        return [state[0] + 1, *_tensors(results[: len(carries)])], _tensors(results[len(carries) :])

    final, stacked = pt.scan(step, [pt.zeros((), dtype=pt.int64), *carries], length=0 if is_negative(count) else count)
    return [*final[1:], *stacked]


def _native_loop(limit: Value, flag: Value, carries: list[Tensor], body: Closure) -> list[Tensor]:
    if len(body.body.outputs) > 1 + len(carries):
        if flag is not None and not _truth(flag):
            return _counted_loop(0, None, carries, body)
        return _counted_loop(only(sizes(limit)), flag, carries, body)
    start = tensor(_TRUE if flag is None else flag)

    def goes_on(state: list[Tensor]) -> Tensor:
        return state[1].reshape(()) if limit is None else state[1].reshape(()) & (state[0] < tensor(limit).reshape(()))

    def step(state: list[Tensor]) -> list[Tensor]:
        going, *results = _tensors(body(*state))
        return [state[0] + 1, start if flag is None else going.reshape(start.shape), *results]

    return pt.while_loop(goes_on, step, [pt.zeros((), dtype=pt.int64), start, *carries])[2:]


@operator("Scan", folds=False)
def scan(
    *inputs: Tensor,
    body: Closure,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
) -> tuple[Tensor, ...]:
    def step(state: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = _tensors(body(*state, *items))
        return results[: len(state)], results[len(state) :]

    def settings(tensors: Sequence[Tensor], *lists: list[int] | None) -> Any:
        return zip(tensors, *[each or [0] * len(tensors) for each in lists], strict=True)

    def directed(x: Tensor, backwards: int) -> Tensor:
        return pt.flip(x, axis=0) if backwards else x

    given = settings(inputs[-num_scan_inputs:], scan_input_axes, scan_input_directions)
    sequences = [directed(pt.moveaxis(x, axis, 0), backwards) for x, axis, backwards in given]
    sequences = [fitted(x, 0, sequences[0].shape[0]) for x in sequences]
    final, stacked = pt.scan(step, list(inputs[:-num_scan_inputs]), sequences)
    made = settings(stacked, scan_output_axes, scan_output_directions)
    return *final, *[pt.moveaxis(directed(x, backwards), 0, axis) for x, axis, backwards in made]

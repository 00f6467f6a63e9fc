"""A compiled function that replaces a tensor in Python state raises, and leaves that state as it was."""

import dataclasses
from collections import deque
from types import SimpleNamespace

import pytest

import plait as pt
from plait.base.errors import FailedPrecondition

TOTAL = pt.ones(())


@dataclasses.dataclass(slots=True)
class Slotted:
    h: object


class Stateful(pt.nn.Module):
    def __init__(self):
        self.h = pt.ones(())

    def __call__(self, x):
        self.h = self.h + x


def in_global():
    def step(x):
        global TOTAL
        TOTAL = TOTAL + x

    return step, lambda: TOTAL


def in_cell():
    h = pt.ones(())

    def step(x):
        nonlocal h
        h = h + x

    return step, lambda: h


def in_attribute(holder):
    def step(x):
        holder.h = x * 2

    return step, lambda: holder.h


def in_item(holder, key):
    def step(x):
        holder[key] = (holder[key][0] + x, None)

    return step, lambda: holder[key][0]


CASES = {
    "global": in_global,
    "cell": in_cell,
    "module": lambda: ((module := Stateful()), lambda: module.h),
    "slot": lambda: in_attribute(Slotted(pt.ones(()))),
    "namespace": lambda: in_attribute(SimpleNamespace(h=pt.ones(()))),
    "dict": lambda: in_item({"h": (pt.ones(()), None)}, "h"),
    "list": lambda: in_item([(pt.ones(()), None)], 0),
    "deque": lambda: in_item(deque([(pt.ones(()), None)]), 0),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_replacing_a_tensor_raises_and_loses_nothing(case):
    step, read = case()
    before = read()
    with pytest.raises(FailedPrecondition, match=r"test_lost_state.py:\d+: .*stores a new tensor in .*pt.Variable"):
        pt.function(step)(pt.asarray(2.0))
    assert read() is before
    with pytest.raises(ZeroDivisionError):
        pt.function(lambda x: (step(x), 1 / 0))(pt.asarray(2.0))
    assert read() is before
    assert float(before) == 1


def test_an_update_in_place_is_repeated():
    holder = SimpleNamespace(h=pt.ones(()))

    @pt.function
    def step(x):
        holder.h += x

    for _ in range(3):
        step(pt.asarray(2.0))
    assert float(holder.h) == 7

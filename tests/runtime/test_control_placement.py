"""A traced branch, loop or rule leaves each result on the device where eager code does."""

import pytest
from device_table import through

import plait as pt
from plait.devices.cpu.device import Cpu


@pytest.fixture(params=["cpu", "gpu", "custom"])
def other(request, ctx):
    if request.param == "gpu":  # a CPU with the name and rank of a GPU
        device = Cpu(0, ctx)
        device.name, device.priority = pt.DeviceName.parse("/job:localhost/replica:0/task:0/device:FAST:0"), 1
        ctx.add_device(device)
        return device
    return through() if request.param == "custom" else ctx.devices()[1]


def predicate_alone(here, there):
    return pt.cond(there > 0, lambda: here * 2, lambda: -here)


def operands_alone(here, there):
    return pt.cond(here > 0, lambda x: x * 2, lambda x: -x, there)


def constants(here, there):
    return pt.cond(there > 0, lambda: 1.0, lambda: 2.0)


def one_on_each(here, there):
    return pt.cond(there > 0, lambda: (here * 2, there * 2), lambda: (here, there))


def nested(here, there):
    return pt.cond(here > 0, lambda: predicate_alone(here, there), lambda: here) + 1


def changed_in_place(here, there):
    copy = here + 1

    def bump():
        copy[...] = copy * 3

    pt.cond(there > 0, bump, lambda: None)
    return copy


def counted_loop(here, there):
    return pt.while_loop(lambda state: state[0] < 4, lambda state: (state[0] + 1, state[1] * 2), (here, there))


def scanned(here, there):
    return pt.scan(lambda carry, _: ((carry[0] + 1, carry[1] * 2), carry), (here, there), length=3)


def with_a_rule(here, there):
    pair = pt.custom_vjp(lambda a, b: (a * 2, b * 2))
    pair.defvjp(lambda a, b: ((a * 2, b * 2), None), lambda _, given: (given[0] * 2, given[1] * 2))
    return pair(here, there)


def described(results):
    return [(x.device, x.tolist()) for x in pt.tree.leaves(results)]


@pytest.mark.parametrize("policy", ["silent", "explicit"])
@pytest.mark.parametrize(
    "fn",
    [
        predicate_alone,
        operands_alone,
        constants,
        one_on_each,
        nested,
        changed_in_place,
        counted_loop,
        scanned,
        with_a_rule,
    ],
)
def test_results_are_where_eager_code_leaves_them(other, fn, policy):
    compiled = pt.function(fn)
    for sign in (1.0, -1.0):
        here, there = pt.asarray(sign), pt.asarray(3 * sign, device=other)
        with pt.placement(policy):
            assert described(compiled(here, there)) == described(fn(here, there))


def test_a_carry_follows_the_carry_that_feeds_it(ctx):
    def delayed(there):
        return pt.scan(lambda carry, _: ((carry[0] + 1, -carry[2], there * 2), None), (0, 0.0, 0.0), length=2)[0]

    there = pt.asarray(3.0, device=through())
    expected = [(ctx.devices()[0], 2), (there.device, -6), (there.device, 6)]
    assert described(pt.function(delayed)(there)) == described(delayed(there)) == expected


def test_the_device_of_a_predicate_does_not_compute_the_branches(ctx):
    device = through()
    flag, x = pt.asarray(True, device=device), pt.asarray(0.0)
    assert pt.function(lambda flag, x: pt.cond(flag, pt.exp, pt.sin, x))(flag, x).item() == 1
    assert not {"exp", "cond", "call"} & set(device.log)


def test_gradients_and_lanes_pass_through_the_moves(other):
    here, there = pt.asarray([1.0, 2.0]), pt.asarray([3.0, -3.0], device=other)
    mapped = pt.vmap(predicate_alone)
    assert described(mapped(here, there)) == described(pt.function(mapped)(here, there)) == [(here.device, [2, -2])]
    slope = pt.grad(lambda x: predicate_alone(x, there[0]))
    assert described(pt.function(slope)(here[0])) == described(slope(here[0])) == [(here.device, 2)]


def test_each_member_takes_its_own_branch(both):
    choose = pt.function(lambda ids, x: pt.cond(ids > 0, lambda: x * 2, lambda: -x))
    assert [part.item() for part in both.unpack(choose(both.device_ids(), pt.asarray(3.0)))] == [-3, 6]

"""Printing, the search for NaNs, and the profile."""

import json
import os

import numpy as np
import pytest

import plait as pt

A = pt.asarray
both = pytest.mark.parametrize("wrap", [lambda fn: fn, pt.function], ids=["eager", "compiled"])


def line_of(fn, offset):
    return f"test_debugging.py:{fn.__code__.co_firstlineno + offset}"


@both
def test_print_happens_at_each_call_and_lane(wrap, capsys):
    fn = wrap(pt.vmap(pt.grad(lambda x: (pt.debug.print("{{%s}} {:.1f} {v}", x, v=x[None]), x * x)[1])))
    fn(A([1.0, 2.0]))
    fn(A([3.0, 4.0]))
    assert capsys.readouterr().out == "".join(f"{{%s}} {n}.0 [{n}.]\n" for n in range(1, 5))


def test_print_refuses_to_drop_its_values():
    with pytest.raises(pt.errors.InvalidArgument, match="shows no value"):
        pt.debug.print("loss", A(1.0))


def forward(x):
    y = x - 2
    z = pt.log(y)
    return pt.sum(pt.sqrt(z) * 2)


def in_loop(x):
    def step(y, _):
        return pt.cond(y[0] > 5, pt.exp, lambda y: pt.sqrt(y - 2), y), None

    return pt.scan(step, x + 2, length=3)[0]


def backward(x):
    y = x - 1
    z = pt.sum(y * y)[None, None] @ pt.ones((1, 1))
    z = z @ pt.zeros((1, 1))
    return pt.sum(pt.sqrt(z))


@pytest.mark.parametrize(
    ("fn", "where"),
    [
        (forward, f"{line_of(forward, 2)}: log"),
        (pt.function(forward), f"{line_of(forward, 2)}: log"),
        (pt.grad(pt.function(forward)), f"{line_of(forward, 2)}: log"),
        (pt.vmap(pt.function(forward)), f"{line_of(forward, 2)}: log"),
        (in_loop, f"{line_of(in_loop, 2)}: sqrt"),
        (pt.function(in_loop), f"{line_of(in_loop, 2)}: sqrt"),
        (pt.grad(backward), rf"{line_of(backward, 3)} \(backward\): dot"),
        (pt.function(pt.grad(backward)), rf"{line_of(backward, 3)} \(backward\): dot"),
        (pt.grad(pt.function(backward)), rf"{line_of(backward, 3)} \(backward\): dot"),
    ],
)
def test_nans_names_the_op_and_the_forward_line(fn, where):
    x = A([1.0, 3.0])
    with pytest.raises(FloatingPointError, match=where), pt.debug.nans():
        fn(x)
    fn(x)


@both
def test_nans_lets_all_else_through_once(wrap, capsys):
    def fn(x):
        pt.debug.print("once")
        return pt.logsumexp(x[:2]), x + 1, pt.full((), np.nan), pt.grad(lambda y: pt.where(y > 0, pt.sqrt(y), y))(x[3])

    with pt.debug.nans():
        results = wrap(fn)(A([-np.inf, -np.inf, np.nan, 0.0]))
    assert (results[0].item(), results[3].item(), capsys.readouterr().out) == (-np.inf, 1, "once\n")


def test_a_nan_changes_no_variable():
    v = pt.Variable(-1.0)
    with pytest.raises(pt.debug.NanError), pt.debug.nans():
        pt.function(lambda: v.assign(pt.sqrt(v)))()
    assert v.item() == -1


def model(x):
    y = pt.tanh(x @ x)
    return pt.scan(lambda total, row: (total + pt.exp(row), None), y[0], y)[0]


def test_profile_lists_ops_functions_and_kernels(tmp_path):
    model.__qualname__ = 'a [bold]"name"\\'
    fn, x = pt.function(model), pt.ones((40, 40)).T
    expected = fn(x)
    with pt.profile() as profile:
        results = [fn(x + 0), fn(x)]
    fn(x)
    assert [each.tolist() for each in results] == [expected.tolist()] * 2
    add, _, call = profile.events
    assert (add.name, add.device, add.shapes, call.name) == ("add", "CPU:0", ((40, 40), ()), model.__qualname__)
    assert __file__ in add.line
    assert 0 < sum(kernel.duration for kernel in call.kernels) <= call.duration
    assert any(kernel.calls == 40 and line_of(model, 2) in kernel.line for kernel in call.kernels)
    rows = profile.table().splitlines()
    assert any(model.__qualname__ in row and line_of(model, 1) in row for row in rows)
    profile.save(tmp_path / "trace.json")
    slices = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    outer, *inner = slices[-1 - len(call.kernels) :]
    assert outer["name"] == model.__qualname__ and len(slices) == 3 + 2 * len(inner)
    assert all(outer["ts"] <= each["ts"] <= each["ts"] + each["dur"] <= outer["ts"] + outer["dur"] for each in inner)


def test_a_failed_save_of_a_profile_keeps_the_old_trace(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("no space")

    path = tmp_path / "new" / "trace.json"
    with pt.profile() as profile:
        pt.exp(A(1.0))
    profile.save(path)
    before = path.read_bytes()
    profile.events *= 2
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        profile.save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_observers_nest_and_see_the_backward_pass():
    x = A([1.0, 3.0])
    with pt.profile() as outer, pt.debug.nans(), pt.profile() as inner:
        pt.grad(lambda x: pt.sum(pt.exp(x)))(x)
    for profile in (outer, inner):
        assert [event.name for event in profile.events] == ["exp", "sum", "full", "backward(sum)", "backward(exp)"]

"""Errors point at the user's line, name the call, and change no variable."""

import numpy as np
import pytest

import plait as pt
from plait.base.errors import InvalidArgument, NotFound, OutOfRange

CASES = [
    (lambda m, i: m + pt.ones(3), InvalidArgument, "add(float32[2, 2], float32[3])"),
    (lambda m, i: pt.ones((2, 3)) @ m, InvalidArgument, "matmul(float32[2, 3], float32[2, 2])"),
    (lambda m, i: m & m, InvalidArgument, "bitwise_and(float32[2, 2], float32[2, 2])"),
    (lambda m, i: pt.sum(m, axis=2), InvalidArgument, "sum(float32[2, 2])"),
    (lambda m, i: pt.max(m[:0]), InvalidArgument, "max(float32[0, 2])"),
    (lambda m, i: m.reshape(3), InvalidArgument, "reshape(float32[2, 2])"),
    (lambda m, i: pt.concat([m, i]), InvalidArgument, "concat(float32[2, 2], int64[2])"),
    (lambda m, i: m[2], OutOfRange, "getitem(float32[2, 2])"),
    (lambda m, i: m[m], InvalidArgument, "getitem(float32[2, 2], float32[2, 2])"),
    (lambda m, i: m[i], OutOfRange, "(float32[2, 2], int64[2])"),
    (lambda m, i: m[-i], OutOfRange, "(float32[2, 2], int64[2])"),
    (lambda m, i: pt.ones((2, 70_000))[i], OutOfRange, "(float32[2, 70000], int64[2])"),
    (lambda m, i: m.__setitem__(i, 9), OutOfRange, "(float32[2, 2]"),
    (lambda m, i: m.__setitem__(0, pt.ones(3)), InvalidArgument, "setitem(float32[2, 2])"),
    (lambda m, i: m.assign(i), InvalidArgument, "assign(float32[2, 2])"),
    (lambda m, i: m.assign(pt.astype(m, pt.float64)), InvalidArgument, "assign(float32[2, 2])"),
    (lambda m, i: m.assign_add(pt.ones((3, 2, 2))), InvalidArgument, "float32[3, 2, 2]"),
    (lambda m, i: pt.check(i < 3, "why"), InvalidArgument, "check(bool[2])"),
]


@pytest.mark.parametrize("run", [lambda fn: fn, pt.function], ids=["eager", "compiled"])
@pytest.mark.parametrize(("fn", "error", "call"), CASES)
def test_an_error_names_the_line_and_the_call(run, fn, error, call):
    m, g = pt.Variable([[1.0, 2.0], [3.0, 4.0]]), run(fn)
    for _ in range(2):  # the second call takes the short cuts
        with pytest.raises(error) as caught:
            g(m, pt.asarray([0, 3]))
        message = str(caught.value)
        assert message.startswith(f"{__file__}:{fn.__code__.co_firstlineno}: ")
        assert call in message and " on CPU:0: " in message
        assert m.tolist() == [[1, 2], [3, 4]]


def test_each_error_is_also_a_builtin():
    builtins = {"InvalidArgument": ValueError, "OutOfRange": IndexError, "NotFound": FileNotFoundError}
    builtins |= {"DeadlineExceeded": TimeoutError, "ResourceExhausted": MemoryError, "Unavailable": ConnectionError}
    for name, builtin in builtins.items():
        assert issubclass(getattr(pt.errors, name), builtin) and issubclass(getattr(pt.errors, name), pt.errors.Error)


@pytest.mark.parametrize("run", [lambda fn: fn, pt.function], ids=["eager", "compiled"])
def test_a_result_too_large_to_allocate(run):
    with pytest.raises(pt.errors.ResourceExhausted, match=f"^{__file__}"):
        run(lambda x: pt.broadcast_to(x, (2**25, 2**25)) + 1)(pt.ones((1, 1)))


def test_numpys_lack_of_memory_is_ours():
    with pytest.raises(pt.errors.ResourceExhausted, match=f"^{__file__}.*sort"):
        pt.sort(pt.ones(2**50))


def test_an_array_may_stand_for_a_shape():
    for shape in [(2, 3), (3, 2)]:
        assert pt.reshape(pt.arange(6), np.array(shape)).shape == shape


def test_ops_by_name():
    m = pt.asarray([[1.0, 2.0], [3.0, 4.0]])
    cases = [
        ("matmul", [m, m], {}, [[[7, 10], [15, 22]]]),
        ("dot", [m, m], {}, [[[7, 10], [15, 22]]]),
        ("sum", [m], {"axis": 0}, [[4, 6]]),
        ("reduce_sum", [m], {"axes": [1]}, [[3, 7]]),
        ("concat", [m[0], m[1]], {}, [[1, 2, 3, 4]]),
        ("stack", [m[0], m[1]], {"axis": 1}, [[[1, 3], [2, 4]]]),
        ("unstack", [m], {}, [[1, 2], [3, 4]]),
        ("relu", [np.array([-1.0, 1.0])], {}, [[0, 1]]),
        ("check", [m > 0], {"message": "why"}, []),
    ]
    for name, inputs, attrs, expected in cases:
        results = pt.execute(name, inputs, attrs, device="CPU:0")
        assert type(results) is tuple and [x.tolist() for x in results] == expected, name
    assert pt.execute("add", [m, np.ones(2)])[0].dtype is pt.float64


@pytest.mark.parametrize(
    ("name", "count", "attrs", "error", "text"),
    [
        ("matmull", 2, {}, NotFound, "did you mean matmul"),
        ("devices", 0, {}, NotFound, "no op named"),
        ("grad", 1, {}, NotFound, "no op named"),
        ("matmul", 1, {}, InvalidArgument, "got 1 inputs"),
        ("dot", 3, {}, InvalidArgument, "got 3 inputs"),
        ("scale", 3, {}, InvalidArgument, "2"),
        ("sum", 1, {"axes": 0}, InvalidArgument, "axes"),
        ("sum", 1, {"axis": "rows"}, InvalidArgument, "axis"),
        ("reduce_sum", 1, {}, InvalidArgument, "axes"),
        ("reduce_sum", 1, {"axes": 1}, InvalidArgument, "axes"),
    ],
)
def test_a_bad_call_by_name(name, count, attrs, error, text):
    with pytest.raises(error, match=text):
        pt.execute(name, [pt.ones((2, 2))] * count, attrs)


def test_an_input_of_none():
    with pytest.raises(InvalidArgument, match="None"):
        pt.execute("add", [pt.ones(1), None])

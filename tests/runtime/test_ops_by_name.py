import dataclasses

import numpy as np
import pytest
from device_table import through

import plait as pt
from plait.base.errors import AlreadyExists, Internal, InvalidArgument, NotFound, Unimplemented


def test_results_are_a_tuple(ctx, m):
    cases = [
        ("matmul", [m, m], {}, [[[7, 10], [15, 22]]]),
        (pt.get_op("dot"), [m, m], None, [[[7, 10], [15, 22]]]),
        ("check", [m > 0], {"message": "why"}, []),
        ("top_k", [m], {"k": 1}, [[[2], [4]], [[1], [1]]]),
        ("astype", [m], {"dtype": "int8"}, [[[1, 2], [3, 4]]]),
        ("einsum", [m, m], {"subscripts": "ij,ij"}, [30]),
        ("clip", [m, 2, 3], {}, [[[2, 2], [3, 3]]]),
        ("clip", [m], {"max": 1}, [[[1, 1], [1, 1]]]),
        ("zeros", [], {"shape": [1]}, [[0]]),
        ("concat", [m[0], m[1], m[0, :1]], {}, [[1, 2, 3, 4, 1]]),
        ("trace", [m], {}, [5]),
    ]
    for op, inputs, attrs, expected in cases:
        results = pt.execute(op, inputs, attrs)
        assert type(results) is tuple and [x.tolist() for x in results] == expected, op
    assert pt.execute("add", [m, m.astype(pt.float64)], {})[0].dtype is pt.float64


def test_every_op_is_listed_and_described():
    names = pt.list_ops()
    assert {"matmul", "dot", "relu", "svd", "rfft", "scan", "all_reduce", "asarray"} <= set(names)
    assert not {"grad", "devices", "execute", "result_type"} & set(names)
    assert [pt.get_op(name).name for name in names] == sorted(set(names))
    with pytest.raises(NotFound, match="did you mean softmax"):
        pt.get_op("softmx")
    shapes = {
        name: (pt.get_op(name).inputs, pt.get_op(name).outputs) for name in ("matmul", "concat", "check", "gather")
    }
    assert shapes == {
        "matmul": (("x1", "x2"), ("result",)),
        "concat": (("*arrays",), ("result",)),
        "check": (("ok",), ()),
        "gather": (("x", "*indices"), ("result",)),
    }
    op = pt.get_op("sum")
    assert op.attrs["keepdims"] == (bool, False) and pt.get_op("top_k").attrs["k"].required
    with pytest.raises(dataclasses.FrozenInstanceError):
        op.name = "other"
    with pytest.raises(TypeError):
        op.attrs["axis"] = None


def test_a_bound_op(ctx, m, on_threads):
    axes, op = [0], pt.get_op("sum")
    call = op.bind({"axis": axes, "keepdims": True}, device="CPU:1")
    axes.append(1)
    results = on_threads(lambda n: call(m * n)[0], 4) + list(call([m]))
    assert [(x.tolist(), x.device) for x in results] == [([[4 * n, 6 * n]], call.device) for n in (0, 1, 2, 3, 1)]
    fresh = op.bind({})
    assert (call.device.index, fresh.device, fresh(m)[0].tolist(), fresh(m)[0].device.index) == (1, None, 10, 0)
    with pytest.raises(InvalidArgument, match="keepdims"):
        op.bind({"keepdims": "yes"})
    with pytest.raises(NotFound):
        op.bind({}, device="CPU:5")


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "text"),
    [
        ("matmul", "m", {}, r"takes \(x1, x2\) but got 1"),
        ("sum", "mm", {}, r"takes \(x\) but got 2"),
        ("add", "m-", {}, "input 1 must be a tensor, not None"),
        ("dot", "-m", {}, "input 0 must be a tensor, not None"),
        ("matmul", "mv", {}, r"float32\[2, 2\], float32\[3\]"),
        ("add", "mm", {"T": pt.float32}, "no attribute 'T'"),
        ("concat", "mm", {"N": 2}, "no attribute 'N'"),
        ("top_k", "m", {}, "'k' is missing"),
        ("top_k", "m", {"k": 1.5}, "'k' must be int"),
        ("sum", "m", {"keepdims": 1}, "'keepdims' must be bool"),
        ("sum", "m", {"axis": [0, "rows"]}, "'axis'"),
        ("cast", "m", {"dtype": "float5"}, "'dtype'"),
        ("pad", "m", {"pad_width": 1, "mode": "sideways"}, "mode='sideways'"),
        ("scatter", "mm", {"axis": 0, "mode": "multiply"}, "'mode'"),
        ("sum", "m", [0], "must be a dict"),
    ],
)
def test_a_bad_call(ctx, m, name, inputs, attrs, text):
    with pytest.raises(InvalidArgument, match=text):
        pt.execute(name, [{"m": m, "v": pt.ones(3), "-": None}[letter] for letter in inputs], attrs)


def test_attributes_are_copied(queued, gate, m):
    axes = [1, 0]
    gate.hold()
    results = [pt.execute(name, [m], {"axes": axes})[0] for name in ("transpose", "permute_dims")]
    axes.reverse()
    gate.set()
    assert [x.tolist() for x in results] == [[[1, 3], [2, 4]]] * 2


def same(x, *, factor=2.0):
    return x


plain = pt.register_op(pt.Op("test_plain", same, lambda x, factor: np.cumsum(x, dtype=x.dtype) * factor))
fused = pt.register_op(
    pt.Op(
        "test_fused",
        same,
        lambda x, factor: x * x * factor,
        vjp=lambda cotangent, inputs, result, factor: (cotangent * 2 * factor * inputs[0],),
        jvp=lambda tangents, inputs, result, factor: tangents[0] * 2 * factor * inputs[0],
        element=lambda index, x, factor: x(index) * x(index) * factor,
    )
)
halves = pt.register_op(
    pt.Op(
        "test_halves",
        lambda x: [pt.Spec((x.shape[0] // 2,), x.dtype)] * 2,
        lambda x: np.split(x, 2),
        vjp=lambda cotangents, inputs, results: (pt.concat(cotangents),),
        many_results=True,
    )
)


def test_an_op_of_a_kernel_and_a_shape_rule(ctx):
    x = pt.asarray([1.0, 2.0])
    assert "test_plain" in pt.list_ops() and pt.get_op("test_plain").attrs["factor"].default == 2
    assert pt.execute("test_plain", [x], {"factor": 3})[0].tolist() == [3, 9]
    assert pt.function(lambda x: plain(x) + 1)(x).tolist() == [3, 7]
    assert pt.vmap(plain)(pt.stack([x, -x])).tolist() == [[2, 6], [-2, -6]]
    assert plain(x.to_device(through())).tolist() == [2, 6]
    with pytest.raises(Unimplemented, match="test_plain"):
        pt.grad(lambda x: pt.sum(plain(x)))(x)
    assert pt.grad(lambda x: pt.sum(halves(x)[1] * 5))(x).tolist() == [0, 5]


def test_an_op_with_a_derivative_and_a_loop_form_fuses():
    x, g = pt.asarray([1.0, 2.0]), pt.function(lambda x: pt.sqrt(fused(x + 1, factor=4)))
    assert g(x).tolist() == [4, 6] and len(g.lower(x).kernels) == 1 and "call_host" not in g.lower(x).code
    assert pt.function(pt.grad(lambda x: pt.sum(fused(x))))(x).tolist() == [4, 8]
    pt.testing.check_grads(fused, x)


def test_a_bad_op_is_refused_or_named():
    for name in ("test_plain", "matmul", "dot"):
        with pytest.raises(AlreadyExists, match=name):
            pt.register_op(pt.Op(name, same, abs))
    for op in (abs, pt.Op("two words", same, abs), pt.Op("test_never", same, None)):
        with pytest.raises(InvalidArgument):
            pt.register_op(op)
    short = pt.register_op(pt.Op("test_short", lambda x: x, lambda x: x[:1]))
    vandal = pt.register_op(pt.Op("test_vandal", lambda x: x, lambda x: np.negative(x, out=x)))
    x = pt.asarray([1.0, 2.0])
    for run in (lambda fn: fn, pt.function):
        with pytest.raises(Internal, match=r"kernel of test_short gave \[float32\[1\]\]"):
            run(lambda x: short(x))(x)
        with pytest.raises(ValueError, match="read-only"):
            run(lambda x: vandal(x))(x)
    assert x.tolist() == [1, 2]

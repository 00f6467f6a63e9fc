import itertools
import math
import sys

import numpy as np
import op_table
import pytest
from msgspec.msgpack import decode as unpack
from msgspec.msgpack import encode as pack

import plait as pt
from plait.core.op import Op
from plait.core.trace import trace
from plait.core.value import PRIMITIVES
from plait.formats import graph_encoding
from plait.formats.capture import as_model
from plait.formats.graph_encoding import decode, decoder, encode, wire
from plait.formats.graph_encoding.encoder import live_nodes
from plait.transforms import control, custom_op

errors = pt.errors
F32, BOOL = ({"is": "dtype", "name": name} for name in ("float32", "bool"))
N = {"is": "symbol", "name": "n", "likely": 256}


def size(at):
    return {"is": "size", "at": at}


def inner(at):
    return {"is": "graph", "at": at}


def total(*terms):
    return {"is": "sum", "terms": terms}


def graph(inputs, nodes=(), outputs=(0,)):
    typed = [shape if isinstance(shape, tuple) else ("float32", shape) for shape in inputs]
    return ["graph", typed, [[*node, None][:4] for node in nodes], outputs, [], []]


def message(*graphs, sizes=(), lines=()):
    return pack([1, [sizes, lines, graphs]])


def one(op, attrs, inputs=([4],), sizes=()):
    """A graph of one node, which takes all the inputs."""
    return message(graph(inputs, [(op, list(range(len(inputs))), attrs)], [len(inputs)]), sizes=sizes)


def graph_of(fn, *specs):
    return as_model(fn, specs).graph


RELEASED_OPS = """
    abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_invert bitwise_left_shift bitwise_or
    bitwise_right_shift bitwise_xor ceil cholesky cofactors conj copysign cos cosh det divide dot equal erf erfc exp
    expm1 floor floor_divide from_parts hypot imag inv isin less less_equal log log10 log1p log2 logaddexp maximum
    minimum multiply negative nextafter not_equal pinv pow remainder round scale sech_squared sigmoid sign sin sinh
    slogdet solve sort sqrt stop_gradient subtract tan tanh trunc unscale where
"""


def test_every_primitive_can_travel_unless_it_is_tied_to_this_process():
    assert decoder._op("scan") is control.ops.scan and decoder._op("custom_vjp") is custom_op.custom_vjp
    assert all(wire.is_known(decoder._op(name).name) for name in [*wire._ATTRIBUTES, *RELEASED_OPS.split()])
    assert pt.ParallelDevice and pt.callback  # loads the modules of the ops that are tied to this process
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("plait.")]
    ours = {op.name for module in modules for op in vars(module).values() if isinstance(op, Op)} & PRIMITIVES.keys()
    assert {name for name in ours if not wire.is_known(name)} == {"callback", "pack", "unpack"}


@pytest.mark.parametrize("dtype", ["float32", "complex64", "uint64", "bool"])
def test_every_public_op_comes_back_as_it_was(dtype):
    for row in op_table.rows_for(dtype, traceable=True):
        original = graph_of(lambda *xs, row=row: pt.tree.leaves(row.call(pt, *xs)), *op_table.inputs(row, dtype))
        original = original.replace(nodes=live_nodes(original))
        copy = decode(data := encode(original))
        assert repr(copy) == repr(original)
        assert (copy.name, copy.input_names, copy.output_names) == (original.name, (), original.output_names)
        assert encode(copy) == data


def test_fills_keep_their_bits():
    fills = [(-0.0, "float32"), (math.nan, "float64"), (2**64 - 1, "uint64"), (-(2**63), "int64"), (True, "bool")]
    fills += [(complex(-0.0, math.inf), "complex128"), (10**30, "float64"), (b"\0\xff", "string")]
    original = graph_of(lambda: [pt.full((2,), fill, dtype=dtype) for fill, dtype in fills])
    for value, (fill, dtype) in zip(decode(encode(original)).replay([]), fills, strict=True):
        assert repr(value.payload.tolist()) == repr([float(fill) if dtype == "float64" else fill] * 2)


def test_symbolic_slices_are_not_refused_at_any_size():
    keys = [slice(*key) for key in itertools.product([None, 2, -3], [None, 4, -1], [1, 2, -1, -2])]

    def parts(x):
        padded = pt.pad(x, (1, 2))
        return [*[x[key] for key in keys], padded[::3], pt.grad(lambda x: pt.sum(x[2:] ** 2))(x), pt.argsort(x)]

    original = graph_of(parts, pt.Spec(["n"], pt.float32))
    copy = decode(data := encode(original))
    assert encode(copy) == data
    for length in range(7):
        x = pt.arange(length, dtype=pt.float32)
        copy.require_sizes(copy.bind([x._value.spec]))
        found = [value.payload.tolist() for value in copy.replay([x._value])]
        assert found == [y.numpy().tolist() for y in parts(x)]


def test_python_never_travels():
    def noisy(x):
        return pt.cond(x > 0, lambda: (pt.debug.print("{}", x), x)[1], lambda: x)

    with pytest.raises(errors.Unimplemented, match=r"test_graph_encoding.py:\d+.*pt.debug.print runs Python"):
        encode(graph_of(noisy, pt.Spec((), pt.float32)))
    for name in ("mine", "negative"):
        with pytest.raises(errors.Unimplemented, match="not Plait's own"):
            encode(trace(lambda x, name=name: [Op(name, lambda x: x, abs)(x)], [pt.Spec((), pt.float32)])[0])


def nested(depth):
    flag = ("bool", [])
    loops = [graph([flag], [("while_loop", [0], {"body": inner(n)})], [1]) for n in range(depth)]
    return message(graph([flag]), *loops)


def with_rules(forward, backward, count=1):
    attrs = {"count": count, "primal": inner(0), "rules": [inner(1), inner(2)]}
    return message(graph([[4]]), forward, backward, graph([[4]], [("custom_vjp", [0], attrs)], [1]))


def symbols(count):
    return [N | {"name": f"n{number}"} for number in range(count)]


REGION = {"starts": [0], "steps": [1], "shape": [2]}
SCAN = {"body": inner(0), "carries": 1, "sequences": 0, "length": 2, "reverse": False}
INVALID = {
    "truncated": b"",
    "trailing": one("negative", {}) + b"\0",
    "recursion": b"\x92\x01" + b"\x91" * 100_000,
    "length <= 1000000": b"\x92\x01\x93\xdd" + (2_000_000).to_bytes(4) + b"\0" * 2_000_000 + b"\x90\x90",
    "value 1 is not defined": message(graph([[4]], [("negative", [1], {})])),
    "value 5 is not defined": message(graph([[4]], [], [5])),
    "line 0 is not defined": message(graph([[4]], [("negative", [0], {}, 0)])),
    "size 0 is not defined": message(graph([[4]]), sizes=[total([1, [0]])]),
    "graph 0 is not defined": one("while_loop", {"body": inner(0)}, [("bool", [])]),
    "used twice": message(graph([], [], []), graph([("bool", [])], [("cond", [0], {"branches": [inner(0)] * 2})])),
    "no node uses": message(graph([[4]]), graph([[4]])),
    "takes 2 operands": one("add", {}, [[4]] * 3),
    "unknown field `out`": one("negative", {"out": 0}),
    "unknown field `sorter": one("searchsorted", {"side": "left", "sorter=print(1), x": 0}, [[4], [4]]),
    "missing required field `axes`": one("transpose", {}),
    "got `bool`": one("concat", {"axis": False}),
    "got `float`": one("reshape", {"shape": [4.0]}),
    "Invalid enum value": one("rfft", {"norm": "exit()"}),
    "negative size": message(graph([[-1]])),
    "identifier": message(graph([[size(0)]]), sizes=[N | {"name": "n\nimport os"}]),
    "of its own": message(graph([[size(0), size(1)]]), sizes=[N, N | {"likely": 1}]),
    "not that of any input": one("broadcast", {"shape": [size(0), 4]}, sizes=[N]),
    "divided by zero": message(graph([[size(0)]]), sizes=[N, {"is": "quotient", "left": size(0), "right": 0}]),
    "size is too large": message(graph([[4]]), sizes=[total([2**62, []]), total([1, [0, 0]])]),
    "reaches position 4": one("slice", REGION | {"starts": [3]}),
    "reaches position -1": one("place", {"starts": [0], "steps": [-1]}, [[4], [2]]),
    "argsort reaches outside": one("argsort", {"count": 5, "descending": False}),
    "at least 1": one("window", {"axis": 0, "windows": [[2, 0, 1]]}),
    "the windows of": one("fold", {"axis": 0, "windows": [[2, 1, 1]], "shape": [3]}, [[4, 2]]),
    "scan reaches outside": message(graph([[4]]), graph([[4]], [("scan", [0], SCAN | {"carries": 2})])),
    "differ": message(graph([[5]]), graph([[4]], [("scan", [0], SCAN)])),
    "rules do not fit": with_rules(graph([[4]]), graph([[4000]])),
    "do not fit its operands": with_rules(graph([[4000]]), graph([[4]])),
    "fewer than 2 operands": with_rules(graph([[4]]), graph([[4]]), 2),
    "must be 1 names": message([*graph([[4]])[:4], ["a", "b"], []]),
}
UNIMPLEMENTED = {
    "version 2": pack([2, {"anything": 1}]),
    r"\['callback', 'eval'\]": message(graph([[4]], [("eval", [0], {}), ("callback", [0], {})])),
    "dtype 'object'": message(graph([("object", [4])])),
}
EXHAUSTED = {
    "too large to allocate": one("broadcast", {"shape": [2**62, 4]}),
    "nested 64 deep": nested(65),
    "too complicated": message(  # its number of elements has 2 ** 40 terms
        graph([[size(40 + n) for n in range(40)]]), sizes=symbols(40) + [total([1, [n]], [1, []]) for n in range(40)]
    ),
    "named one is too complicated": message(  # the text of each is twice as long as the last one's
        graph([[4]]), sizes=symbols(2) + [{"is": "quotient", "left": size(n), "right": size(n + 1)} for n in range(90)]
    ),
}
REFUSALS = {errors.InvalidArgument: INVALID, errors.Unimplemented: UNIMPLEMENTED, errors.ResourceExhausted: EXHAUSTED}


@pytest.mark.parametrize(("kind", "reason"), [(kind, reason) for kind, cases in REFUSALS.items() for reason in cases])
def test_a_bad_graph_is_refused(kind, reason, monkeypatch):
    monkeypatch.setattr(decoder, "_FREE_STEPS", 1000)  # to be quick
    with pytest.raises(kind, match=reason):
        decode(REFUSALS[kind][reason])


def test_the_limits_are_where_they_are_said_to_be(monkeypatch):
    assert len(decode(nested(graph_encoding.MAX_DEPTH)).nodes) == 1
    assert len(decode(with_rules(graph([[4]]), graph([[4]]))).nodes) == 1
    with pytest.raises(errors.ResourceExhausted, match="67,108,864 bytes"):
        decode(bytes(graph_encoding.MAX_BYTES + 1))
    monkeypatch.setattr(decoder, "MAX_NODES", 10)
    with pytest.raises(errors.ResourceExhausted, match="may hold 10 ops"):
        decode(nested(11))


VECTOR = [[size(0)]]
UNPROVED = {  # the graph, a length that suits it, and one at which it would leave its memory
    "slice": (one("slice", REGION | {"starts": [6]}, VECTOR, [N]), 8, 7),
    "backwards": (one("slice", {"starts": [5], "steps": [-1], "shape": [size(0)]}, VECTOR, [N]), 6, 7),
    "place": (message(graph([[size(0)]], [("iota", [], {"shape": [9], "axis": 0}), ("cast", [1], {"dtype": F32}),
        ("place", [2, 0], {"starts": [0], "steps": [2]})], [3]), sizes=[N]), 5, 6),
    "empty place": (message(graph([[size(0)]], [("full", [], {"fill": 1, "shape": [size(1)], "dtype": F32}),
        ("place", [1, 0], {"starts": [5], "steps": [1]})], [2]), sizes=[N, total([2, [0]])]), 5, 0),
    "argsort": (one("argsort", {"count": 5, "descending": False}, VECTOR, [N]), 5, 4),
    "negative quotient": (one("slice", REGION | {"shape": [size(2)]}, VECTOR,
        [N, total([-1, [0]], [6, []]), {"is": "quotient", "left": size(1), "right": size(0)}]), 3, 7),
    "division by zero": (one("broadcast", {"shape": [size(1), size(0)]}, VECTOR,
        [N, {"is": "quotient", "left": 6, "right": size(0)}]), 3, 0),
    "overflow": (message(graph(VECTOR, [("broadcast", [0], {"shape": [size(1), size(0)]}),
        ("slice", [1], {"starts": [0, 0], "steps": [1, 1], "shape": [1, 1]})], [2]),
        sizes=[N, total([1, [0] * 63])]), 1, 2),
}  # fmt: skip


@pytest.mark.parametrize("name", UNPROVED)
def test_a_bound_that_cannot_be_proved_is_checked_at_each_call(name):
    data, good, bad = UNPROVED[name]
    decoded = decode(data)
    compiled = pt.function(decoded)
    outer = pt.function(lambda xs: pt.vmap(compiled)(xs), signature=[pt.Spec((2, "other"), pt.float32)])
    x = pt.arange(good, dtype=pt.float32)
    np.testing.assert_array_equal(compiled(x), decoded.replay([x._value])[0].payload)
    x = pt.zeros(bad)
    for call in (
        lambda: compiled(x),
        lambda: outer(pt.stack([x, x])),
        lambda: decoded.replay([x._value]),
        lambda: x.device.call(decoded, [x._value]),
    ):
        with pytest.raises((errors.InvalidArgument, errors.ResourceExhausted), match=r"negative|too large"):
            call()


def test_text_never_reaches_generated_code():
    text = 'marker"\n\\00 ); raise SystemExit # {0} %s'
    nodes = [("exp", [0], {}, 0), ("cast", [1], {"dtype": BOOL}, 0), ("check", [2], {"message": text}, 0)]
    record = unpack(pack(graph([[size(0)]], nodes, [1])))
    decoded = decode(message([text, *record[1:4], [text], [text]], sizes=[N | {"name": "marker"}], lines=[text]))
    compiled = pt.function(decoded)
    assert "marker" not in compiled.lower(pt.zeros(3)).code
    assert compiled(**{text: pt.zeros(3)}).numpy().tolist() == [1, 1, 1]
    with pytest.raises(errors.InvalidArgument) as caught:
        compiled(pt.asarray([-math.inf]))
    assert str(caught.value).count(text) == 2

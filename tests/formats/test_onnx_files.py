"""External data, and files that are damaged or built to do harm."""

import os
import random
from contextlib import suppress

import numpy as np
import pytest
from processes import python

import plait as pt
from plait.base.errors import DataLoss, InvalidArgument, NotFound, ResourceExhausted

onnx = pytest.importorskip("onnx")

WEIGHTS = np.float32([1, 2, 3])


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "my": 1]> {text}')


def write(path, model):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def with_external_weights(path, size=3, **fields):
    model = parsed("g (float[3] x) => (float[3] y) { y = Add(x, w) }")
    tensor = model.graph.initializer.add(name="w", dims=[size], data_type=1, data_location=onnx.TensorProto.EXTERNAL)
    for key, value in fields.items():
        tensor.external_data.add(key=key, value=str(value))
    return write(path, model)


def test_weights_are_found_beside_the_model_and_through_a_hubs_links(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with_external_weights(tmp_path / "m/net.onnx", location="w.bin", offset=4, length=12)
    (tmp_path / "m/w.bin").write_bytes(b"head" + WEIGHTS.tobytes())
    assert pt.load("m/net.onnx")([10, 10, 10])["y"].tolist() == [11, 12, 13]
    (tmp_path / "blobs").mkdir()
    for name, blob in (("net.onnx", "a"), ("w.bin", "b")):
        (tmp_path / "m" / name).rename(tmp_path / "blobs" / blob)
        (tmp_path / "m" / name).symlink_to(f"../blobs/{blob}")
    assert pt.load("m/net.onnx")([10, 10, 10])["y"].tolist() == [11, 12, 13]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"location": "../w.bin"}, "not inside"),
        ({"location": "{root}/w.bin"}, "not inside"),
        ({"location": "link.bin"}, "not inside"),
        ({"location": "up/w.bin"}, "not inside"),
        ({"location": "w\0.bin"}, "not inside"),
        ({"location": "w.bin", "offset": 13}, "that file has 12"),
        ({"location": "w.bin", "offset": -4}, "that file has 12"),
        ({"location": "w.bin", "offset": "x"}, "no number"),
        ({"location": "w.bin", "length": 8}, "needs 12"),
        ({"location": "w.bin", "size": 1 << 40}, "that file has 12"),
        ({}, "folder"),
    ],
)
def test_weights_are_never_read_from_elsewhere(tmp_path, fields, reason):
    fields = {key: value.format(root=tmp_path) if isinstance(value, str) else value for key, value in fields.items()}
    path = with_external_weights(tmp_path / "m/net.onnx", **fields)
    for folder in (tmp_path, path.parent):
        (folder / "w.bin").write_bytes(WEIGHTS.tobytes())
    (path.parent / "link.bin").symlink_to("../w.bin")
    (path.parent / "up").symlink_to("..")
    with pytest.raises(InvalidArgument, match=reason):
        pt.load(path)


def test_missing_and_oversized_files(tmp_path):
    with pytest.raises(NotFound, match=r"w\.bin"):
        pt.load(with_external_weights(tmp_path / "net.onnx", location="w.bin"))
    with open(path := tmp_path / "huge.onnx", "wb") as file:
        file.truncate(3 << 30)
    with pytest.raises(ResourceExhausted, match="2 GiB"):
        pt.load(path)


def test_large_weights_within_the_file_load_and_any_cut_is_noticed(tmp_path):
    model, rng = (
        parsed("g (int64 i) => (float[100] y) { a = Gather(w, i) b = Gather(v, i) y = Add(a, b) }"),
        random.Random(0),
    )
    w, v = np.arange(40_000, dtype=np.float32).reshape(2, 200, 100)
    model.graph.initializer.extend([onnx.numpy_helper.from_array(w, "w"), onnx.helper.make_tensor("v", 1, v.shape, v)])
    whole = (path := write(tmp_path / "net.onnx", model)).read_bytes()
    assert pt.load(path)(199)["y"].tolist() == (w + v)[199].tolist()
    for length in [0, 1, 2, 3, *rng.sample(range(len(whole)), 30), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(DataLoss, match=r"net\.onnx.*cut short"):
            pt.load(path)


def functions(count, body, last="y = Neg(x)"):
    bodies = [*[body.format(next=f"my.F{n + 1}") for n in range(count)], last]
    header = '<domain: "my", opset_import: ["": 21, "my": 1]>'
    return "{ y = my.F0(x) }" + "".join(f"{header} F{n} (x) => (y) {{ {text} }}" for n, text in enumerate(bodies))


@pytest.mark.parametrize(
    ("body", "error", "reason"),
    [
        ("{ a = Neg(y) y = Neg(a) }", InvalidArgument, "a cycle"),
        ("{ y = Neg(nowhere) }", InvalidArgument, "'nowhere', which nothing defines"),
        ("{ y = Neg(x) y = Abs(x) }", InvalidArgument, "'y' twice"),
        ("{ y = Add(x) }", InvalidArgument, "1 inputs"),
        ("{ y = Concat(x, x) }", InvalidArgument, "lacks its attribute axis"),
        ("{ y = Concat<axis = 0.5>(x, x) }", InvalidArgument, "wrong type"),
        ("<float[3] w = {1, 2}> { y = Add(x, w) }", DataLoss, "'w' does not fill"),
        (functions(2, "y = {next}(x)", "y = my.F0(x)"), InvalidArgument, "calls itself"),
        (functions(2000, "y = {next}(x)"), ResourceExhausted, "nested 32 deep"),
        (functions(25, "a = {next}(x) y = {next}(a)"), ResourceExhausted, "1,000,000 nodes"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_malformed_graphs(tmp_path, body, error, reason):
    with pytest.raises(error, match=reason):
        pt.load(write(tmp_path / "net.onnx", parsed(f"g (float[3] x) => (float[3] y) {body}")))


@pytest.mark.parametrize(
    "nodes",
    [
        "c = ConstantOfShape<value = int64[1] {1}>(many) y = Reshape(x, c)",
        "c = Expand(x, many) items = SplitToSequence(c) y = SequenceAt(items, zero)",
        "c = Expand(x, many) items = SplitToSequence<keepdims = 0>(c) y = SequenceAt(items, zero)",
    ],
)
def test_a_small_file_cannot_ask_for_a_huge_list(tmp_path, nodes):
    text = f"g (float[1] x) => (float[?] y) <int64[1] many = {{2000000}}, int64 zero = {{0}}> {{ {nodes} }}"
    with pytest.raises(ResourceExhausted, match="the limit is 1,000,000"):
        pt.load(write(tmp_path / "net.onnx", parsed(text)))([1.0])


def test_branches_nested_too_deep(tmp_path):
    model = parsed("g (bool x) => (bool y) { y = Not(x) }")
    inner = model.graph.SerializeToString()

    def field(number, data):
        return bytes([number << 3 | 2, len(data) & 127 | 128, len(data) >> 7]) + data

    for _ in range(200):  # protobuf itself would refuse to build it
        attribute = onnx.AttributeProto(name="then_branch", type=onnx.AttributeProto.GRAPH).SerializeToString()
        inner = field(1, onnx.NodeProto(op_type="If").SerializeToString() + field(5, attribute + field(6, inner)))
    (path := tmp_path / "net.onnx").write_bytes(model.SerializeToString() + field(7, inner))
    with pytest.raises(DataLoss, match="nested too deep"):
        pt.load(path)


def test_nodes_may_come_in_any_order_and_names_may_be_any_text(tmp_path):
    model = parsed("g (float[n] x) => (float[n] y) { y = Neg(a) a = Abs(x) }")
    model.graph.input[0].name = model.graph.node[1].input[0] = name = 'a "name"\n%0 = \x1b'
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = '1 + "n"\n'
    assert pt.load(write(tmp_path / "net.onnx", model))(**{name: [1, -2]})["y"].tolist() == [-1, -2]


def test_garbled_files_load_or_raise_one_of_plaits_errors_under_a_memory_cap(tmp_path):
    python(f"""
        import pathlib, resource, sys
        sys.path.insert(0, {os.path.dirname(__file__)!r})
        from test_onnx_files import load_garbled_files
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        load_garbled_files(pathlib.Path({str(tmp_path)!r}))
    """)


def load_garbled_files(tmp_path):
    model = parsed("""g (float[n, 1, 4] x, bool flag) => (float[?, ?] y)
        <float[2, 1, 2] w = {1, 2, 3, 4}, int64[2] shape = {0, -1}, int64[1] one = {1}> {
            a = Conv<pads = [1, 0], strides = [2], auto_pad = "NOTSET">(x, w)
            b = my.F<k = 1>(a)
            c = Reshape(b, shape)
            d = Mish(c)
            y = If(flag) <
                then_branch = t () => (float[?, ?] e) { e = RMSNormalization(d, d) },
                else_branch = e () => (float[?, ?] f) { f = Cast<to = 1>(d) }>
        } <domain: "my", opset_import: ["": 23]> F <k> (x) => (y) { y = Softmax<axis: int = @k>(x) }""")
    model.opset_import[0].version = 23
    whole, rng, traced = (path := write(tmp_path / "net.onnx", model)).read_bytes(), random.Random(0), 0
    assert pt.load(path).outputs["y"].ndim == 2
    for _ in range(500):
        data = bytearray(whole)
        for place in rng.sample(range(len(data)), rng.choice([1, 1, 2])):
            data[place] = rng.choice([0, 1, 2, 7, 127, 255, data[place] ^ 1, rng.randrange(256)])
        path.write_bytes(data)
        with suppress(pt.errors.Error):
            traced += bool(pt.load(path).graph)
    assert 10 < traced < 450

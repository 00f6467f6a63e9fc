"""TensorFlow's files, written here by hand. tests/interop has those that TensorFlow wrote."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
from processes import python

import plait as pt
from plait.base.errors import DataLoss, InvalidArgument, NotFound, OutOfRange, ResourceExhausted, Unimplemented

google_crc32c = pytest.importorskip("google_crc32c")
pytest.importorskip("tensorboard")
from google.protobuf import text_format  # noqa: E402

from plait.formats.tensorflow import messages  # noqa: E402
from plait.formats.tensorflow.ops import OPERATORS  # noqa: E402

W = np.arange(6, dtype=np.float32).reshape(3, 2)
FLOAT, INT = "type: DT_FLOAT", "type: DT_INT32"


def node(name, op, *inputs, field="node", **attributes):
    given = "".join(f' input: "{text}"' for text in inputs)
    attrs = "".join(f' attr {{ key: "{key}" value {{ {value} }} }}' for key, value in attributes.items())
    return f'{field} {{ name: "{name}" op: "{op}"{given}{attrs} }}\n'


def dims(*sizes):
    return "".join(f"dim {{ size: {size} }} " for size in sizes)


def placeholder(name, *sizes, dtype=FLOAT):
    return node(name, "Placeholder", dtype=dtype, shape=f"shape {{ {dims(*sizes)} }}")


def const(name, shape, values, dtype="INT32", field="node"):
    key = {"INT32": "int_val", "FLOAT": "float_val", "STRING": "string_val"}[dtype]
    tensor = f"tensor {{ dtype: DT_{dtype} tensor_shape {{ {dims(*shape)} }} {key}: {values!r} }}"
    return node(name, "Const", field=field, value=tensor)


def function(name, arguments, results, *nodes):
    names = [f'input_arg {{ name: "{argument}" }}' for argument in arguments]
    names += [f'output_arg {{ name: "r{n}" }}' for n in range(len(results))]
    returns = "".join(f'ret {{ key: "r{n}" value: "{text}" }} ' for n, text in enumerate(results))
    body = "".join(re.sub("^node", "node_def", text) for text in nodes)
    return f'function {{ signature {{ name: "{name}" {" ".join(names)} }} {body} {returns} }}\n'


def call(name, callee, *inputs):
    return node(name, "PartitionedCall", *inputs, f=f'func {{ name: "{callee}" }}')


def varint(n):
    return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)


def checksum(data):
    crc = google_crc32c.value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32


def write_checkpoint(prefix, arrays, edit=lambda block: block, **fields):
    """A shard for each array. `edit` changes the index's entries before their checksum is taken."""
    entries = {b"": messages.BundleHeader(num_shards=len(arrays))}
    for shard, (name, array) in enumerate(arrays.items()):
        data, shape = array.tobytes(), {"dim": [{"size": n} for n in array.shape]}
        own = {"dtype": 1, "shape": shape, "shard_id": shard, "size": len(data), "crc32c": checksum(data)}
        entries[name.encode()] = messages.BundleEntry(**own | fields)
        prefix.with_suffix(f".data-{shard:05}-of-{len(arrays):05}").write_bytes(data)

    def block(pairs):
        return b"".join(b"\0" + varint(len(k)) + varint(len(v)) + k + v for k, v in pairs) + bytes(4) + b"\1\0\0\0"

    def sealed(data):
        return data + b"\0" + checksum(data + b"\0").to_bytes(4, "little")

    data = edit(block((key, message.SerializeToString()) for key, message in entries.items()))
    index = block([(b"~", varint(0) + varint(len(data)))])
    footer = (b"\0\0" + varint(len(data) + 5) + varint(len(index))).ljust(40, b"\0") + bytes.fromhex("57fb808b247547db")
    prefix.with_suffix(".index").write_bytes(sealed(data) + sealed(index) + footer)


SERVED = (
    placeholder("x", -1, -1, 3)
    + node("w", "VarHandleOp", dtype=FLOAT)
    + const("names", [1], ["layer/w"], "STRING")
    + const("slices", [1], [""], "STRING")
    + node("restored", "RestoreV2", "x", "names", "slices")
    + node("restore", "AssignVariableOp", "w", "restored")
    + node("shape", "Shape", "x")
    + node("sizes", "Unpack", "shape", num="i: 3")
    + node("zeros", "Fill", "state_shape", "nothing")
    + node("state_shape", "Pack", "sizes:1", "two")
    + const("nothing", [], [0], "FLOAT")
    + const("zero", [], [0])
    + const("two", [], [2])
    + node("steps", "TensorListFromTensor", "x", "zero")
    + node(
        "loop",
        "While",
        "zero",
        "zeros",
        "sizes",
        "steps",
        "w",
        cond='func { name: "more" }',
        body='func { name: "add" }',
    )
    + "library {"
    + function("more", "ksnlw", ["less:z:0"], node("less", "Less", "k", "n"))
    + function(
        "add",
        "ksnlw",
        ["next:z:0", "sum:z:0", "n", "l", "w"],
        const("one", [], [1]),
        node("next", "AddV2", "k", "one:output:0"),
        node("item", "TensorListGetItem", "l", "k", "k"),
        node("read", "ReadVariableOp", "w"),
        node("product", "MatMul", "item:item:0", "read:value:0"),
        node("sum", "AddV2", "s", "product:product:0"),
    )
    + "}"
)
SAVED_MODEL = f"""meta_graphs {{
    meta_info_def {{ tags: "serve" }} graph_def {{ {SERVED} }} saver_def {{ restore_op_name: "restore" }}
    signature_def {{ key: "serving_default" value {{
        inputs {{ key: "x" value {{ name: "x:0" dtype: DT_FLOAT tensor_shape {{ {dims(-1, -1, 3)} }} }} }}
        outputs {{ key: "y" value {{ name: "loop:1" }} }} }} }} }}"""


def write_saved_model(folder):
    """It sums `x[t] @ w` over the first axis, in a loop."""
    (folder / "variables").mkdir(parents=True)
    (folder / "saved_model.pb").write_bytes(text_format.Parse(SAVED_MODEL, messages.SavedModel()).SerializeToString())
    write_checkpoint(folder / "variables" / "variables", {"layer/w": W})
    return folder


@pytest.fixture
def folder(tmp_path):
    return write_saved_model(tmp_path / "model")


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (tmp_path / "graph.pbtxt").write_text(text)
        return pt.load(tmp_path / "graph.pbtxt", **options)

    return load


def test_a_counted_loop_is_one_scan_for_all_sizes_and_has_gradients(folder):
    model = pt.load(folder)
    assert [node.op.name for node in model.graph.nodes].count("scan") == 1
    for shape in [(4, 2, 3), (0, 1, 3), (1, 5, 3)]:
        x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        np.testing.assert_allclose(model(x=x)["y"].numpy(), x.sum(0) @ W, 1e-5, 1e-5)
    grad = pt.grad(lambda _: pt.sum(model(x=x)["y"]))(model.variables["w"])
    np.testing.assert_allclose(grad.numpy(), x.sum((0, 1))[:, None] * np.ones(2), 1e-5)


def test_inputs_that_share_a_size_compile_once_and_may_still_broadcast(load):
    model = load(placeholder("a", -1) + placeholder("b", -1) + node("sum", "AddV2", "a", "b"))
    assert model.outputs["sum"] == model.inputs["a"]
    for a, b in [([1.0, 2.0], [3.0, 5.0]), ([1.0], [3.0, 5.0]), ([1.0, 2.0], [3.0])]:
        np.testing.assert_array_equal(model(a=a, b=b)["sum"].numpy(), np.add(a, b))
    with pytest.raises(InvalidArgument, match="AddV2 node 'sum'"):
        model(a=[1.0, 2.0], b=[1.0, 2.0, 3.0])


def test_the_sizes_after_many_strided_windows_stay_short(load):
    settings = {"ksize": "list { i: [1, 3, 3, 1] }", "strides": "list { i: [1, 2, 2, 1] }", "padding": 's: "VALID"'}
    pools = "".join(node(f"p{n + 1}", "MaxPool", f"p{n}", **settings) for n in range(6))
    height = load(placeholder("p0", 1, -1, -1, 1) + pools).outputs["p6"].shape[1]
    assert str(height) == "((p0_1 + 1) // (64)) - 1"


def test_channels_may_come_first(load):
    settings = {"strides": "list { i: [1, 1, 1, 2] }", "padding": 's: "VALID"', "data_format": 's: "NCHW"'}
    text = placeholder("x", 1, 3, 2, 4) + const("w", [1, 1, 3, 2], W.ravel().tolist(), "FLOAT")
    text += node("conv", "Conv2D", "x", "w", **settings)
    text += node("pool", "MaxPool", "x", ksize="list { i: [1, 1, 1, 2] }", **settings)
    x = np.random.default_rng(0).normal(size=(1, 3, 2, 4)).astype(np.float32)
    results = load(text)(x=x)
    np.testing.assert_allclose(results["conv"].numpy(), np.einsum("nchw,cd->ndhw", x[..., ::2], W), 1e-5)
    np.testing.assert_array_equal(results["pool"].numpy(), x.reshape(1, 3, 2, 2, 2).max(-1))


def test_a_frozen_graph_takes_outputs_and_variables(load):
    text = placeholder("x", 2) + const("a/kernel", [2], [2, 3], "FLOAT") + node("y", "Mul", "x", "a/kernel")
    model = load(text + node("z", "Mystery", "y"), outputs="y:0", variables="*/kernel")
    (kernel,) = model.parameters()
    kernel.assign_add(1)
    assert model([1.0, 2.0])["y"].numpy().tolist() == [3, 8]
    for options in [{"outputs": "q"}, {"variables": "bias"}, {"inputs": "y"}, {"signature": "serve"}]:
        with pytest.raises(InvalidArgument):
            load(text, **options)


def test_indices_and_assertions_are_checked_in_each_call(load):
    text = placeholder("i", dtype=INT) + const("table", [2], [5, 6]) + const("why", [], ["too\nbig"], "STRING")
    text += const("two", [], [2]) + node("ok", "Less", "i", "two") + node("check", "Assert", "ok", "why")
    model = load(text + node("y", "Gather", "table", "i", "^check"))
    assert int(model(1)["y"]) == 6
    with pytest.raises(OutOfRange):
        model(-1)
    with pytest.raises(InvalidArgument, match=r"too\\nbig"):
        model(2)


def test_all_that_is_unsupported_is_listed_at_once(load):
    text = placeholder("x", 1) + node("a", "PyFunc", "x") + node("b", "Relu", "a", slope="f: 2") + call("c", "f", "b")
    text += node("d", "MirrorPad", "c", "c", mode='s: "WRAP"') + node("e", "Cast", "d", DstT="type: DT_QINT8")
    text += node("g", "MaxPool", "e", ksize="list { i: [1, 1, 1, 2] }", strides="list { }", padding='s: "SAME"')
    with pytest.raises(Unimplemented) as caught:
        load(text + "library {" + function("f", "v", ["r:contents:0"], node("r", "ReadFile", "v")) + "}")
    assert all(name in str(caught.value) for name in ("PyFunc", "slope", "ReadFile", "WRAP", "DstT", "ksize"))


def chain(count, calls):
    """Functions, each of which calls the next that many times."""
    nodes = [
        [call(f"c{k}", f"f{n + 1}", f"c{k - 1}:output:0" if k else "v") for k in range(calls)] for n in range(count)
    ]
    functions = [function(f"f{n}", "v", [f"c{calls - 1}:output:0"], *each) for n, each in enumerate(nodes)]
    return X + call("y", "f0", "x") + f"library {{ {''.join(functions)} {function(f'f{count}', 'v', 'v')} }}"


X = placeholder("x", 1)
RECURSIVE = function("f", "v", ["c:output:0"], call("c", "f", "v"))
BAD_GRAPHS = {
    "empty": ("", DataLoss, "no nodes"),
    "prose": ("a model", DataLoss, "not the text of a GraphDef"),
    "cycle": (node("a", "Neg", "b") + node("b", "Neg", "a") + node("y", "Neg", "a"), DataLoss, "cycle"),
    "absent node": (node("y", "Neg", "x"), DataLoss, "a node 'x'"),
    "absent function": (X + call("y", "f", "x"), DataLoss, "a function 'f'"),
    "absent attribute": (X + node("y", "Cast", "x"), DataLoss, "lacks the attribute DstT"),
    "one name twice": (X + X, DataLoss, "one name"),
    "too many inputs": (X + node("y", "Neg", "x", "x"), DataLoss, "cannot have 2 inputs"),
    "too many values": (const("c", [1], [1, 2]) + node("y", "Neg", "c"), DataLoss, "has 2 values"),
    "huge constant": (const("c", [1 << 40], [1]) + node("y", "Neg", "c"), ResourceExhausted, "limit"),
    "recursion": (X + call("y", "f", "x") + f"library {{ {RECURSIVE} }}", Unimplemented, "calls itself"),
    "deep calls": (chain(100, 1), ResourceExhausted, "nested deeper"),
    "many calls": (chain(30, 2), ResourceExhausted, "1,000,000 nodes"),
    "deep text": (node("y", "If", f='func { attr { key: "f" value { ' * 500 + "}}}" * 500), DataLoss, "too deep"),
    "not frozen": (node("v", "VariableV2") + node("y", "Neg", "v"), Unimplemented, "freeze the graph"),
}


@pytest.mark.parametrize(("text", "kind", "cause"), BAD_GRAPHS.values(), ids=BAD_GRAPHS)
def test_a_bad_graph_is_refused_with_its_cause(load, text, kind, cause):
    with pytest.raises(kind, match=cause):
        load(text)


def test_a_path_that_is_no_model(folder, tmp_path):
    with open(tmp_path / "huge.pb", "wb") as file:
        file.truncate(1 << 31)
    (tmp_path / "cut.pb").write_bytes(text_format.Parse(X, messages.GraphDef()).SerializeToString()[:-3])
    for path, options, kind, cause in [
        (tmp_path, {}, InvalidArgument, "no saved_model.pb"),
        (tmp_path / "absent.pb", {}, NotFound, "no file"),
        (tmp_path / "huge.pb", {}, ResourceExhausted, "2 GiB"),
        (tmp_path / "cut.pb", {}, DataLoss, "cut short"),
        (folder, {"signature": "other"}, NotFound, "serving_default"),
        (folder, {"tags": "train"}, NotFound, "serve"),
    ]:
        with pytest.raises(kind, match=cause):
            pt.load(path, **options)


@pytest.mark.parametrize("name", ["variables", "variables/variables.index", "variables/variables.data-00000-of-00001"])
def test_no_link_leads_out_of_the_folder(folder, tmp_path, name):
    (tmp_path / "elsewhere").mkdir()
    (folder / name).symlink_to((folder / name).rename(tmp_path / "elsewhere" / "moved"))
    with pytest.raises(InvalidArgument, match="leads out"):
        pt.load(folder)


def test_files_that_are_all_linked_into_one_other_folder_load(folder, tmp_path):
    (tmp_path / "blobs").mkdir()
    for n, file in enumerate([path for path in folder.rglob("*") if path.is_file()]):
        file.symlink_to(file.rename(tmp_path / "blobs" / str(n)))
    np.testing.assert_array_equal(pt.load(folder).variables["w"].numpy(), W)


def test_a_checkpoint_loads_and_restores_by_its_prefix(tmp_path):
    write_checkpoint(tmp_path / "step", {"a": W, "b/c": -W[0]})
    tree = {"a": pt.Variable(pt.zeros((3, 2))), "b/c": pt.Variable(pt.zeros(2))}
    pt.checkpoint.restore(tmp_path / "step", tree)
    for found in (tree, pt.checkpoint.load(tmp_path / "step")):
        assert {name: x.numpy().tolist() for name, x in found.items()} == {"a": W.tolist(), "b/c": [0, -1]}


@pytest.mark.parametrize("suffix", [".index", ".data-00000-of-00001"])
def test_damage_to_a_checkpoint_never_gives_other_values(tmp_path, suffix):
    write_checkpoint(prefix := tmp_path / "step", {"a": W})
    data = (file := prefix.with_suffix(suffix)).read_bytes()
    for n in range(len(data)):
        for damaged in (data[:n], data[:n] + bytes([data[n] ^ 4]) + data[n + 1 :]):
            file.write_bytes(damaged)
            try:
                np.testing.assert_array_equal(pt.checkpoint.load(prefix)["a"].numpy(), W)
                assert suffix == ".index" and n >= len(data) - 48, "only the footer has bytes that nothing reads"
            except DataLoss:
                pass


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"shard_id": 0}, "overlap"),
        ({"offset": -1}, "overlap"),
        ({"size": 1 << 40, "shape": {"dim": [{"size": 1 << 38}]}}, "cut short"),
        ({"shape": {"dim": [{"size": 1 << 38}]}}, "does not match"),
        ({"slices": [{"extent": [{}, {}]}]}, "part is missing"),
        ({"dtype": 7}, "checksum"),
    ],
)
def test_an_index_that_lies_is_refused(tmp_path, fields, cause):
    write_checkpoint(tmp_path / "step", {"a": W, "b": W}, **fields)
    with pytest.raises(DataLoss, match=cause):
        pt.checkpoint.load(tmp_path / "step")


def fuzz(folder, rounds, seed=0):
    """How many damaged models loaded, and how many were refused. Any error but Plait's own goes to the caller."""
    rng, counts, file = random.Random(seed), [0, 0], write_saved_model(folder) / "saved_model.pb"
    words = re.findall(r'"[^"]*"|\S+', SAVED_MODEL)
    places = [[n for n, word in enumerate(words) if test(word)] for test in (lambda w: w[0] == '"', str.isdigit)]
    original = file.read_bytes()

    def garbled(data):
        start = rng.randrange(len(data))
        return data[:start] + rng.randbytes(count := rng.randint(1, 2)) + data[start + count * (rng.random() < 0.9) :]

    def reworded():
        changed, kind = list(words), rng.choice(places)
        changed[rng.choice(kind)] = words[rng.choice(kind)]
        return text_format.Parse(" ".join(changed), messages.SavedModel()).SerializeToString()

    for n in range(rounds):
        file.write_bytes([garbled(original), original][n % 2] if n % 5 else reworded())
        write_checkpoint(folder / "variables" / "variables", {"layer/w": W}, garbled if n % 2 and n % 5 else bytes)
        try:
            counts[0] += pt.load(folder).outputs is not None
        except pt.errors.Error:
            counts[1] += 1
    return counts


def test_fuzzed_files_raise_only_our_errors_under_a_memory_cap(tmp_path):
    source = f"""
        import pathlib, resource, runpy, sys
        fuzz = runpy.run_path({__file__!r})["fuzz"]
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        print(min(fuzz(pathlib.Path({str(tmp_path)!r}), 200)) > 10, "tensorflow" in sys.modules)
    """
    assert python(source, OPENBLAS_NUM_THREADS=1) == "True False\n"


def test_the_manual_lists_the_ops():
    page = (Path(__file__).parents[2] / "docs" / "tensorflow.md").read_text(encoding="utf-8")
    rows = re.findall(
        r"^\| [A-Za-z ]+ \| ([\w, ]+) \|$", page.partition("| Family | Ops |")[2].partition("##")[0], re.M
    )
    assert sorted(", ".join(rows).split(", ")) == sorted(OPERATORS)

import copy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from msgspec.msgpack import decode as unpack
from msgspec.msgpack import encode as pack
from numpy.testing import assert_allclose

import plait as pt
from plait.formats import program
from plait.formats.model import Model

errors = pt.errors
VERSION_1 = Path(__file__).with_name("version-1.plait")
ROWS = pt.Spec(("batch", 3), pt.float32)
X = np.arange(6, dtype=np.float32).reshape(2, 3) / 4


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.plait"


@pytest.fixture
def reloaded(path):
    return lambda fn, *examples: (pt.save(path, fn, *examples), pt.load(path))[1]


def test_version_1_opens_for_ever():
    model = pt.load(VERSION_1)
    assert model.inputs == {"x": ROWS, "start": pt.Spec((), pt.int64)}
    assert [(name, v.trainable) for name, v in model.variables.items()] == [("calls", False), ("weight", True)]
    weight = np.arange(6).reshape(3, 2) - 2
    for calls, x in enumerate([X, np.tile(X, (3, 1))], 8):
        results = {name: y.numpy() for name, y in model(x, 6).items()}
        assert (results.pop("steps"), results.pop("calls")) == (8, calls)
        assert_allclose(results.pop("sums"), np.cumsum(x @ weight + [0.5, -0.5], 0))
        assert_allclose(results.pop("odd_rows"), x[1::2])
        assert not results
    assert_allclose(pt.grad(lambda x: pt.sum(model(x, 1)["odd_rows"]))(X), [[0, 0, 0], [3, 3, 3]])  # its own rule


def test_a_module_keeps_its_names_results_and_gradients(reloaded, path):
    net = pt.nn.Sequential(pt.nn.Linear(3, 4), pt.tanh, pt.nn.Linear(4, 4), pt.nn.BatchNorm(4)).eval()
    model = reloaded(net, ROWS)
    assert model.inputs == {"x": ROWS} and model.outputs == {"output0": pt.Spec(("batch", 4), pt.float32)}
    pt.checkpoint.save(path, net)
    assert list(model.variables) == list(pt.checkpoint.load(path))
    assert [v.trainable for v in model.variables.values()] == [v.trainable for v in pt.tree.leaves(net)]
    assert_allclose(model(X)["output0"], net(X), rtol=1e-5, atol=1e-6)
    found = pt.grad(lambda m: pt.sum(m(x=X)["output0"] ** 2))(model)
    for a, b in zip(*map(pt.tree.leaves, (found, pt.grad(lambda m: pt.sum(m(X) ** 2))(net))), strict=True):
        assert_allclose(a, b, rtol=1e-4, atol=1e-6)
    assert_allclose(pt.vmap(model)(X[:, None])["output0"][:, 0], net(X), rtol=1e-5, atol=1e-6)


def test_a_training_step_goes_on_where_it_was(reloaded):
    layer = pt.nn.Linear(3, 1)
    optimizer = pt.optim.Adam(layer.parameters(), lr=0.1)

    def step(x):
        loss, grads = pt.value_and_grad(lambda m: pt.mean(m(x + pt.random.normal((3,))) ** 2))(layer)
        optimizer.update(grads)
        return {"loss": loss}

    step(X)
    model = reloaded(reloaded(step, X))
    assert [name for name, v in model.variables.items() if v.trainable] == ["layer.weight", "layer.bias"]
    assert_allclose([model(X)["loss"] for _ in range(3)], [step(X)["loss"] for _ in range(3)], rtol=1e-4)
    assert_allclose(model.variables["layer.weight"], layer.weight, rtol=1e-4)


def test_methods_trees_captured_tensors_and_other_dtypes(reloaded):
    class Scaler(pt.nn.Module):
        def __init__(self):
            self.factor, self.same = pt.Variable(2.0), pt.Variable(0.0)
            self.same.assign(self.factor.read())
            self.shift = pt.asarray([1.0, 2.0, 3.0])

        @pt.function(signature=[ROWS], output_names=["y:0"])
        def __call__(self, x):
            return x * self.factor + self.shift * self.same + np.float32([0, 10, 20])

    for fn in (Scaler(), Scaler().__call__):
        assert_allclose(reloaded(fn)(X)["y:0"], 2 * X + [2, 14, 26])
    words, small, wide = pt.asarray([b"a", b"\xff"]), pt.asarray([1.5], dtype=pt.bfloat16), pt.Variable(np.array(1j))
    model = reloaded(lambda batch, n: {"a": [words[batch["i"]], small * n], "b": wide}, {"i": pt.asarray(0)}, 2)
    assert {name: y.numpy().tolist() for name, y in model(**{"batch['i']": 1}).items()} == {
        "a.0": b"\xff",
        "a.1": [3],
        "b": 1j,
    }
    assert reloaded(lambda: None)() == {}


def test_a_rule_that_cannot_be_traced_fails_only_when_it_is_needed(reloaded):
    double = pt.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x, None), lambda _, cotangent: (pt.asarray(cotangent.numpy()),))
    model = reloaded(double, X)
    assert_allclose(model(X)["output0"], 2 * X)
    with pytest.raises(errors.Unimplemented, match="could not be traced"):
        pt.grad(lambda x: pt.sum(model(x)["output0"]))(X)


def test_a_failed_call_names_the_saved_line_and_changes_nothing(reloaded, path):
    count = pt.Variable(0)
    model = reloaded(lambda i: (count.assign_add(1), pt.arange(3)[i])[1], pt.asarray(0))
    with pytest.raises(errors.OutOfRange, match=r"^test_saved.py:\d+: gather"):
        model(3)
    assert model.variables["count"].numpy() == 0
    assert str(Path(__file__).parent).encode() not in path.read_bytes()


def in_place(x):
    x += 1
    return x


@pytest.mark.parametrize(
    ("arguments", "kind", "reason"),
    [
        ((lambda x: pt.callback(abs, x, x), X), errors.Unimplemented, "runs Python code"),
        ((in_place, pt.asarray(X)), errors.Unimplemented, "in place"),
        ((lambda x: x,), errors.InvalidArgument, "give an example"),
        ((lambda x: (x, 1), X), errors.InvalidArgument, "of type int"),
        ((3,), errors.InvalidArgument, "not int"),
        ((pt.nonzero, X), errors.FailedPrecondition, "depends on values"),
    ],
)
def test_what_cannot_be_saved_leaves_the_old_file(path, arguments, kind, reason):
    path.write_bytes(b"old")
    with pytest.raises(kind, match=rf"test_saved.py:\d+: .*{reason}"):
        pt.save(path, *arguments)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == b"old"


def test_a_dict_of_inputs_must_be_spread(path):
    pt.save(path, lambda x: -x, X)
    with pytest.raises(errors.InvalidArgument, match="spread a dict"):
        pt.load(path)({"x": X})


def test_paths_that_hold_no_model(path, monkeypatch):
    with pytest.raises(errors.NotFound, match="no file"):
        pt.load(path)
    pt.checkpoint.save(path, {"x": X})
    with pytest.raises(errors.DataLoss, match=r"use pt\.checkpoint\.load"):
        pt.load(path)
    for call in (lambda: pt.load(None), lambda: pt.load(VERSION_1, signature="x")):
        with pytest.raises(errors.InvalidArgument, match=r"neither a path|no options"):
            call()
    with pytest.raises(errors.Unimplemented, match="writes no folder"):
        pt.save(path.parent, pt.exp, X)
    with pytest.raises(errors.FailedPrecondition, match="cannot use files"):
        pt.function(lambda: pt.load(VERSION_1))()


def test_a_missing_extra_is_named(monkeypatch):
    for name in [name for name in sys.modules if name.startswith(("plait.formats.onnx", "onnx."))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(errors.FailedPrecondition, match=r'pip install ".\[onnx\]"'):
        pt.load("model.onnx")


def test_a_url_is_a_path():
    pt.save("memory://saved/model", lambda x: -x, X)
    assert_allclose(pt.load("memory://saved/model")(X)["output0"], -X)


def test_a_cut_or_a_flipped_bit_anywhere_is_data_loss(path):
    data = VERSION_1.read_bytes()
    for n in [*range(0, len(data), 23), len(data) - 1]:
        for damaged in (data[:n], data[:n] + bytes([data[n] ^ 1 << n % 8]) + data[n + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(errors.DataLoss, match=r"model.plait\): the file is damaged"):
                pt.load(path)


@pytest.mark.parametrize(
    ("tensors", "fields", "kind", "reason"),
    [
        ({"variables/weight": np.zeros((3, 1), np.float32)}, {}, errors.DataLoss, "does not fit"),
        ({"constants/0": np.zeros(2, np.int32)}, {}, errors.DataLoss, "does not fit"),
        (dict.fromkeys(["variables/calls", "variables/weight"], X), {}, errors.DataLoss, "has no tensor"),
        ({}, {1: ["x", "x"]}, errors.DataLoss, "all different"),
        ({}, {2: list("abcdef"), 5: []}, errors.DataLoss, "names more"),
        ({}, {4: [0, 2]}, errors.DataLoss, "does not have"),
        ({}, {5: [1]}, errors.DataLoss, "does not fit"),
        ({}, {"version": 2}, errors.Unimplemented, "version 2"),
    ],
)
def test_good_checksums_do_not_make_a_file_trusted(path, tensors, fields, kind, reason):
    stored = pt.checkpoint.load(VERSION_1)
    version, record = unpack(stored["plait.model"].numpy().tobytes())
    data = pack([fields.get("version", version), [fields.get(n, field) for n, field in enumerate(record)]])
    pt.checkpoint.save(path, stored | tensors | {"plait.model": np.frombuffer(data, np.uint8)})
    with pytest.raises(kind, match=reason):
        pt.load(path)


def counted(fn, spec=ROWS):
    """A model of `fn(x) * weight` that counts its calls, and the shapes with which its Python has run."""
    weight, calls, runs = pt.Variable(2.0), pt.Variable(0), []

    def run(**inputs):
        runs.append(inputs["in:0"].shape)
        calls.assign_add(1)
        return {"y": fn(inputs["in:0"]) * weight}

    return Model(run, {"in:0": spec}, ["y"], {"weight": weight, "calls": calls}), runs


def test_threads_with_changing_shapes_share_one_trace():
    model, runs = counted(lambda x: pt.sum(x, axis=0))
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda n: model(np.ones((n, 3), np.float32))["y"].numpy().tolist(), range(200)))
    assert results == [[2 * n] * 3 for n in range(200)]
    assert len(runs) == 1 and model.variables["calls"].numpy() == 200


KINDS = {  # and how many times the Python runs for the shapes of X, X and X[:1]
    "one graph": (lambda x: x, ROWS, 1),
    "undecidable": (lambda x: x if x.shape[0] > 0 else -x, ROWS, 3),
    "unknown rank": (lambda x: x, pt.float32, 2),
    "needs values": (lambda x: x * float(pt.all(x >= 0)), ROWS, 6),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_is_a_module_however_it_runs(kind):
    fn, spec, count = KINDS[kind]
    model, runs = counted(fn, spec)
    for x in (X, X, X[:1]):
        assert_allclose(model(**{"in:0": x})["y"], 2 * x)
    assert len(runs) == count
    assert model.outputs == {"y": ROWS if kind == "one graph" else None}
    assert_allclose(pt.grad(lambda m: pt.sum(m(X)["y"]))(model).variables["weight"], X.sum())
    for twin in (copy.deepcopy(model), model.to_device("CPU:0")):
        twin.variables["weight"].assign(5.0)
        assert_allclose(twin(X.tolist())["y"], 5 * X)
        assert (twin.variables["calls"].numpy(), model.variables["calls"].numpy()) == (5, 4)
    assert_allclose(model(X)["y"], 2 * X)


def test_sizes_that_grow_too_complicated_fall_back_to_a_trace_for_each_shape(monkeypatch):
    monkeypatch.setattr(program, "_MAX_ALGEBRA_STEPS", 10)
    model, _ = counted(lambda x: x[1::2])
    assert_allclose(model(X)["y"], 2 * X[1::2])
    assert model.outputs == {"y": None}


def test_a_compiled_caller_sees_a_replaced_variable():
    model, _ = counted(lambda x: x)
    compiled = pt.function(lambda x: model(x)["y"])
    assert_allclose(compiled(X), 2 * X)
    model.variables["weight"] = pt.Variable(3.0)
    assert_allclose(compiled(X), 3 * X)
    model.variables["weight"] = pt.Variable([3.0])
    with pytest.raises(errors.InvalidArgument, match=r"'weight' is float32\[1\]"):
        model(X)


def test_a_model_with_no_one_graph_is_saved_for_examples(reloaded):
    model, _ = counted(*KINDS["undecidable"][:2])
    with pytest.raises(errors.FailedPrecondition, match="no one graph"):
        reloaded(model)
    assert_allclose(reloaded(model, X)(**{"in:0": X})["y"], 2 * X)


@pytest.mark.parametrize(
    ("args", "kwargs", "reason"),
    [
        ((), {}, r"its inputs are \['in:0'\]"),
        ((X,), {"in:0": X}, "1 by position"),
        ((), {"x": X}, r"\['x'\] by name"),
        ((X.T,), {}, r"'in:0' is float32\[3, 2\]"),
        ((X.astype(np.float64),), {}, "is float64"),
    ],
)
def test_wrong_inputs(args, kwargs, reason):
    with pytest.raises(errors.InvalidArgument, match=rf"test_saved.py:\d+: .*{reason}"):
        counted(lambda x: x)[0](*args, **kwargs)

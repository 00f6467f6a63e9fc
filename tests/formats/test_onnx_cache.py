"""A model that was loaded before comes from the disk cache, and is never out of date."""

import numpy as np
import pytest
from processes import python

import plait as pt
from plait.compiler import fingerprint
from plait.formats.onnx import loading

onnx = pytest.importorskip("onnx")

TABLE = np.arange(60_000, dtype=np.float32).reshape(20_000, 3)
LOOKUP = "g (int64[n] i) => (float[n, 3] y) { a = Gather(table, i) b = Add(a, bias) y = Gather<axis=1>(b, columns) }"


@pytest.fixture(autouse=True)
def parses(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(fingerprint, "_SETTLED_NS", 0)
    calls, parse = [], loading._parse
    monkeypatch.setattr(loading, "_parse", lambda *args: calls.append(args) or parse(*args))
    return calls


def save(path, text=LOOKUP, external=False, **arrays):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    defaults = {"table": TABLE, "bias": np.float32([1, 2, 3]), "columns": np.int64([2, 1, 0])} if text == LOOKUP else {}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in (defaults | arrays).items())
    path.with_name("data").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=external, location="data", size_threshold=0)
    return path


def test_a_second_process_imports_no_onnx(tmp_path):
    source = f"""
        import sys, plait as pt
        pt._IMPORTED_NS += 2 * 10**9  # as if the source had not just been written
        model = pt.load({str(save(tmp_path / "m.onnx"))!r})
        print(model([1])["y"].tolist(), model.inputs, model.outputs, list(model.variables))
        print("onnx" in sys.modules, "plait.compiler.cpu.pipeline" in sys.modules)
    """
    facts = "[[8.0, 6.0, 4.0]] {'i': int64[n]} {'y': float32[n, 3]} ['table', 'bias']"
    assert [python(source), python(source)] == [f"{facts}\nTrue True\n", f"{facts}\nFalse False\n"]


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"table": -TABLE}, [-2, -2, -2]),
        ({"bias": np.float32([0, 0, 0])}, [5, 4, 3]),
        ({"columns": np.int64([0, 0, 1])}, [4, 4, 6]),
    ],
)
def test_a_change_to_any_tensor_is_seen(tmp_path, parses, external, change, expected):
    path = save(tmp_path / "m.onnx", external=external)
    assert [pt.load(path)([1])["y"].tolist() for _ in range(2)] == [[[8, 6, 4]]] * 2 and len(parses) == 1
    assert pt.load(save(path, external=external, **change))([1])["y"].tolist() == [expected]


def test_a_change_to_a_shape_that_is_kept_outside_is_seen(tmp_path):
    text = "g (float[6] x) => (float[a, b] y) { y = Reshape(x, shape) }"
    for shape in [(2, 3), (3, 2)]:
        model = pt.load(save(tmp_path / "m.onnx", text, external=True, shape=np.int64(shape)))
        assert model(pt.ones(6))["y"].shape == shape


def test_a_cached_model_names_the_present_line_and_can_be_trained(tmp_path, parses):
    pt.load(path := save(tmp_path / "m.onnx"))([1])
    model = pt.load(path)
    call = lambda: model([20_000])  # noqa: E731
    with pytest.raises(pt.errors.OutOfRange, match=f"test_onnx_cache.py:{call.__code__.co_firstlineno}: "):
        call()
    pt.optim.SGD(model, lr=1).update(pt.grad(lambda m: pt.sum(m([1])["y"]))(model))
    assert (model([1])["y"].tolist(), pt.load(path)([1])["y"].tolist(), len(parses)) == ([[6, 4, 2]], [[8, 6, 4]], 1)


def test_sizes_that_the_kept_graph_cannot_serve_work_after_the_files_are_gone(tmp_path, parses):
    text = "g (float[n] x) => (float[m] y) { a = Slice(x, start, stop) y = Mul(a, w) }"
    arrays = {"start": np.int64([2]), "stop": np.int64([5]), "w": np.float32([2])}
    pt.load(path := save(tmp_path / "m.onnx", text, True, **arrays))(pt.ones(9))
    model = pt.load(path)
    path.unlink(), path.with_name("data").unlink()
    assert (model(pt.ones(9))["y"].tolist(), len(parses)) == ([2, 2, 2], 1)
    assert (model(pt.ones(3))["y"].tolist(), len(parses)) == ([2], 2)


def test_weights_of_a_cached_model_are_still_never_read_from_elsewhere(tmp_path):
    (tmp_path / "m").mkdir()
    pt.load(path := save(tmp_path / "m/m.onnx", external=True))([1])
    path.with_name("data").rename(tmp_path / "outside")
    path.with_name("data").symlink_to("../outside")
    with pytest.raises(pt.errors.InvalidArgument, match="not inside"):
        pt.load(path)


def test_a_graph_that_could_not_be_read_back_is_not_kept(tmp_path, parses):
    text = "g (float[n] x) => (float[m] y) { y = Slice(x, zero, most, zero, most) }"
    path = save(tmp_path / "m.onnx", text, zero=np.int64([0]), most=np.int64([2**63 - 1]))
    assert [pt.load(path)([5.0, 6.0])["y"].tolist() for _ in range(2)] == [[5]] * 2 and len(parses) == 2


def test_a_cut_file_is_refused_though_the_whole_one_is_cached(tmp_path):
    for external, name in [(False, "m.onnx"), (True, "data")]:
        pt.load(path := save(tmp_path / "m.onnx", external=external))([1])
        path.with_name(name).write_bytes(path.with_name(name).read_bytes()[:100_000])
        with pytest.raises((pt.errors.InvalidArgument if external else pt.errors.DataLoss), match="bytes"):
            pt.load(path)

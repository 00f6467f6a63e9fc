"""What Plait exports passes ONNX's checker, and gives the same results in ONNX Runtime."""

import math

import numpy as np
import op_table
import pytest
import random_programs

import plait as pt

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
onnxruntime.set_default_logger_severity(4)


@pytest.fixture
def exported(tmp_path):
    def export(fn, *examples):
        pt.save(path := tmp_path / "model.onnx", fn, *examples)
        onnx.checker.check_model(path, full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options)
        names = [value.name for value in session.get_inputs()]
        return lambda *arrays: session.run(None, dict(zip(names, map(np.asarray, arrays), strict=True)))

    return export


def assert_close(results, expected, tolerance, label=""):
    """ONNX Runtime's functions are a little less exact than Plait's, and it does not keep the sign of a zero."""
    for result, wanted in zip(results, map(np.asarray, expected), strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape), label
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(result.astype(float), wanted.astype(float), tolerance, tolerance, err_msg=label)
        else:
            np.testing.assert_array_equal(result, wanted, err_msg=label)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "int64", "float16", "float32"])
def test_the_table_of_ops(exported, dtype):
    rows, right, wrong = op_table.rows_for(dtype, traceable=True), 0, {}
    for row in rows:
        arrays = op_table.inputs(row, dtype)
        try:
            results = exported(lambda *xs, row=row: pt.tree.flatten(row.call(pt, *xs))[0], *arrays)(*arrays)
            assert_close(results, op_table.expected(row, arrays), 4e-3 if dtype == "float16" else 1e-5)
            right += 1
        except pt.errors.Unimplemented:
            pass
        except Exception as error:
            wrong[row.name] = " ".join(str(error).split())[:400]
    assert wrong == {}
    assert right > 0.7 * len(rows)


@pytest.mark.parametrize("seed", range(0, 200, 2))
def test_random_programs_with_control_flow_and_named_sizes(exported, seed):
    with np.errstate(all="ignore"):
        program = random_programs.Program(seed)
        calls = random_programs._calls(program)
    if any(x.dtype.name == "bfloat16" for x in (*calls[0][0], *calls[0][1])):
        pytest.skip("ONNX Runtime cannot take or give bfloat16 as a NumPy array")
    named = [pt.Spec([program.names.get(size, size) for size in x.shape], x.dtype) for x in program.inputs]

    def run(*inputs):
        return list(random_programs._wrapped(program, pt, inputs))

    try:
        session = exported(run, *(named if program.names else calls[0][0]))
    except (pt.errors.Unimplemented, pt.errors.InvalidArgument, pt.errors.FailedPrecondition) as error:
        assert any(word in str(error) for word in ("cannot hold", "min(", "//")), error
        pytest.skip(str(error))
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented as error:
        pytest.skip(str(error))
    for inputs, expected in calls:
        assert_close(session(*inputs), expected, 1e-5, str(program))


def test_a_network_and_its_gradient_at_several_sizes(exported):
    pt.random.seed(0)
    convolution, norm, table = pt.nn.Conv2d(2, 4, 3, stride=2), pt.nn.LayerNorm(4), pt.nn.Embedding(9, 4)

    def loss(images, tokens):
        places = pt.nn.max_pool2d(pt.nn.gelu(convolution(images)), 2, 1).reshape(images.shape[0], 1, -1, 4)
        words = norm(table(tokens))[:, None]
        mixed = pt.nn.attention(words, words, words, causal=True) + pt.nn.attention(words, places, places)
        return pt.nn.cross_entropy(mixed[:, 0] @ table.weight.mT, tokens)

    step = pt.value_and_grad(loss)
    session = exported(step, pt.Spec(("batch", 7, 7, 2), pt.float32), pt.Spec(("batch", "time"), pt.int64))
    for batch, time in [(1, 1), (3, 5)]:
        inputs = pt.random.normal((batch, 7, 7, 2)), pt.random.integers(0, 9, (batch, time))
        assert_close(session(*inputs), step(*inputs), 1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-13)])
def test_erfc_is_accurate_in_its_tail(exported, dtype, tolerance):
    x = np.array([*np.linspace(-9, 9, 181), -np.inf, np.inf, np.nan], dtype)
    (result,) = exported(lambda x: pt.execute("erfc", [x], {}), x)(x)
    np.testing.assert_allclose(result, list(map(math.erfc, x)), tolerance)


def test_a_check_that_fails_is_an_error_there_too(exported):
    def root(x):
        pt.check(x >= 0, "it must not be negative")
        return pt.sqrt(x)

    session = exported(root, pt.Spec(("n",), pt.float32))
    assert session(np.float32([4, 9]))[0].tolist() == [2, 3]
    with pytest.raises(Exception, match="it must not be negative"):
        session(np.float32([4, -9]))


def test_an_imported_model_keeps_its_assumptions_about_sizes(exported, tmp_path):
    text = """<ir_version: 9, opset_import: ["": 18]> g (float[n] x) => (float[?] y)
        <int64[1] one = {1}, int64[1] four = {4}> { y = Slice(x, one, four) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "slice.onnx")
    session = exported(pt.load(tmp_path / "slice.onnx"))
    assert session(np.arange(5, dtype=np.float32))[0].tolist() == [1, 2, 3]
    for length in (3, 2):
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            session(np.arange(length, dtype=np.float32))

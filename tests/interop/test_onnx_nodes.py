"""ONNX's own node tests: most give the right answer, the rest are refused, and none gives a wrong one."""

import random
import re
import warnings

import numpy as np
import pytest

import plait as pt

onnx = pytest.importorskip("onnx")
ReferenceEvaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator

COMPILED = 120  # cases


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        every = collect_testcases(None)
    return [
        case
        for case in every
        if all(value.type.HasField("tensor_type") for value in (*case.model.graph.input, *case.model.graph.output))
    ]


def array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def compare(results, expected, rtol, atol):
    for result, wanted in zip(results, map(array, expected), strict=True):
        if wanted.dtype.kind in "OU":
            assert result.tolist() == pt.asarray(wanted).tolist()
            continue
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(result, wanted)
        else:
            wide = np.result_type(float, wanted.dtype) if wanted.dtype.kind == "c" else float
            relative = 2**-6 if wanted.dtype.name == "bfloat16" else rtol  # as ONNX's runner does
            np.testing.assert_allclose(result.astype(wide), wanted.astype(wide), relative, atol)


def explain(case, given, results, expected):
    """Raises unless the case is one whose expected values are at fault, and the results are right by another rule."""
    if re.fullmatch("test_logsoftmax_small_log_probability.*_expanded.*", case.name):
        # The graph takes log(1 + tiny), which rounds to 0, so ONNX's reference evaluator fails it too.
        feed = {value.name: x for value, x in zip(case.model.graph.input, given, strict=True)}
        compare(results, ReferenceEvaluator(case.model).run(None, feed), case.rtol, case.atol)
    elif case.name.startswith("test_dft_inverse"):  # it expects 1.9e-7 where the true coefficient is 0
        compare(results, expected, case.rtol, 2e-7)
    elif case.name.startswith("test_attention_4d_causal_fp16"):  # it rounds at each step of softmax, and Plait once
        compare(results, expected, 2e-3, case.atol)
    elif case.name.startswith("test_bernoulli"):  # it expects NumPy's own random numbers
        compare(results, expected, 0, 1)
        assert np.isin(results, (0, 1)).all()
    else:
        compare(results, expected, case.rtol, case.atol)


def count_right(cases, path, run):
    """How many pass at their own tolerance."""
    right, explained, wrong = 0, 0, {}
    for case in cases:
        try:
            passes = True
            for given, expected in case.data_sets:
                inputs = list(map(array, given))
                results = [x.numpy() for x in run(case.model, inputs, path).values()]
                try:
                    compare(results, expected, case.rtol, case.atol)
                except AssertionError:
                    passes = False
                    explain(case, inputs, results, expected)
            right, explained = right + passes, explained + (not passes)
        except pt.errors.Unimplemented:
            pass
        except (AssertionError, pt.errors.Error) as error:
            wrong[case.name] = str(error)[:300]
    assert wrong == {}
    print(f"{right} of {len(cases)} pass, and {explained} more are explained")
    return right


def op_by_op(proto, given, path):
    path.write_bytes(proto.SerializeToString())
    model = pt.load(path)
    return model._code.fn(**dict(zip(model.inputs, map(pt.asarray, given), strict=True)))


def for_any_sizes(proto, given, path):
    """Short integer inputs, which may be shapes or axes, become constants. The others get a symbol for each size."""
    proto, fed = onnx.ModelProto.FromString(proto.SerializeToString()), []
    for value, x in zip(proto.graph.input, given, strict=True):
        if x.dtype.kind in "ib" and x.ndim < 2 and value is not proto.graph.input[0]:
            proto.graph.initializer.append(onnx.numpy_helper.from_array(x, value.name))
            continue
        fed.append(x)
        for dim, size in zip(value.type.tensor_type.shape.dim, x.shape, strict=False):
            if size > 1:
                dim.dim_param = f"n{size}"
    path.write_bytes(proto.SerializeToString())
    return pt.load(path)(*fed)


def test_every_case_op_by_op(cases, tmp_path):
    assert count_right(cases, tmp_path / "case.onnx", op_by_op) >= 0.88 * len(cases) > 1500


def test_a_sample_compiled_with_symbolic_sizes(cases, tmp_path):
    sample = random.Random(0).sample(cases, COMPILED)
    assert count_right(sample, tmp_path / "case.onnx", for_any_sizes) >= 0.8 * COMPILED

"""Combinations of attributes that ONNX's node tests leave out, against ONNX Runtime, with symbolic sizes."""

import itertools
import zlib

import numpy as np
import pytest

import plait as pt

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
onnxruntime.set_default_logger_severity(4)

IMAGE, SERIES = ("n", 4, "h", "w"), ("h", "n", 3)
SIZES = [{"n": 2, "h": 7, "w": 6}, {"n": 1, "h": 8, "w": 11}]


def ints(*numbers):
    return np.array(numbers, np.int64)


def grid(kind, inputs, outputs=1, opset=22, **choices):
    """A case for each combination of the choices. An input is a shape to feed, a list for weights, or an array."""
    for values in itertools.product(*choices.values()):
        attrs = {key: value for key, value in zip(choices, values, strict=True) if value is not None}
        yield pytest.param(kind, inputs, outputs, opset, attrs, id=f"{kind}{opset}-{attrs}")


def recurrent(kind, gates, states, **choices):
    for direction, sides in (("reverse", 1), ("bidirectional", 2)):
        weights = [[sides, gates * 5, 3], [sides, gates * 5, 5], [sides, gates * 10]]
        rest = [lambda sizes: np.int32([sizes["h"] - 3, 0][: sizes["n"]]), *[(sides, "n", 5)] * states]
        inputs = [SERIES, *weights, *rest, *[[sides, 15]] * (kind == "LSTM")]
        yield from grid(kind, inputs, 1 + states, direction=[direction], hidden_size=[5], **choices)


WINDOW = {"kernel_shape": [[3, 2]], "strides": [[2, 3]]}
SAME = ["SAME_UPPER", "SAME_LOWER"]
TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
ZOOM, TIED = np.float32([[1, 1, 0.61, 2.5], [1, 1, 0.6, 1.2]])
BYTES = np.random.default_rng(0).integers(0, 256, (6, 2, 3, 2), np.uint8)

CASES = [
    *grid("Conv", [IMAGE, [6, 2, 3, 2], [6]], group=[2], strides=[[2, 1]], dilations=[[1, 2]], pads=[[0, 1, 2, 0]]),
    *grid("Conv", [IMAGE, [8, 1, 3, 2]], group=[4], strides=[[2, 3]], auto_pad=[*SAME, "VALID"]),
    *grid("Conv", [(*IMAGE, 3), [2, 4, 2, 2, 2]], pads=[[1, 0, 1, 0, 1, 1]]),
    *grid("ConvTranspose", [IMAGE, [4, 3, 3, 2], [6]], group=[2], strides=[[2, 2]], auto_pad=[*SAME, "VALID"]),
    *grid("ConvTranspose", [IMAGE, [4, 1, 3, 2]], strides=[[2, 3]], pads=[[1, 0, 0, 2]], output_padding=[[1, 2]]),
    *grid("MaxPool", [IMAGE], 2, **WINDOW, ceil_mode=[0, 1], pads=[[1, 1, 2, 0]], storage_order=[0, 1]),
    *grid("MaxPool", [IMAGE], kernel_shape=[[3, 2]], strides=[[2, 2]], auto_pad=SAME),
    *grid("AveragePool", [IMAGE], **WINDOW, ceil_mode=[0, 1], pads=[[1, 1, 2, 0]], count_include_pad=[0, 1]),
    *grid("LpPool", [IMAGE], **WINDOW, ceil_mode=[1], p=[3]),
    *grid("LRN", [IMAGE], size=[3], alpha=[0.5]),
    *grid(
        "Resize", [IMAGE, None, ZOOM], mode=["nearest", "linear", "cubic"], coordinate_transformation_mode=TRANSFORMS
    ),
    *grid("Resize", [IMAGE, None, None, ints(3, 13)], mode=["linear", "cubic"], antialias=[0, 1], axes=[[2, 3]]),
    *grid("Resize", [IMAGE, None, np.float32([1, 1, 2, 3])], mode=["nearest", "linear"]),
    *grid("Resize", [IMAGE, None, TIED], coordinate_transformation_mode=["asymmetric"], nearest_mode=["floor"]),
    *grid("Resize", [IMAGE, ZOOM], opset=10, mode=["nearest", "linear"]),
    *grid("Upsample", [IMAGE, np.float32([1, 1, 1.5, 2])], opset=9, mode=["nearest", "linear"]),
    *grid(
        "GridSample",
        [IMAGE, ("n", 3, 5, 2)],
        mode=["nearest", "linear", "cubic"],
        padding_mode=["zeros", "border", "reflection"],
        align_corners=[0, 1],
    ),
    *recurrent("RNN", 1, 1, clip=[0.5]),
    *recurrent("GRU", 3, 1, linear_before_reset=[0, 1]),
    *recurrent("LSTM", 4, 2, input_forget=[0, 1], clip=[1.5]),
    *grid("Pad", [IMAGE, ints(0, 0, 2, -1, 0, 0, -2, 3)], mode=["constant", "edge", "reflect", "wrap"]),
    *grid("Pad", [IMAGE], opset=9, pads=[[0, 1, 2, 0, 0, 0, 1, 3]], value=[1.5]),
    *grid("Slice", [IMAGE], opset=9, starts=[[1, -4]], ends=[[1000, -1]], axes=[[3, 2]]),
    *grid("Split", [IMAGE], 3, axis=[2], num_outputs=[3]),
    *grid("Split", [IMAGE], 2, opset=11, axis=[1], split=[None, [1, 3]]),
    *grid("Clip", [IMAGE], opset=9, min=[-0.5], max=[None, 0.25]),
    *grid("Softmax", [IMAGE], opset=11, axis=[None, 2]),
    *grid("Hardmax", [IMAGE], opset=11, axis=[2]),
    *grid("TopK", [IMAGE], 2, opset=9, k=[3], axis=[2]),
    *grid("ReduceL2", [IMAGE], opset=11, axes=[None, [-1, 1]], keepdims=[0]),
    *grid("Dropout", [IMAGE], opset=10, ratio=[0.5]),
    *grid("DFT", [("n", "h", "w", 1), np.int64(8)], opset=17, axis=[None, 2], onesided=[1]),
    *grid("DynamicQuantizeLinear", [IMAGE], 3),
    *grid("DynamicQuantizeLinear", [lambda sizes: np.zeros(3, np.float32)], 3),
    *grid("ConvInteger", [lambda sizes: BYTES.reshape(1, 4, 6, 3), BYTES, np.uint8(9)], group=[2], pads=[[1, 1, 0, 2]]),
    *grid("Attention", [("n", 4, "h", 8), *[("n", 2, "w", 8)] * 2], opset=23, is_causal=[0, 1]),
]


@pytest.mark.parametrize(("kind", "inputs", "outputs", "opset", "attrs"), CASES)
def test_results_match(kind, inputs, outputs, opset, attrs, tmp_path):
    rng, helper = np.random.default_rng(zlib.crc32(kind.encode())), onnx.helper
    names = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
    graph = helper.make_graph([helper.make_node(kind, names, [f"y{n}" for n in range(outputs)], **attrs)], "g", [], [])
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in graph.node[0].output)
    feeds = [{} for _ in SIZES]
    for name, x in zip(names, inputs, strict=True):
        if isinstance(x, tuple) or callable(x):
            for feed, sizes in zip(feeds, SIZES, strict=True):
                feed[name] = x(sizes) if callable(x) else rng.standard_normal([sizes.get(n, n) for n in x], np.float32)
            shape = [None] * feed[name].ndim if callable(x) else x
            graph.input.append(
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(feed[name].dtype), shape)
            )
        elif x is not None:
            array = rng.standard_normal(x, np.float32) if isinstance(x, list) else np.asarray(x)
            graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(
        helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)]), tmp_path / "m.onnx"
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    ours, theirs = pt.load(tmp_path / "m.onnx"), onnxruntime.InferenceSession(tmp_path / "m.onnx", options)
    for feed in feeds:
        for result, expected in zip(ours(**feed).values(), theirs.run(None, feed), strict=True):
            np.testing.assert_allclose(result.numpy(), expected, 1e-4, 2e-5, strict=True)

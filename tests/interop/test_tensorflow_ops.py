"""Small TensorFlow functions, saved by TensorFlow and run by both. Between them they use every op that Plait reads."""

import inspect
import itertools

import numpy as np
import pytest

import plait as pt
from plait.formats.program import Code

tf = pytest.importorskip("tensorflow")
from tensorflow.python.framework import op_def_registry  # noqa: E402

from plait.formats.tensorflow import messages, tensors  # noqa: E402
from plait.formats.tensorflow.ops import OPERATORS  # noqa: E402
from plait.formats.tensorflow.ops.registry import is_ignored  # noqa: E402

raw = tf.raw_ops
EDGES = [0.0, -0.0, 1e-8, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -2.5, 6.0, 7.0, -30.0, np.inf, -np.inf, np.nan]
INPUTS = {  # a function's parameters say which it takes; a name stands for a size that the file leaves open
    "x": (("b", "t", 4), "float32"),
    "y": (("b", "t", 4), "float32"),
    "i": (("b", "t", 4), "int32"),
    "j": (("b", "t", 4), "int32"),
    "z": (("b", 4), "complex64"),
    "rows": (("b", 4), "float32"),
    "image": (("b", "h", "w", 4), "float32"),
    "volume": (("b", 5, 6, 4, 2), "float32"),
    "index": (("b", 2), "int64"),
    "edges": ((len(EDGES),), "float32"),
    "n": ((), "int32"),
}
SIZES = [{"b": 2, "t": 5, "h": 8, "w": 12, "n": 1}, {"b": 3, "t": 8, "h": 11, "w": 9, "n": 3}]


def example(name, sizes):
    shape, dtype = INPUTS[name]
    rng, shape = np.random.default_rng(list(name.encode())), [sizes.get(n, n) for n in shape]
    special = {"n": sizes["n"], "edges": EDGES, "index": rng.integers(0, 2, shape)}
    if name in special:
        return np.array(special[name], dtype)
    if dtype == "int32":
        return (rng.integers(1, 9, shape) * rng.choice([-1, 1], shape)).astype(dtype)
    return (rng.normal(size=shape) + (1j * rng.normal(size=shape) if name == "z" else 0)).astype(dtype)


def weights(*shape):
    return tf.constant(np.random.default_rng(shape).normal(size=shape).astype("float32"))


def each(names, *inputs):
    ops = [getattr(raw, name) for name in names.split()]
    return [op(**dict(zip(inspect.signature(op).parameters, inputs, strict=False))) for op in ops]


def first(x):
    return tf.transpose(x, [0, 3, 1, 2])


def shape_arithmetic(x):
    b, t, _ = tf.unstack(tf.shape(x))
    sizes = [b + t, -(-t - 1), b * t, t // 2, t % 3, tf.maximum(t, 6), tf.minimum(b, 2), tf.add_n([b, t, b])]
    sizes += [tf.reduce_prod(tf.shape(x)[:-1]), tf.reduce_sum(tf.shape(x)), tf.reduce_max(tf.shape(x)), tf.size(x)]
    sizes += [tf.where(t + 1 > 0, b, t), tf.cast(tf.gather(tf.shape(x, tf.int64), 1), tf.int32), raw.Rank(input=x)]
    sizes += [tf.concat([tf.shape_n([x, x])[1][::-1], [7]], 0)[2], tf.range(3)[2], tf.fill([2], t)[1]]
    tests = [t == 5, t != 5, t < 6, t >= b, raw.BroadcastArgs(s0=tf.shape(x), s1=[1, 1])]
    return [tf.zeros([size]) for size in sizes] + tests


def recurrence(x):
    steps = tf.transpose(x, [1, 0, 2])
    return tf.scan(lambda state, step: tf.tanh(step @ weights(4, 4) + state), steps, tf.zeros_like(steps[0]))


def fill_backwards(x):
    count = tf.shape(x)[1]
    items = tf.TensorArray(tf.float32, count, clear_after_read=False)
    _, items = tf.while_loop(lambda k, _: k < count, lambda k, a: (k + 1, a.write(count - 1 - k, x[:, k])), (0, items))
    return items.stack(), items.read(1), items.gather([2, 0]), raw.TensorListLength(input_handle=items.flow)


def grow_list(x):
    items = tf.TensorArray(tf.float32, 0, dynamic_size=True)
    return tf.while_loop(lambda k, _: k < tf.shape(x)[1], lambda k, a: (k + 1, a.write(k, x[:, k])), (0, items))[
        1
    ].stack()


def grow_tensor(rows, n):
    shapes = (tf.TensorShape([]), tf.TensorShape([None, 4]))
    return tf.while_loop(lambda k, _: k < n, lambda k, a: (k + 1, tf.concat([a, a * 2], 0)), (0, rows), shapes)


def checked(x, n):
    with tf.control_dependencies([tf.Assert(n > 0, ["n must be positive", n]), tf.no_op()]):
        return tf.debugging.check_numerics(x, "x"), tf.ensure_shape(x, [None, None, 4])


TABLE = tf.Variable(weights(5, 4))
TOTAL = tf.Variable(tf.zeros(4))


def assigned(rows, n):
    TOTAL.assign(rows[0])
    before = TOTAL.read_value()
    tf.while_loop(lambda k: k < n, lambda k: (k + tf.size(TOTAL.assign_add(rows[1])) // 4,), (0,))
    tf.cond(n > 1, lambda: TOTAL.assign_sub(before * 3), lambda: before)
    return before, TOTAL.read_value()


def batch_norms(image):
    given = dict(x=image, scale=weights(4), offset=-weights(4), mean=weights(4) / 2, variance=tf.abs(weights(4)))  # noqa: C408
    settings = [{"is_training": False}, {}, {"exponential_avg_factor": 0.25, "epsilon": 0.1}]
    ops = (raw.FusedBatchNorm, raw.FusedBatchNormV2, raw.FusedBatchNormV3)
    return [op(**given, **setting)[: 1 if setting == settings[0] else 3] for op in ops for setting in settings]


CASES = {
    "exact": lambda edges: each(
        "Abs Neg Ceil Floor Rint Round Sign Square Reciprocal IsFinite IsInf IsNan ZerosLike OnesLike", edges
    ),
    "transcendental": lambda edges: each(
        "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Erfc Exp Expm1 Log Log1p Rsqrt Sigmoid Sin Sinh Sqrt Tan Tanh",
        edges,
    ),
    "activations": lambda x: each("Relu Relu6 Elu Selu Softplus Softsign LeakyRelu L2Loss Softmax LogSoftmax", 5 * x),
    "float_pairs": lambda x, y: each(
        "Add AddV2 Sub Mul Div RealDiv FloorDiv FloorMod Mod TruncateMod TruncateDiv Maximum Minimum Atan2 "
        "SquaredDifference Less LessEqual Greater GreaterEqual",
        x,
        y,
    ),
    "guarded_pairs": lambda edges: each("DivNoNan MulNoNan Xdivy Xlogy Pow Equal NotEqual", edges[:, None], edges),
    "int_pairs": lambda i, j: each(
        "Div FloorDiv FloorMod Mod TruncateMod TruncateDiv BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift", i, j
    ),
    "logic": lambda i, j: [each("LogicalAnd LogicalOr", i > 0, j > 0), ~(i > 0), ~i, tf.add_n([i, j])],
    "unequal_shapes": lambda x: raw.NotEqual(x=x, y=[1.0, 2.0], incompatible_shape_error=False),
    "complex": lambda z: [each("ComplexAbs Conj Real Imag", z), tf.matmul(z[None], z[None], adjoint_a=True)],
    "casts": lambda x, z: (
        [tf.cast(x * 3, t) for t in ("int8", "int64", "bool", "float16", "float64")] + [tf.cast(z, "float32")]
    ),
    "selections": lambda x, y: [
        tf.where(x[..., :1] > 0, x, y),
        raw.Select(condition=x[:, 0, 0] > 0, x=x, y=y),
        raw.ClipByValue(t=x, clip_value_min=-0.5, clip_value_max=0.25),
    ],
    "constants": lambda rows: (
        [tf.constant([[1, 2]], dtype) for dtype in ("uint8", "int16", "uint32", "uint64", "float16", "complex128")]
        + [
            tf.compat.v1.constant([1.0, 2.0], shape=[20, 30]),
            tf.constant(3.0, shape=[40, 10]),
            tf.constant([], shape=[0, 2]),
        ]
        + [tf.constant([b"a\0", b""]), tf.constant([True, False]), tf.cast(tf.constant(1.5, "bfloat16"), "float32")]
    ),
    "copies": lambda x: [
        tf.identity_n([x, x + 1]),
        each("Snapshot StopGradient", x),
        raw.PlaceholderWithDefault(input=x, shape=None),
    ],
    "creation": lambda x, index: [
        tf.range(1, tf.shape(x)[1], 2),
        tf.range(4.0, 0.0, -0.5),
        tf.fill(tf.shape(x), x[0, 0, 0]),
        tf.one_hot(index - 1, 3, 5.0, -1.0, axis=1),
    ],
    "random": lambda x: [
        (lambda u: (u >= 0) & (u < 1))(tf.random.uniform(tf.shape(x))),
        tf.abs(tf.math.reduce_std(tf.random.normal([10000])) - 1) < 0.1,
    ],
    "seeded": lambda x, i: [
        tf.random.stateless_uniform(tf.shape(x[..., 1:]), i[0, 0, :2]),
        tf.random.stateless_normal([7], tf.constant([1 << 40, -3], "int64")),
    ],
    "shape_arithmetic": shape_arithmetic,
    "layout": lambda x, y: [
        tf.reshape(x, [tf.shape(x)[0], -1, 2]),
        tf.squeeze(tf.expand_dims(x, -2), 2),
        tf.reverse(tf.transpose(x, [2, 0, 1]), [0, -1]),
        tf.roll(x, [-1, 2], [2, 1]),
        tf.stack([x, y], -1),
        tf.unstack(x, axis=2),
        tf.concat([x, y, x], 1),
        tf.split(x, 2, -1),
        tf.split(x, [1, -1, 2], 1),
        tf.tile(x, [2, 1, 3]),
        tf.broadcast_to(x[:, :, :1], tf.shape(y)),
    ],
    "padding": lambda x: (
        [tf.pad(x, [[0, 1], [2, 0], [1, 3]], mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")]
        + [tf.pad(x, [[0, 0], [1, 1], [0, 0]], constant_values=2.0)]
    ),
    "slices": lambda x, n: [
        x[-1, 1:-1],
        x[..., None, ::-2],
        x[:, 3:0:-1, 2],
        x[:, : tf.shape(x)[1] - 1],
        x[:, -tf.shape(x)[0] :],
        x[:, n],
        x[:, 2:99],
        tf.slice(x, [1, 2, 0], [1, -1, 3]),
        tf.slice(x, [0, n, 1], [2, 2, 2]),
    ],
    "gathers": lambda x, index: [
        tf.gather(x, index, axis=-1),
        tf.gather(x, index, axis=2, batch_dims=1),
        raw.Gather(params=x, indices=index),
        tf.gather_nd(x, index),
        tf.reverse_sequence(x, index[:, 0] + 3, seq_axis=1),
        tf.linalg.band_part(x, 1, -1),
    ],
    "scatters": lambda x, rows, index: [
        tf.tensor_scatter_nd_add(x, index, rows),
        tf.tensor_scatter_nd_update(x, [[1, 2], [0, 0]], rows[:2]),
        tf.scatter_nd(index, rows, [2, 3, 4]),
        tf.math.unsorted_segment_sum(rows, index[:, 0] * 2 - 1, 3),
    ],
    "reductions": lambda x, i: [
        each("Sum Prod Max Min Mean", x, [0, -1]),
        each("Sum Max Mean", i, 1),
        each("All Any", i > 0, 2),
        each("Max Min", x[..., :0], 2),
        tf.reduce_mean(x, keepdims=True),
        [tf.argmax(i, 1), tf.argmin(i, -1, "int32"), tuple(tf.math.top_k(i, 2))],
    ],
    "running": lambda x: [
        fn(x, 1, *flags) for fn in (tf.cumsum, tf.math.cumprod) for flags in itertools.product([False, True], repeat=2)
    ],
    "products": lambda x, y, rows: [
        tf.matmul(rows, rows, transpose_a=True),
        tf.matmul(rows, weights(3, 4), transpose_b=True),
        raw.BatchMatMul(x=x, y=y, adj_x=True),
        raw.BatchMatMulV2(x=x, y=weights(1, 4, 3)),
        raw.BatchMatMulV3(x=x, y=y, adj_y=True, Tout=tf.float32),
        tf.einsum("...tc,...td->...cd", x, y),
        tf.tensordot(x, weights(4, 2), 1),
    ],
    "biases": lambda image: [
        tf.nn.bias_add(image, weights(4)),
        tf.nn.bias_add(first(image), weights(4), "NCHW"),
        raw.BiasAddV1(value=image, bias=weights(4)),
    ],
    "convolutions": lambda image: [
        tf.nn.conv2d(image, weights(3, 2, 4, 5), 2, "SAME"),
        tf.nn.conv2d(image, weights(3, 3, 4, 5), 1, "VALID", dilations=[2, 1]),
        tf.nn.conv2d(image, weights(2, 2, 4, 5), [1, 3], [[0, 0], [2, 0], [1, 3], [0, 0]]),
        tf.nn.conv2d(image, weights(3, 3, 2, 6), 1, "SAME"),
        tf.nn.depthwise_conv2d(image, weights(3, 3, 4, 2), [1, 2, 2, 1], "SAME"),
    ],
    "dilated": lambda image: (
        tf.nn.convolution(image, weights(3, 3, 4, 2), padding="SAME", dilations=2)
        + tf.nn.atrous_conv2d(image, weights(3, 3, 4, 2), 3, "SAME")
    ),
    "transposed": lambda image: [
        tf.nn.conv2d_transpose(image, weights(3, 3, 2, 4), tf.shape(image) * [1, 2, 2, 0] + [0, 0, 0, 2], 2, "SAME"),
        tf.nn.conv2d_transpose(image, weights(3, 3, 2, 4), tf.shape(image) + tf.constant([0, 2, 2, -2]), 1, "VALID"),
    ],
    "pools": lambda image: [
        [
            pool(image, [3, 2], 2, padding)
            for pool in (tf.nn.max_pool2d, tf.nn.avg_pool2d)
            for padding in ("SAME", "VALID")
        ],
        tf.nn.max_pool2d(image, 3, 2, [[0, 0], [1, 1], [0, 2], [0, 0]]),
        raw.MaxPoolV2(input=image, ksize=[1, 2, 2, 1], strides=[1, 1, 1, 1], padding="VALID"),
        tf.image.extract_patches(image, [1, 2, 3, 1], [1, 2, 1, 1], [1, 1, 2, 1], "SAME"),
    ],
    "volumes": lambda volume: [
        tf.nn.conv3d(volume, weights(2, 3, 2, 2, 3), [1, 1, 2, 1, 1], "SAME"),
        tf.nn.conv3d_transpose(volume, weights(2, 2, 2, 3, 2), [tf.shape(volume)[0], 10, 12, 8, 3], 2),
        [pool(volume, 2, 2, "SAME") for pool in (tf.nn.max_pool3d, tf.nn.avg_pool3d)],
    ],
    "batch_norms": batch_norms,
    "local_norm": lambda image: [tf.nn.lrn(image), tf.nn.lrn(image, 1, 2.0, 0.5, 0.75)],
    "losses": lambda rows, index: [
        tuple(raw.SoftmaxCrossEntropyWithLogits(features=rows, labels=tf.nn.softmax(-rows))),
        tuple(raw.SparseSoftmaxCrossEntropyWithLogits(features=rows, labels=index[:, 0])),
    ],
    "resizes": lambda image: [
        op(images=image, size=size, **setting)
        for op in (raw.ResizeBilinear, raw.ResizeNearestNeighbor)
        for size in ([5, 17], tf.shape(image)[1:3] * 2)
        for setting in ({}, {"align_corners": True}, {"half_pixel_centers": True})
    ],
    "blocks": lambda image: [tf.nn.depth_to_space(image, 2), tf.nn.space_to_depth(image[:, :8, :6], 2)],
    "variables": lambda index: [
        tf.gather(TABLE, index),
        TABLE.gather_nd(index),
        raw.VariableShape(input=TABLE.handle),
        tf.function(lambda: TABLE * 2)(),
        tf.function(lambda x: x + 1)(index),
    ],
    "assigned": assigned,
    "checked": checked,
    "branches": lambda x, n: [
        tf.cond(n > 1, lambda: x + 1, lambda: x * TABLE[0]),
        tf.cond(tf.shape(x)[1] > 6, lambda: x + 1, lambda: -x),
        tf.switch_case(n - 2, [lambda: x, lambda: -x, lambda: x * x]),
        tf.switch_case(n, [lambda: x, lambda: x * TABLE[1], lambda: x * x]),
    ],
    "until": lambda x: tf.while_loop(lambda k, a: tf.reduce_sum(a * a) < 1e4, lambda k, a: (k + 1, a * 1.5), (0, x)),
    "stepped": lambda x: tf.while_loop(
        lambda k, a: k < tf.shape(x)[1], lambda k, a: (k + 2, a + x[:, k]), (1, x[:, 0]), maximum_iterations=3
    ),
    "nested": lambda x: tf.map_fn(lambda row: tf.foldl(lambda a, b: a * 0.5 + b, row), x),
    "recurrence": recurrence,
    "fill_backwards": fill_backwards,
    "grow_list": grow_list,
}
SIZED_BY_VALUES = {
    "grow_tensor": grow_tensor,
    "nonzero": lambda x: [tf.where(x > 0), tf.boolean_mask(x, x > 0)],
    "sized_by_input": lambda x, n: [x[:, :n], tf.range(n), tf.cond(n > 1, lambda: x[:1], lambda: x)],
    "sized_by_float": lambda x: tf.zeros([tf.cast(tf.cast(tf.shape(x)[1], "float32") * 1.5, "int32")]),
    "bad_branch": lambda x, n: tf.cond(n > 9, lambda: tf.reshape(x, [tf.shape(x)[0], 4]), lambda: x[:, 0]),
    "squeeze_all": lambda x: tf.squeeze(x[:1]),
}
OF_TENSORFLOW_1 = {"Assign", "AssignAdd", "AssignSub"}  # test_tensorflow_files.py has these


def signature_of(fn):
    names = list(inspect.signature(fn).parameters)
    specs = [tf.TensorSpec([None if isinstance(n, str) else n for n in INPUTS[a][0]], INPUTS[a][1], a) for a in names]
    flat = tf.function(lambda *xs: {f"{n:02}": y for n, y in enumerate(tf.nest.flatten(fn(*xs)))}, autograph=False)
    return flat.get_concrete_function(*specs)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root, path = tf.Module(), tmp_path_factory.mktemp("ops")
    root.held = [TABLE, TOTAL]
    signatures = {name: signature_of(fn) for name, fn in (CASES | SIZED_BY_VALUES).items()}
    tf.saved_model.save(root, str(path), signatures)
    return path, signatures


@pytest.mark.parametrize("name", CASES | SIZED_BY_VALUES)
def test_results_match(saved, name, monkeypatch):
    model = pt.load(saved[0], signature=name)
    if name in CASES:  # one graph must serve all sizes
        model.program()
        monkeypatch.delattr(Code, "trace")
    for sizes in SIZES:
        inputs = {key: example(key, sizes) for key in model.inputs}
        actual = model(**inputs)
        for key, expected in saved[1][name](**{key: tf.constant(x) for key, x in inputs.items()}).items():
            found, wanted = actual[key].numpy(), np.asarray(expected.numpy())
            if wanted.dtype.kind in "fc":
                np.testing.assert_allclose(found, wanted, 2e-5, 2e-5, err_msg=f"output {key}", strict=True)
            else:
                np.testing.assert_array_equal(found, wanted, f"output {key}", strict=True)


def test_every_op_is_in_the_table(saved):
    graph = messages.read(messages.SavedModel, str(saved[0] / "saved_model.pb")).meta_graphs[0].graph_def
    used = {node.op for function in graph.library.function for node in function.node_def}
    assert OPERATORS.keys() - used == OF_TENSORFLOW_1


@pytest.mark.parametrize("name", OPERATORS)
def test_attributes_and_outputs_are_declared_as_tensorflow_has_them(name):
    ours, theirs = OPERATORS[name], op_def_registry.get(name)
    if len(theirs.output_arg) > 1:
        assert [arg.name for arg in theirs.output_arg] == list(ours.outputs[: len(theirs.output_arg)])
    for attr in theirs.attr:
        assert attr.name in ours.attributes or is_ignored(attr.name)
        if attr.name in ours.attributes and (kind := attr.default_value.WhichOneof("value")):
            default, value = ours.attributes[attr.name].default, getattr(attr.default_value, kind)
            if kind == "list":
                assert default == () and set(value.i) <= {1}
            elif kind == "s":
                assert default == value.decode().replace("NDHWC", "NHWC")
            else:
                assert default is tensors.dtype_of(value) if kind == "type" else default == pytest.approx(value)

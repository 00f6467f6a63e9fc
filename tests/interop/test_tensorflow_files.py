"""Checkpoints, frozen graphs and TensorFlow 1's SavedModels, as TensorFlow writes them."""

import numpy as np
import pytest

import plait as pt

tf = pytest.importorskip("tensorflow")
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2  # noqa: E402

v1 = tf.compat.v1
pytestmark = pytest.mark.filterwarnings("ignore:::tensorflow")
RNG = np.random.default_rng(0)
DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 bfloat16 float16 float32 float64 complex64 complex128"


def assert_same_as_tensorflow_reads(prefix):
    loaded, reader = pt.checkpoint.load(prefix), tf.train.load_checkpoint(prefix)
    assert loaded.keys() == reader.get_variable_to_shape_map().keys() - {"_CHECKPOINTABLE_OBJECT_GRAPH"}
    for name, tensor in loaded.items():
        expected = reader.get_tensor(name)
        np.testing.assert_array_equal(tensor.numpy(), np.array(expected, tensor.dtype.dtype), strict=True)
        assert tensor.dtype.name == reader.get_variable_to_dtype_map()[name].name


def test_a_checkpoint_of_every_dtype_with_an_index_of_many_blocks(tmp_path):
    values = {name: tf.cast(RNG.uniform(0, 99, (3, 5)), name) for name in DTYPES.split()}
    values |= {"texts": [[b"", b"a\0"], [b"b" * 300, "é".encode()]], "scalar": 1.5, "empty": tf.zeros((0, 3))}
    values |= {f"{n:04}{'long' * 100}": n for n in range(1000)}
    tf.raw_ops.SaveV2(
        prefix=str(tmp_path / "all"),
        tensor_names=list(values),
        shape_and_slices=[""] * len(values),
        tensors=list(values.values()),
    )
    assert (tmp_path / "all.index").stat().st_size > 1 << 18
    assert_same_as_tensorflow_reads(str(tmp_path / "all"))


def test_tensors_that_are_cut_across_shards(tmp_path):
    held = tf.train.Checkpoint(w=tf.Variable(RNG.normal(size=(9000, 3))), b=tf.Variable(RNG.normal(size=(2, 300))))
    policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=3000)
    prefix = held.write(str(tmp_path / "cut"), tf.train.CheckpointOptions(experimental_sharding_callback=policy))
    assert len(list(tmp_path.glob("cut.data-*"))) > 10
    assert_same_as_tensorflow_reads(prefix)


@pytest.mark.parametrize("use_resource", [False, True])
@pytest.mark.parametrize("as_text", [False, True])
def test_a_saved_model_of_tensorflow_1(tmp_path, use_resource, as_text):
    rows = RNG.normal(size=(5, 3)).astype("float32")
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 3])
        w = v1.get_variable("w", [3, 2], use_resource=use_resource)
        calls, last = (v1.get_variable(n, initializer=2.0, trainable=False, use_resource=use_resource) for n in "cl")
        with tf.control_dependencies([v1.assign(last, x[0, 0])]):
            outputs = {"y": x @ w, "up": v1.assign_add(calls, 3.0) + 0, "down": v1.assign_sub(last, 1.0) + 0}
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(tmp_path / "m"))
        signature = v1.saved_model.predict_signature_def({"x:in": x}, outputs)
        builder.add_meta_graph_and_variables(session, ["serve"], {"predict": signature})
        builder.add_meta_graph(["train"])
        builder.save(as_text)
        model = pt.load(tmp_path / "m")
        for _ in range(2):
            actual = model(rows)
            for name, expected in session.run(outputs, {x: rows}).items():
                np.testing.assert_allclose(actual[name].numpy(), expected, 1e-5, 1e-6)
    assert {name: v.trainable for name, v in model.variables.items()} == {"w": True, "c": False, "l": False}


@pytest.fixture(scope="module")
def recurrence():
    w = tf.Variable(RNG.normal(size=(4, 4)).astype("float32"))

    @tf.function(input_signature=[tf.TensorSpec([None, None, 4], name="steps")], autograph=False)
    def fn(steps):
        states = tf.scan(lambda state, step: tf.tanh(step @ w + state), steps, tf.zeros_like(steps[0]))
        return tf.cond(tf.reduce_sum(states) > 0, lambda: states, lambda: -states)

    return fn


@pytest.mark.parametrize("name", ["graph.pb", "graph.pbtxt"])
def test_a_frozen_graph(tmp_path, recurrence, name):
    graph = convert_variables_to_constants_v2(recurrence.get_concrete_function(), lower_control_flow=False).graph
    model = pt.load(tf.io.write_graph(graph, str(tmp_path), name, as_text=name.endswith("txt")))
    for shape in [(5, 2, 4), (1, 3, 4)]:
        steps = RNG.normal(size=shape).astype("float32")
        np.testing.assert_allclose(model(steps=steps)["Identity"].numpy(), recurrence(steps), 1e-5, 1e-6)


def test_lowered_control_flow_is_refused_with_the_cure(tmp_path, recurrence):
    graph = convert_variables_to_constants_v2(recurrence.get_concrete_function()).graph
    with pytest.raises(pt.errors.Unimplemented, match=r"'Enter'.*lower_control_flow=False"):
        pt.load(tf.io.write_graph(graph, str(tmp_path), "graph.pb", as_text=False))

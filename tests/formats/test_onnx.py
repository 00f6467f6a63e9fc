"""Models written in ONNX's text form, against NumPy."""

import numpy as np
import pytest

import plait as pt

onnx = pytest.importorskip("onnx")


@pytest.fixture
def load(tmp_path):
    def load(text, opset=21, **weights):
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "my": 1]> {text}')
        model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
        onnx.save(model, tmp_path / "model.onnx")
        return pt.load(tmp_path / "model.onnx")

    return load


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def result(model, *inputs):
    (only,) = model(*inputs).values()
    return only.numpy()


@pytest.mark.parametrize(("mode", "expected"), [("round_prefer_floor", [10, 30]), ("round_prefer_ceil", [20, 40])])
def test_nearest_resize_breaks_ties_as_it_is_told(load, mode, expected):
    model = load(f"""g (float[4] x) => (float[2] y) <int64[1] size = {{2}}>
        {{ y = Resize<nearest_mode = "{mode}">(x, "", "", size) }}""")
    assert result(model, [10, 20, 30, 40]).tolist() == expected


@pytest.mark.parametrize(("kernel", "expected"), [(3, [6, 12]), (1, [3, 9])])
def test_ceil_mode_adds_no_window_that_starts_outside(load, kernel, expected):
    text = f"""g (float[1, 1, 4] x) => (float[1, 1, 2] y)
        {{ y = AveragePool<kernel_shape = [{kernel}], strides = [2], ceil_mode = 1>(x) }}"""
    assert result(load(text, 22), [[[3, 6, 9, 15]]]).tolist() == [[expected]]


def test_shape_arithmetic_leaves_one_graph_for_all_sizes(load):
    model = load(
        """g (float[batch, time, 6] x) => (float[?, ?] y)
        <int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] rest = {-1}> {
            shape = Shape(x)
            batch = Gather(shape, zero)
            time = Slice(shape, one, two)
            rows = Slice(table, zero, time)
            total = Add(x, rows)
            tokens = Mul(batch, time)
            count = Mul(tokens, two)
            halves = Concat<axis = 0>(count, rest)
            y = Reshape(total, halves)
        }""",
        table=(table := floats(8, 6)),
    )
    assert str(model.outputs["y"]) == "float32[2*batch*time, 3]"
    assert not {node.op.name for node in model.graph.nodes} & {"gather", "concat", "multiply"}
    kernels = []
    for batch, time in [(2, 3), (1, 1), (3, 8)]:
        x = floats(batch, time, 6)
        np.testing.assert_array_equal(result(model, x), (x + table[:time]).reshape(-1, 3))
        kernels.append(pt.context().cache_stats()["kernels"])
    assert kernels == sorted(kernels, reverse=True)
    with pytest.raises(pt.errors.InvalidArgument, match=r"'Add' node 'total'.*\(1, 9, 6\) and \(8, 6\)"):
        model(floats(1, 9, 6))


@pytest.mark.parametrize(("start", "end", "step"), [(1, 4, 1), (-3, 2**63 - 1, 2), (-2, -(2**63), -1), (3, 20, 1)])
def test_a_slice_is_clamped_where_the_general_graph_assumed_it_would_not_be(load, start, end, step):
    model = load(f"""g (float[n] x) => (float[?] y)
        <int64[1] start = {{{start}}}, int64[1] end = {{{end}}}, int64[1] step = {{{step}}}>
        {{ y = Slice(x, start, end, "", step) }}""")
    for length in (30, 5, 3, 2, 0):
        np.testing.assert_array_equal(result(model, x := floats(length)), x[start:end:step])


def test_sizes_with_two_names_or_none_may_be_equal_or_broadcast(load):
    model = load("g (float[a, ?] x, float[b, ?] y) => (float[?, ?] z) { z = Add(x, y) }")
    assert model.outputs["z"].ndim == 2
    for shapes in [((2, 3), (2, 3)), ((1, 3), (2, 1))]:
        x, y = (floats(*shape) for shape in shapes)
        np.testing.assert_array_equal(result(model, x, y), x + y)


def test_a_decision_about_a_size_is_made_for_each_call(load):
    model = load("""g (float[n, m] x) => (float[] squeezed, float[] chosen) <int64[1] one = {1}> {
        squeezed = Squeeze(x)
        rows = Shape<end = 1>(x)
        is_single = Equal(rows, one)
        chosen = If(is_single) <
            then_branch = t () => (float[] a) { a = Transpose(x) }, else_branch = e () => (float[] b) { b = Neg(x) }>
    }""")
    for x in (floats(1, 3), floats(2, 3)):
        results = model(x)
        np.testing.assert_array_equal(results["squeezed"], x.squeeze(), strict=True)
        np.testing.assert_array_equal(results["chosen"], x.T if len(x) == 1 else -x, strict=True)


def test_shapes_that_depend_on_data(load):
    model = load("""g (float[6] x, int64[2] shape) => (int64[2, ?] y)
        { z = Reshape(x, shape) positive = Relu(z) y = NonZero(positive) }""")
    for shape in ([2, 3], [3, 2]):
        np.testing.assert_array_equal(result(model, x := floats(6), shape), np.nonzero(x.reshape(shape) > 0))


LOOP = """g (float[n] x, int64 most, bool start) => ({results}) <float limit = {{20.0}}> {{
    {names} = Loop(most, start, x) <body = b (int64 trip, bool going, float[?] old) => (bool again, {results}) {{
        {step}
        total = ReduceSum<keepdims = 0>(new)
        again = Less(total, limit)
    }}>
}}"""


@pytest.mark.parametrize(
    ("results", "step", "advance", "is_one_graph"),
    [
        ("float[] new", "new = Add(old, x)", np.add, True),
        ("float[] new", "new = Concat<axis = 0>(old, x)", np.append, False),
        ("float[] new, float[] total", "new = Add(old, x)", np.add, False),
    ],
)
def test_loops_stop_at_their_limit_or_condition(load, results, step, advance, is_one_graph):
    text = LOOP.format(results=results, names=results.replace("float[] ", ""), step=step)
    head, body = text.split("<body")
    model = load(head.replace("new", "last").replace("total", "totals") + "<body" + body)
    assert (model.outputs["last"] is not None) == is_one_graph
    for most, going in [(2, True), (50, True), (0, True), (5, False)]:
        x = last = np.float32([1, 2])
        outputs, totals = model(x, most, going), []
        while going and len(totals) < most:
            totals.append((last := advance(last, x)).sum())
            going = totals[-1] < 20
        assert outputs["last"].tolist() == last.tolist()
        assert "totals" not in outputs or outputs["totals"].tolist() == totals


@pytest.mark.parametrize(("most", "again", "expected"), [(2**63 - 1, "Less(new, limit)", 3), (4, "Identity(going)", 4)])
def test_loops_with_constant_limits_stack_their_results(load, most, again, expected):
    model = load(f"""g (float x) => (float[?] all) <int64 most = {{{most}}}, bool yes = {{1}}, float limit = {{5}}> {{
        last, all = Loop(most, yes, x) <body = b (int64 i, bool going, float old) => (bool again, float new, float old)
            {{ new = Add(old, old) again = {again} }}>
    }}""")
    assert result(model, 1).tolist() == [1, 2, 4, 8][:expected]


def test_large_constants_are_not_computed_while_tracing(load):
    model = load("""g (int64 x) => (int64[?] y) <int64 zero = {0}, int64 one = {1}, int64 many = {1000000000000}>
        { r = Range(zero, many, one) y = Add(r, x) }""")
    assert model.outputs["y"].shape == (10**12,)


def test_functions_take_attributes_and_call_one_another(load):
    model = load("""g (float[n] x) => (float[n] y) { a = my.Twice<slope = 0.5>(x) y = my.Twice(a) }
        <domain: "my", opset_import: ["": 21, "my": 1]>
        Twice <slope: float = 0.25> (x) => (y) { a = my.Once<alpha: float = @slope>(x) y = Add(a, a) }
        <domain: "my", opset_import: ["": 21]>
        Once <alpha> (x) => (y) { y = LeakyRelu<alpha: float = @alpha>(x) }""")
    assert result(model, [-8, 3]).tolist() == [-4, 12]


def test_weights_are_variables_laid_out_for_plait_and_settings_are_not(load):
    model = load(
        """g (float[n, 2, 1, 1] x) => (float[n, 3, 2, 2] y) <float half = {0.5}, float[4] zoom = {1, 1, 2, 2}> {
            a = Conv(x, w)
            b = BatchNormalization<epsilon = 0.0>(a, scale, bias, mean, variance)
            c = Resize(b, "", zoom)
            y = Mul(c, half)
        }""",
        w=floats(3, 2, 1, 1),
        **{name: np.full(3, 4, np.float32) for name in ("scale", "bias", "mean", "variance")},
    )
    assert list(model.variables) == ["w", "scale", "bias", "mean", "variance"]
    assert [variable.trainable for variable in model.variables.values()] == [True, True, True, False, False]
    x = floats(5, 2, 1, 1)
    grads = pt.grad(lambda model: model(x)["y"].sum())(model)
    expected = np.broadcast_to(4 * x.sum((0, 2, 3))[:, None], (1, 1, 2, 3))
    np.testing.assert_allclose(grads.variables["w"], expected, rtol=1e-5, strict=True)
    model.variables["w"].assign(pt.zeros((1, 1, 2, 3)))
    assert (result(model, x) == -2).all()


def test_narrow_weights_are_dequantized(load):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    text = "g (float[2] scale) => (float[2, 2] y) { y = DequantizeLinear<axis = 0>(w, scale) }"
    model = load(text, w=np.array([[-8, 7], [1, 2]], ml_dtypes.int4))
    assert result(model, [0.5, 2]).tolist() == [[-4, 3.5], [2, 4]]


def test_all_that_is_unsupported_is_listed_at_once(load):
    with pytest.raises(pt.errors.Unimplemented) as caught:
        load("""g (float[2] x, bool flag, seq(float) s) => (float[2] y) {
            a = my.Mystery(x)
            b = Relu<colour = 1>(a)
            c = Gelu<approximate = "cubic">(b)
            d = Cast<to = 17>(c)
            y = If(flag) <
                then_branch = t () => (float[2] e) { e = Nonesuch(d) },
                else_branch = e () => (float[2] f) { f = RandomNormalLike<seed = 1.0>(d) }>
        }""")
    for word in ("my.Mystery", "colour", "cubic", "float8e4m3fn", "Nonesuch", "seed", "'s', which is no tensor"):
        assert word in str(caught.value)
    with pytest.raises(pt.errors.Unimplemented, match="Add as it was before opset 9"):
        load("g (float[2] x) => (float[2] y) { y = Add(x, x) }", 6)
    with pytest.raises(pt.errors.Unimplemented, match="opset 999"):
        load("g (float[2] x) => (float[2] y) { y = Add(x, x) }", 999)


def test_a_saved_module_loads_with_its_parameters_and_loops(tmp_path):
    layer = pt.nn.Linear(3, 3)
    layer.bias.trainable = False

    def run(xs):
        state, history = pt.scan(lambda h, x: (pt.tanh(layer(h) + x), h), pt.zeros(3), xs, reverse=True)
        return {"state": pt.cond(state[0] > 0, pt.exp, pt.negative, state), "history": history}

    pt.save(path := tmp_path / "model.onnx", run, pt.Spec(("time", 3), pt.float32))
    onnx.checker.check_model(path, full_check=True)
    model = pt.load(path)
    assert list(model.variables) == ["layer.weight"] and str(model.outputs["history"]) == "float32[time, 3]"
    for xs in (floats(4, 3), floats(1, 3), floats(0, 3)):
        for name, expected in run(xs).items():
            np.testing.assert_allclose(model(xs)[name], expected, 1e-5, 1e-6, strict=True)


def test_export_lists_what_it_cannot_write_and_keeps_the_old_file(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(b"old")
    with pytest.raises(pt.errors.Unimplemented, match="cholesky, cumulative_prod"):
        pt.save(path, lambda x: pt.cumulative_prod(pt.linalg.cholesky(x), 0), pt.eye(2))
    with pytest.raises(pt.errors.Unimplemented, match="random numbers"):
        pt.save(path, lambda x: x + pt.random.normal(2), pt.ones(2))
    assert path.read_bytes() == b"old"


def test_bernoulli_draws_ones_at_the_given_rates(load):
    pt.random.seed(0)
    model = load("g (float[n, 4] x) => (float[n, 4] y) { y = Bernoulli(x) }")
    chances = np.tile(np.float32([0, 0.1, 0.7, 1]), (10_000, 1))
    np.testing.assert_allclose(result(model, chances).mean(0), chances[0], rtol=0.1)

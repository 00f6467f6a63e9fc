import copy
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest
from op_table import ALL

import plait as pt

A = pt.asarray


@pytest.mark.parametrize("name", [*ALL, "string"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 1, 2, 3)])
def test_every_dtype_is_copied_and_pickled_with_equal_bits(name, shape):
    x = pt.full(shape, b"a\0" if name == "string" else True, dtype=getattr(pt, name))
    for same in (x.to_device("CPU:0"), A(x, copy=True), A(x.numpy()), copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        assert (type(same), same.dtype, same.shape, same.tolist()) == (pt.Tensor, x.dtype, shape, x.tolist())


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (1.0, pt.float32),
        ([1, 2], pt.int64),
        ([True], pt.bool),
        ([1, 2.5], pt.float32),
        ([1j], pt.complex64),
        ([], pt.float32),
        (["é", b"b"], pt.string),
        (np.zeros(2), pt.float64),
        (np.zeros(2, ">i2"), pt.int16),
        ([A(1), 2.0], pt.float32),
    ],
)
def test_the_dtype_that_data_gets(data, dtype):
    assert A(data).dtype is dtype


def test_numpy_arrays_are_copied_unless_asked():
    array = np.zeros(2)
    copied, shared = A(array), A(array, copy=False)
    detached = A(shared, copy=True)
    array[0] = 1
    shared[1] = 2
    assert (copied.tolist(), detached.tolist(), shared.tolist(), array.tolist()) == ([0, 0], [0, 0], [1, 2], [1, 0])
    with pytest.raises(ValueError, match="read-only"):
        copied.numpy()[0] = 1


def test_constants_that_compare_equal_are_kept_apart():
    assert [pt.full(1, fill).numpy().tobytes() for fill in (0.0, -0.0)] == [b"\0\0\0\0", b"\0\0\0\x80"]
    assert [pt.full(1, fill).dtype for fill in (1, 1.0, True)] == [pt.int64, pt.float32, pt.bool]
    z = A([complex(-4, -0.0)])
    assert [pt.sqrt(z + complex(0, zero) + complex(0, -0.0)).item() for zero in (0.0, -0.0)] == [2j, -2j]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: A([[1], [2, 3]]), ValueError, "asarray"),
        (lambda: A(2**70), ValueError, "asarray"),
        (lambda: A([300], dtype=pt.uint8), ValueError, "300"),
        (lambda: A([1j], dtype=pt.float32), ValueError, "imaginary"),
        (lambda: A([1j]).astype(pt.float32), ValueError, "imaginary"),
        (lambda: pt.zeros((-1, 2)), ValueError, "negative"),
        (lambda: pt.zeros(2.0), ValueError, "integer"),
        (lambda: pt.zeros((2**40, 2**40)), MemoryError, "too large"),
        (lambda: pt.full(2, "a", dtype=pt.int8), ValueError, "int8"),
        (lambda: pt.arange(0, 300, dtype=pt.uint8), ValueError, "299"),
        (lambda: pt.arange(0, 1, 0), ValueError, "step"),
        (lambda: pt.pad(pt.ones(2), -1), ValueError, "negative"),
        (lambda: pt.pad(pt.ones((2, 2)), [(1, 1)] * 3), ValueError, "2 pairs"),
        (lambda: pt.pad(pt.ones(2), 1, "mean"), ValueError, "mode"),
        (lambda: pt.pad(pt.ones(0), 1, "edge"), ValueError, "empty"),
        (lambda: pt.clip(pt.ones(2, dtype=pt.uint8), 300), ValueError, "does not fit"),
        (lambda: pt.where(A(True), pt.ones(2, dtype=pt.uint8), 300), ValueError, "does not fit"),
        (lambda: pt.nn.embedding([0], 1.0), ValueError, "axis of rows"),
        (lambda: pt.nn.layer_norm(pt.ones(2), [1.0, 1.0, 1.0]), ValueError, "3 channels"),
        (lambda: pt.top_k(pt.ones(2), 3), ValueError, "3 elements"),
        (lambda: pt.sort(A([1j])), ValueError, "complex64"),
        (lambda: pt.repeat(pt.ones(2), [1, -1]), ValueError, "negative"),
        (lambda: pt.einsum("ij,jk", pt.ones((2, 3)), pt.ones((4, 5))), ValueError, "sizes 3 and 4"),
        (lambda: pt.einsum("ij->k", pt.ones((2, 3))), ValueError, "labels"),
        (lambda: pt.einsum("i", pt.ones((2, 3))), ValueError, "2 axes"),
        (lambda: pt.einsum("i,j", pt.ones(2)), ValueError, "2 operands"),
        (lambda: pt.fft.fft(pt.ones(2), norm="unit"), ValueError, "norm"),
        (lambda: pt.fft.rfft(A([1j])), ValueError, "complex64"),
        (lambda: pt.fft.irfft(A([1j])), ValueError, "one point"),
        (lambda: pt.linalg.inv(pt.ones((2, 3))), ValueError, "square"),
        (lambda: pt.linalg.inv(pt.ones((2, 2))), np.linalg.LinAlgError, "singular"),
        (lambda: pt.function(pt.linalg.cholesky)(-pt.eye(2)), np.linalg.LinAlgError, "positive definite"),
        (lambda: pt.Tensor([1.0]), ValueError, "pt.asarray"),
        (lambda: pt.random.uniform(2, 5, (3,)), ValueError, "shape goes first"),
        (lambda: pt.random.normal(0.0, 1.0, (3,)), ValueError, "shape goes first"),
        (lambda: pt.execute("scale", [pt.ones(1)] * 3), ValueError, "2 operands"),
    ],
)
def test_bad_input_is_named_at_the_users_line(call, error, words):
    with pytest.raises(error, match=rf"test_tensor\.py:\d+: .*{words}") as caught:
        call()
    assert isinstance(caught.value, pt.errors.Error)


@pytest.mark.parametrize("number", [-1, 256, 2**70])
def test_an_int_beyond_the_dtype_compares_as_in_numpy(number):
    def compare(x):
        return x == number, x != number, x < number, number <= x, pt.greater(number, x), pt.greater_equal(x, number)

    data = np.array([0, 255], np.uint8)
    wanted = data == number, data != number, data < number, number <= data, number > data, data >= number
    for run in (compare, pt.function(compare)):
        assert [x.tolist() for x in run(A(data))] == [x.tolist() for x in wanted]


def test_numpy_and_python_take_tensors():
    x = A([[1.0, 2.0], [3.0, 6.0]])
    assert [float(f(x)) for f in (np.sum, np.mean, np.max, np.argmin, np.all)] == [12, 3, 6, 0, 1]
    assert (3 in x, 4 in x) == (True, False)
    assert isinstance(np.ones(2) * x, pt.Tensor)


def test_repr():
    assert repr(A([1.5, 2])) == "Tensor([1.5, 2. ], shape=(2,), dtype=float32, device=CPU:0)"
    shapes = [(10**6,), (1000, 1000), (100, 100, 100), (10,) * 6, (2,) * 20]
    for x in [*[pt.full(shape, -1 / 3 + 1j / 7, dtype=pt.complex128) for shape in shapes], A([b"x" * 10**6] * 200)]:
        assert len(repr(x)) < 2000
        assert f"shape={x.shape}, dtype={x.dtype}" in repr(x)
    texts = []
    pt.function(lambda x: texts.append(repr(x)))(pt.ones(2))
    assert texts == ["Tensor(<no value>, shape=(2,), dtype=float32, device=CPU:0)"]


def test_debug_info_and_devices():
    x = A(np.zeros((3, 2), np.float32))
    assert x.debug_info() == ((3, 2), (8, 4), 24)
    assert x.T.debug_info().strides == (4, 8)
    assert A(1).debug_info().shape == ()
    assert x.backing_device is x.device is pt.devices()[0]


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk,kl,lm,mn,no->io", [(2, 3), (3, 4), (4, 2), (2, 5), (5, 1), (1, 3)]),
        ("...a,...a", [(2, 1, 3), (4, 3)]),
        ("iji,j->ji", [(3, 2, 3), (1,)]),
        ("iii", [(2, 2, 2)]),
        ("Ba,,c", [(2, 3), (), (0,)]),
        ("a...b,b...->...a", [(2, 4, 3), (3,)]),
    ],
)
def test_einsum(subscripts, shapes):
    arrays = [np.random.default_rng(0).integers(-5, 5, shape) for shape in shapes]
    np.testing.assert_array_equal(pt.einsum(subscripts, *arrays).numpy(), np.einsum(subscripts, *arrays), strict=True)


def test_einsum_avoids_a_large_intermediate():
    column = pt.ones((50, 1))
    graph = pt.function(lambda x: pt.einsum("ia,ja,jb->ib", x, x + 1, x + 2)).lower(column).graph
    assert max(value.spec.size for node in graph.nodes for value in node.outputs) <= 50


def test_one_trace_serves_every_length():
    def f(xp, x):
        padded = xp.pad(x, ((1, 2), (0, 0)), "reflect"), xp.pad(x, 1), xp.tile(x, (2, 1)), xp.diff(x, axis=0)
        products = xp.einsum("ni,nj,nk->ijk", x, x, x), xp.linalg.trace(x @ x.T), xp.linalg.svdvals(x)
        return *padded, *products, xp.sort(x, axis=0), xp.fft.rfft(x, axis=0), xp.roll(x, 1, axis=0)

    traces = []
    compiled = pt.function(lambda x: traces.append(1) or f(pt, x), signature=[pt.Spec(("n", 3), pt.float64)])
    for length in (1, 2, 6):
        x = np.random.default_rng(0).normal(size=(length, 3))
        for result, wanted in zip(compiled(x), f(np, x), strict=True):
            np.testing.assert_allclose(result.numpy(), wanted, atol=1e-12, strict=True)
    assert len(traces) == 1
    with pytest.raises(pt.errors.InvalidArgument, match="empty axis"):
        pt.function(pt.max, signature=[pt.Spec(("n",), pt.float32)])(pt.zeros(0))


def test_rolling_a_named_axis():
    def f(xp, x):
        return [xp.roll(x, shift) for shift in (-7, -2, 2, 7)] + [xp.fft.ifftshift(x), xp.fft.fftshift(x)]

    compiled = pt.function(lambda x: f(pt, x), signature=[pt.Spec(("n",), pt.int64)])
    for x in map(np.arange, (0, 1, 2, 5)):
        assert [y.tolist() for y in compiled(x)] == [y.tolist() for y in f(np, x)]


def test_rare_functions_are_loaded_on_first_use():
    rare = "numpy.fft threadpoolctl llvmlite ml_dtypes plait.primitives.sorting plait.primitives.decompositions"
    code = "import sys, plait as pt; pt.sum(pt.ones(3) + 1); sys.exit(len(set(sys.argv) & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code, *rare.split()], check=True)


def test_joining_many_tensors_compiles_nothing():
    rows = [pt.asarray(np.full(1000, n)) for n in range(200)]
    before = pt.context().cache_stats()["kernels"]
    stacked, joined = pt.stack(rows), pt.concat(rows)
    assert pt.context().cache_stats()["kernels"] <= before
    assert stacked.numpy()[:, 0].tolist() == joined.numpy()[::1000].tolist() == list(range(200))


def test_the_namespace_describes_itself():
    info = pt.__array_namespace_info__()
    assert pt.zeros((1,) * info.capabilities()["max dimensions"]).ndim == 64
    with pt.Context(default_float=pt.float64):
        made = {"real floating": A(1.0), "complex floating": A(1j), "integral": A(1), "indexing": pt.argmax([1])}
        assert info.default_dtypes() == {kind: x.dtype for kind, x in made.items()}
        assert (info.default_device(), info.devices()[0]) == (A(1).device,) * 2


@pytest.mark.parametrize("join", [pt.concat, pt.stack])
def test_joining_a_view_of_a_dict_reads_it_afresh_and_keeps_nothing(join):
    parts = {"a": A([1.0]), "b": A([2.0])}
    view, first = parts.values(), weakref.ref(parts["a"]._value.payload)
    assert join(view).reshape(-1).tolist() == [1, 2]
    parts["a"] = A([9.0])
    assert join(view).reshape(-1).tolist() == [9, 2]
    assert first() is None


def test_numbers_and_lists_stand_for_tensors_and_numpy_scalars_for_numbers():
    x = A([3.0, -4.0])
    assert pt.linalg.vector_norm(x, ord=np.float32(1)).item() == 7
    assert pt.nn.layer_norm(x, [2.0, 3.0], 1.0, eps=0).tolist() == [3, -2]

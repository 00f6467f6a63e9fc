import numpy as np
import pytest

import plait as pt

A = pt.asarray
EITHER_WAY = pytest.mark.parametrize("run", [lambda f: f, pt.function], ids=["eager", "compiled"])


def random_key(rng, shape, masks):
    """A valid key for that shape, of every kind of part."""
    parts, axis, has_ellipsis = [], 0, False
    common = [(), (2,), (3, 1), (2, 2), (0,)][rng.integers(5)]
    while axis < len(shape) and rng.random() < 0.9:
        size, kind = shape[axis], rng.choice(["int", "slice", "slice", "new", "rest", "tensor", "list", "mask"])
        if kind == "slice":
            start, stop = (None if rng.random() < 0.4 else int(rng.integers(-size - 2, size + 3)) for _ in range(2))
            parts.append(slice(start, stop, [None, 1, 2, -1, -3][rng.integers(5)]))
        elif kind == "int":
            parts.append(int(rng.integers(-size, size)))
        elif kind in ("tensor", "list"):
            index = rng.integers(-size, size, common[rng.integers(len(common) + 1) :])
            parts.append(
                index.tolist() if kind == "list" else np.asarray(index, rng.choice(["int8", "int64", "int64"]))
            )
        elif kind == "mask" and masks and not any(isinstance(part, np.ndarray | list) for part in parts):
            return (
                *parts,
                rng.random(shape[axis : axis + (1 if has_ellipsis else 2)]) < 0.5,
                *[slice(None)] * (len(shape) - axis - 1) * has_ellipsis,
            )
        elif kind == "rest" and not has_ellipsis:
            parts.append(...)
            has_ellipsis, axis = True, axis + int(rng.integers(len(shape) - axis + 1)) - 1
        else:
            parts.append(None)
            axis -= 1
        axis += 1
    return (*parts, *[slice(None)] * (len(shape) - axis) * has_ellipsis)


def cases(seed, count, masks):
    """A tensor's contents, a key, and something to assign there."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        shape = tuple(rng.integers(1, 5, rng.integers(0, 5)).tolist())
        data, key = np.asarray(rng.integers(0, 1000, shape)), random_key(rng, shape, masks)
        chosen = data[key].shape
        yield data, key, np.asarray(-rng.integers(1, 1000, chosen[rng.integers(len(chosen) + 1) :]))


def as_tensors(key):
    return tuple(A(part) if isinstance(part, np.ndarray) else part for part in key)


def read_and_written(x, key, new):
    read = x[key]
    x = x.copy() if isinstance(x, np.ndarray) else A(x)
    x[key] = new
    return read, x


def assert_same(results, wanted, key):
    for result, truth in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(result.numpy(), truth, str(key), strict=True)


@pytest.mark.parametrize("scoped", [False, True], ids=["short cut", "primitives"])
def test_random_keys_match_numpy(scoped):
    for data, key, new in cases(0, 600, masks=True):
        x = A(data)
        with pt.device("CPU:0" if scoped else None) if scoped else np.errstate():
            assert_same(read_and_written(x, as_tensors(key), A(new)), read_and_written(data, key, new), key)
        np.testing.assert_array_equal(x.numpy(), data)


def test_random_keys_match_numpy_compiled():
    drawn = list(cases(1, 80, masks=False))

    @pt.function
    def run(groups):
        results = []
        for (x, indices, new), (_, key, _) in zip(groups, drawn, strict=True):
            rest = iter(indices)
            results.append(read_and_written(x, tuple(next(rest) if isinstance(p, np.ndarray) else p for p in key), new))
        return results

    groups = [(A(data), [A(p) for p in key if isinstance(p, np.ndarray)], A(new)) for data, key, new in drawn]
    for results, (data, key, new) in zip(run(groups), drawn, strict=True):
        assert_same(results, read_and_written(data, key, new), key)


@EITHER_WAY
def test_an_index_out_of_range_raises_and_changes_nothing(run):
    x, read = A([5, 6, 7]), run(lambda x, i: x[i])
    assert read(x, A([-3])).tolist() == [5]
    for bad in (A([1, 3]), A([-4]), A([2**64 - 1], dtype=pt.uint64)):
        with pytest.raises(pt.errors.OutOfRange):
            read(x, bad)
    with pytest.raises(pt.errors.OutOfRange):
        read(pt.zeros((3, 0)), A([3]))

    def write(x, i):
        x[i] = 9

    for target in (x, pt.Variable(x)):
        with pytest.raises(pt.errors.OutOfRange, match=f"test_indexing.py:{write.__code__.co_firstlineno + 1}"):
            run(write)(target, A([0, 3]))
        assert target.tolist() == [5, 6, 7]


@EITHER_WAY
def test_the_last_write_to_a_place_wins_and_reads_add_their_gradients(run):
    def written(u, i):
        y = pt.zeros(3)
        y[i] = u
        return y

    i, u = A([2, 0, 2]), A([4.0, 5.0, 6.0])
    assert run(written)(u, i).tolist() == [5, 0, 6]
    assert run(written)(pt.flip(u), pt.flip(A([2, 2, 0]))).tolist() == [6, 0, 4]
    assert run(pt.grad(lambda u, i: pt.sum(written(u, i))))(u, i).tolist() == [0, 1, 1]
    assert run(pt.grad(lambda u, i: pt.sum(u[i])))(u, i).tolist() == [1, 0, 2]


def test_assignment_changes_no_other_tensor():
    for size in (4, 40_000):
        x = pt.arange(size) + 0
        view, alias, array = x[1:], A(x), x.numpy()
        x[1] = -1
        x[1:] = x[:-1]
        assert x[:3].tolist() == [0, 0, -1]
        assert (int(view[0]), int(alias[1]), array[1]) == (1, 1, 1)
    first = pt.zeros(1)
    first[0] = 5
    assert pt.zeros(1).tolist() == [0]


def test_assignment_is_in_place_when_nothing_else_sees_the_memory():
    x = A(np.zeros(100))
    address = x.numpy().ctypes.data
    x[3], x[A([4, 5])] = 1, A([2.0, 3.0])
    assert x.numpy().ctypes.data == address
    assert x[3:6].tolist() == [1, 2, 3]


def test_an_assignment_that_would_be_lost_raises():
    x = pt.zeros((2, 2))
    with pytest.raises(pt.errors.InvalidArgument, match=r"x\[a, b\]"):
        x[0][1] = 1


@pytest.mark.parametrize(
    "key", [3, (0, 0, 0), (..., ...), 1.0, "a", A([0.0]), A([True]), slice(0.5), (A([0, 1]), A([0, 1, 0]))]
)
def test_a_bad_key_is_an_index_error(key):
    x = A([[1, 2], [3, 4]])
    with pytest.raises(IndexError, match=r"test_indexing\.py"):
        x[key]
    with pytest.raises(IndexError, match=r"test_indexing\.py"):
        x[key] = 0
    assert x.tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("new", [0.5, A([1, 2, 3]), 2**70, b"a"])
def test_a_value_that_does_not_fit_is_refused(new):
    x = A([[1, 2], [3, 4]])
    with pytest.raises(pt.errors.InvalidArgument):
        x[0] = new
    assert x.tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("f", [lambda x: x[x > 0], pt.nonzero, pt.unique_values, lambda x: pt.repeat(x, x)])
@pytest.mark.parametrize("transform", [pt.function, pt.vmap])
def test_shapes_that_depend_on_values_are_eager_only(transform, f):
    with pytest.raises(pt.errors.FailedPrecondition, match="depends on values"):
        transform(f)(A([[1, 2]]))


def test_an_empty_mask_fits_any_axis():
    assert pt.ones((2, 3))[pt.zeros(0, dtype=pt.bool)].shape == (0, 3)


def test_a_scalar_can_be_assigned_under_a_traced_mask():
    @pt.function
    def clamp(x):
        x = x + 0
        x[x < 0] = 0
        return x

    assert clamp(A([1.0, -2.0])).tolist() == [1, 0]

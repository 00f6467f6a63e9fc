"""A compiled function gives the eager answer or raises."""

import copy
import dataclasses
import functools
import gc
import operator
import random
import threading
import warnings
import weakref
from collections import Counter, namedtuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import plait as pt
from plait.base.errors import FailedPrecondition, InvalidArgument
from plait.transforms.function.cache import MAX_TRACES

A = pt.asarray
ROWS = pt.Spec(("n", 3), pt.float32)
K = 2


def misses():
    return pt.context().cache_stats()["misses"]


def test_odd_inputs_and_outputs():
    x, y = A([1.0, 2.0]), A([3.0, 4.0])
    assert pt.function(lambda: pt.ones(2))().tolist() == [1, 1]
    assert pt.function(lambda x: None)(x) is None
    g = pt.function(lambda x, y, unused: (x, z := x - y, z, "tag", 7))
    for args, difference in [((x, y, x), [-2, -2]), ((x, x, x), [0, 0]), ((x, y, y), [-2, -2])]:
        same, first, second, *rest = g(*args)
        first[0], same[0] = 9, 9
        assert (second.tolist(), x.tolist(), rest) == (difference, [1, 2], ["tag", 7])


def test_a_result_is_never_overwritten_by_a_later_call():
    g = pt.function(lambda x: x + 1)
    for size in (3, 50_000):
        kept = [g(pt.full(size, float(n))).numpy()[1:] for n in range(4)]
        assert [set(part.tolist()) for part in kept] == [{1}, {2}, {3}, {4}]


def test_results_that_are_no_tensors_are_not_shared():
    g = pt.function(lambda x: (np.zeros(2), {1}))
    for _ in range(3):
        array, items = g(A(1))
        assert (array.tolist(), items) == ([0, 0], {1})
        array += 1
        items.add(2)


def read_global(x):
    return x * K


class Scaler:
    k = 2

    @pt.function
    def __call__(self, x):
        return x * self.k


def test_a_change_to_what_it_read_retraces(monkeypatch):
    cell, config, scaler = 2, {"k": 2}, Scaler()
    functions = [lambda x: x * K, lambda x: read_global(x), lambda x: x * cell, lambda x: x * config["k"]]
    functions = [*map(pt.function, functions), scaler, pt.function(lambda x: scaler(x))]
    assert [g(A(4)).item() for g in functions * 2] == [8] * 12
    monkeypatch.setitem(globals(), "K", 5)
    cell = config["k"] = scaler.k = 5
    assert [g(A(4)).item() for g in functions * 2] == [20] * 12
    assert Scaler()(A(4)).item() == 8
    assert len(scaler.__call__.lower(A(4)).kernels) == 1


def test_a_change_that_the_function_made_itself_retraces():
    state = {"calls": 0}

    @pt.function
    def count(x):
        state["calls"] += 1
        return x * state["calls"]

    assert [count(A(1)).item() for _ in range(4)] == [1, 2, 3, 4]


def test_equal_arguments_of_other_types_are_traced_apart():
    g = pt.function(lambda x, k: x * k)
    results = [g(A([1]), k) for k in (1, 1.0, True, 0.0, -0.0, 1)]
    assert [repr(x.item()) for x in results] == ["1", "1.0", "1", "0.0", "-0.0", "1"]
    g = pt.function(lambda table: [x * k for k, x in table.items()])
    assert [g({k: A(2)})[0].dtype for k in (1, 1.0)] == [pt.int64, pt.float32]


def test_a_repeated_retrace_warns_once():
    g = pt.function(lambda x, tag: x * len(tag))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [g(A(2), "a" * n).item() for n in range(1, 51)] == list(range(2, 101, 2))
    assert [(w.category, w.filename, "tag changed" in str(w.message)) for w in caught] == [
        (pt.RetraceWarning, __file__, True)
    ]


@pytest.mark.parametrize("draw", [lambda: random.random(), lambda: np.random.rand()])
def test_other_random_generators_raise(draw):
    with pytest.raises(FailedPrecondition):
        pt.function(lambda x: x * draw())(A(1.0))


def test_random_draws_are_the_eager_ones_on_any_thread():
    g = pt.function(lambda: pt.random.uniform((4,)))
    pt.random.seed(3)
    expected = [pt.random.uniform((4,)).tolist() for _ in range(4)]
    pt.random.seed(3)
    drawn = [g().tolist(), g().tolist()]
    thread = threading.Thread(target=lambda: drawn.extend([g().tolist(), g().tolist()]))
    thread.start()
    thread.join()
    assert drawn == expected and len(set(map(tuple, drawn))) == 4


def test_captured_tensors_are_read_afresh():
    held = {"a": (first := A([1.0, 2.0])), "b": first}
    g = pt.function(lambda: held["a"] - 2 * held["b"])
    assert g().tolist() == [-1, -2]
    before = misses()
    first[0] = 5
    assert g().tolist() == [-5, -2] and misses() == before
    held["b"] = A([1.0, 1.0])
    assert g().tolist() == [3, 0]
    held["a"] = A([[7]])
    assert g().tolist() == [[5, 5]]
    array = np.ones(2, np.float32)
    h = pt.function(lambda x: x + array)
    assert h(A(1.0)).tolist() == [2, 2]
    array[0] = 3
    assert h(A(1.0)).tolist() == [4, 2]


@pytest.mark.parametrize("read", [int, lambda t: t.numpy().sum(), lambda t: len(range(t)), lambda t: t.tolist()])
def test_a_captured_tensor_that_was_read_as_a_number_is_watched(read):
    count = A(2)
    functions = [lambda x: x * read(count) + count, lambda x: pt.grad(lambda x: x * read(count))(x) + count]
    functions = list(map(pt.function, functions))
    assert [g(A(1.0)).item() for g in functions * 2] == [4] * 4
    count = A(3)
    assert [g(A(1.0)).item() for g in functions] == [6, 6]
    count[()] = 4
    assert [g(A(1.0)).item() for g in functions] == [8, 8]


def test_a_variable_made_inside_starts_afresh_at_each_call():
    start = A(1.0)

    def count():
        variables = [pt.Variable(0.0), pt.Variable(start)]
        for v in variables:
            v.assign_add(1)
        return [v.read() for v in variables]

    g = pt.function(count)
    assert [x.item() for x in g() + g()] == [1, 2, 1, 2]
    start = A(5.0)
    assert [x.item() for x in g()] == [1, 6]


def test_tensors_changed_in_place_inside():
    total = pt.zeros(2)

    def step(x):
        nonlocal total
        x[0] += 1
        total += x

    x = A([1.0, 2.0])
    earlier, g = A(x), pt.function(step)
    for _ in range(3):
        g(x)
    assert (x.tolist(), total.tolist(), earlier.tolist()) == ([4, 2], [9, 6], [1, 2])
    with pytest.raises(InvalidArgument, match="two ways"):
        g(total)
    with pytest.raises(InvalidArgument, match="only a copy"):
        g(np.ones(2, np.float32))
    with pytest.raises(InvalidArgument, match="only a copy"):
        pt.function(step, signature=[pt.Spec((2,), pt.float32)])(pt.Variable(x))
    assert (x.tolist(), total.tolist()) == ([4, 2], [9, 6])


def test_a_failed_trace_leaves_captured_tensors_as_they_were():
    kept = A([1.0])

    def fail():
        kept[0] = 5
        raise KeyError

    with pytest.raises(KeyError):
        pt.function(fail)()
    assert kept.tolist() == [1]


@pytest.mark.parametrize("change", [lambda box: box.update(x=box["x"] + 1), lambda box: box["items"].append(1)])
def test_changing_a_container_argument_raises(change):
    with pytest.raises(FailedPrecondition, match="changed a list"):
        pt.function(change)({"x": A(1), "items": []})


@pytest.mark.parametrize("use", [lambda x: x if x > 0 else -x, lambda x: x.numpy(), float])
def test_reading_a_traced_tensor_says_what_to_do(use):
    with pytest.raises(FailedPrecondition, match=r"pt\.cond"):
        pt.function(use)(A(1.0))


def test_a_traced_tensor_that_escapes_raises():
    escaped = []
    pt.function(lambda x: escaped.extend([x + 1, pt.Variable(x)]))(A(1.0))
    assert "float32" in repr(escaped[0])
    for x in escaped:
        for use in (lambda x: x + 1, lambda x: x.numpy(), pt.function(lambda x: x + 1)):
            with pytest.raises(FailedPrecondition, match="after it ended"):
                use(x)
    with pytest.raises(FailedPrecondition, match="after it ended"):
        pt.Variable(1.0).assign(escaped[0])


@dataclasses.dataclass
class Batch:
    x: object
    scale: int = 1

    @functools.cached_property
    def scaled(self):
        return self.x * self.scale


Pair = namedtuple("Pair", "first second")


def test_trees():
    g = pt.function(lambda t, *, extra: {"z": Pair(t["b"].scaled, None), "a": [Batch(t["a"][0] - extra)]})
    for scale, tree in [(2, lambda b: {"b": b, "a": (A(5),)}), (3, lambda b: {"a": [np.array(5)], "b": b})]:
        result = g(tree(Batch(A(2), scale)), extra=A(1))
        assert list(result) == ["z", "a"] and type(result["z"]) is Pair and result["z"].second is None
        assert (result["z"].first.item(), result["a"][0].x.item()) == (2 * scale, 4)


def test_every_attribute_of_a_dataclass_counts():
    g, batch = pt.function(lambda batch: batch.x * batch.extra), Batch(A(2))
    for extra in (3, 4, A(5), A(6)):
        batch.extra = extra
        assert g(batch).item() == 2 * int(extra)


def test_a_tree_that_is_too_deep_or_holds_itself():
    deep, loop = A(1), []
    for _ in range(150):
        deep = [deep]
    loop.append(loop)
    for tree in (deep, loop):
        with pytest.raises(InvalidArgument, match="100 deep"):
            pt.function(lambda tree: 0)(tree)


def test_one_trace_serves_every_size():
    g, before = pt.function(lambda x: (pt.exp(x), pt.mean(x[:5]), 2 * x.shape[0]), signature=[ROWS]), misses()
    for rows in (7, 1, 0, 40):
        x = np.linspace(0, 1, 3 * rows, dtype=np.float32).reshape(rows, 3)
        result, mean, twice = g(x)
        assert_allclose(result, np.exp(x), rtol=1e-6)
        assert_allclose(mean, x[:5].mean() if rows else np.nan, rtol=1e-6)
        assert type(twice) is int and twice == 2 * rows
    assert misses() == before + 1


def test_a_signature_follows_the_parameters():
    g = pt.function(lambda x, k: x * k, signature=[ROWS, pt.Spec((), pt.float32)])
    assert g(k=2, x=pt.ones((1, 3))).tolist() == g(pt.ones((1, 3)), 2.0).tolist() == [[2, 2, 2]]
    assert pt.function(lambda x: g(x, 2))(pt.ones((1, 3), dtype=pt.float32)).tolist() == [[2, 2, 2]]


@pytest.mark.parametrize(
    "bad", [pt.ones(3), pt.ones((2, 4)), pt.ones((2, 3), dtype=pt.float64), pt.ones((5, 3)), pt.ones((2, 3, 1))]
)
def test_an_argument_that_breaks_the_signature_is_named(bad):
    g, good = pt.function(lambda left, right: left + right, signature=[ROWS, ROWS]), pt.ones((2, 3))
    for run in (g, g, pt.function(lambda a, b: g(a, b)), pt.grad(lambda a, b: pt.sum(g(a, b)))):
        with pytest.raises(InvalidArgument, match=f"^{__file__}.*right is"):
            run(good, bad)
        g(good, good)


def test_a_branch_on_a_named_size_raises():
    with pytest.raises(FailedPrecondition, match="not known until"):
        pt.function(lambda x: x if x.shape[0] == 1 else -x, signature=[ROWS])(pt.ones((1, 3)))


class Net(pt.nn.Module):
    def __init__(self):
        self.layers = [pt.nn.Linear(3, 8), pt.nn.Linear(8, 1)]
        self.gain = 1.0

    def __call__(self, x):
        for layer in self.layers:
            x = pt.tanh(layer(x)) * (self.gain if self.training else 0.5)
        return x


def test_training_follows_changes_to_the_model_and_the_optimizer():
    def step(model, optimizer, x):
        loss, grads = pt.value_and_grad(lambda model: pt.mean((model(x) - 1) ** 2))(model)
        optimizer.update(grads)
        return loss

    changes = [
        lambda model, optimizer: None,
        lambda model, optimizer: setattr(model, "gain", 2.0),
        lambda model, optimizer: model.eval(),
        lambda model, optimizer: setattr(optimizer, "lr", 0.2),
        lambda model, optimizer: model.layers[0].weight.assign(pt.ones((3, 8))),
    ]

    def train(step):
        pt.random.seed(0)
        model, x = Net(), pt.random.normal((5, 3))
        optimizer, losses = pt.optim.Adam(model.parameters(), lr=0.01), []
        for change in changes:
            change(model, optimizer)
            losses += [step(model, optimizer, x).item() for _ in range(2)]
        return losses

    assert_allclose(train(pt.function(step)), train(step), rtol=1e-4)


def test_a_replaced_layer_is_used_and_a_copy_runs_apart():
    model, x = Net(), pt.ones((1, 3))
    g = pt.function(model)
    g(x)
    twin, expected = copy.deepcopy(g), model(x)
    model.layers[1] = pt.nn.Linear(8, 2)
    assert_allclose(g(x), model(x), atol=1e-6)
    assert_allclose(twin(x), expected, atol=1e-6)


def test_lowering_runs_nothing():
    v = pt.Variable([1.0, 2.0])
    lowered = pt.function(lambda: v.assign_add(pt.exp(v))).lower()
    assert [node.op.name for node in lowered.graph.nodes] == ["exp", "add"]
    assert len(lowered.kernels) == 1 and "define" in lowered.code and v.tolist() == [1, 2]


def test_cache_statistics():
    def statistics_probe(x):
        return pt.sum(pt.sin(x))

    g, x, context = pt.function(statistics_probe), pt.ones(100_000), pt.context()
    expected, first = g(x), context.cache_stats()
    g(x)
    second = context.cache_stats()
    assert (second["hits"], second["misses"]) == (first["hits"] + 1, first["misses"])
    assert 0 < second["kernels"] <= first["kernels"] and second["traces"][statistics_probe.__qualname__] == 1
    context.clear_caches()
    assert [context.cache_stats()[key] for key in ("kernels", "bytes", "traces")] == [0, 0, {}]
    assert_array_equal(g(x), expected)


@pytest.mark.filterwarnings("ignore::plait.RetraceWarning")
def test_caches_level_off():
    def measure():
        gc.collect()
        kinds = Counter(type(each).__name__ for each in gc.get_objects())
        return [kinds[name] for name in ("Library", "Traced", "Graph", "Function", "Value")], kinds["LLJIT"]

    g, sizes = pt.function(lambda x: x), []
    for start in (0, 70):
        for n in range(start, start + 70):
            g(A(np.zeros(n)))
            pt.function(lambda x: x + 1)(A(1.0))
        sizes.append(measure())
    assert pt.context().cache_stats()["traces"][g.__qualname__] == MAX_TRACES
    assert all(map(operator.ge, sizes[0][0], sizes[1][0])) and sizes[1][1] <= sizes[0][1] + 1


def test_a_trace_keeps_no_model_alive():
    @pt.function
    def step(model, optimizer, x):
        optimizer.update(pt.grad(lambda model: pt.sum(model(x)))(model))

    for _ in range(2):
        model = pt.nn.Linear(2, 1)
        optimizer, before = pt.optim.SGD(model.parameters(), lr=1.0), model.weight.read()
        for _ in range(2):
            step(model, optimizer, pt.ones((1, 2)))
        assert_allclose(model.weight, before - 2, atol=1e-6)
        memory = weakref.ref(model.weight._value.payload)
        del model, optimizer, before
        gc.collect(), gc.collect()  # the first frees the model, and so lets go of its trace
        assert memory() is None


def test_a_function_can_ask_whether_two_arguments_are_one_tensor():
    g, x, y = pt.function(lambda a, b: a + b if a is b else a - b), A(3.0), A(3.0)
    assert [float(g(*pair)) for pair in [(x, x), (x, y), (y, y), (y, x)] * 2] == [6, 0, 6, 0] * 2


def test_a_named_size_that_does_not_fit_a_dtype_raises_as_it_does_eagerly():
    g = pt.function(lambda x: x + x.shape[0], signature=[pt.Spec(("n",), pt.int8)])
    assert g(pt.zeros(127, dtype=pt.int8))[0] == 127
    with pytest.raises(pt.errors.InvalidArgument, match="128 does not fit in int8"):
        g(pt.zeros(128, dtype=pt.int8))


def test_a_trace_keeps_no_tensor_alive():
    held = [A(np.ones(3))]
    g, x = pt.function(lambda x: x + held[0]), A(np.ones(3))
    result = g(x)
    arrays = [weakref.ref(each._value.payload) for each in (x, held[0], result)]
    del x, held[0], result
    gc.collect()
    assert [array() for array in arrays] == [None] * 3

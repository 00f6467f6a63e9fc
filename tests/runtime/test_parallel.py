import threading

import numpy as np
import pytest
from device_table import through

import plait as pt
from plait.base.errors import DeadlineExceeded, InvalidArgument
from plait.parallel import meeting

RUNS = pytest.mark.parametrize("run", [lambda fn: fn, pt.function], ids=["eager", "compiled"])


def parts(x):
    return [parts(part) if part.device.group else part.tolist() for part in x.device.unpack(x)]


def test_pack_and_unpack(both, m):
    first, second = both.unpack(both.pack([m, -m]))
    assert (first.tolist(), second.tolist()[0], [first.device, second.device]) == (
        m.tolist(),
        [-1, -2],
        pt.devices()[:2],
    )
    assert parts(both.device_ids()) == [0, 1]
    thrice = pt.ParallelDevice(["CPU:1"] * 3)
    assert parts(pt.all_reduce(thrice.device_ids())) == [3, 3, 3]
    bad = [
        lambda: pt.ParallelDevice([]),
        lambda: pt.ParallelDevice("CPU:0"),
        lambda: both.pack([m]),
        lambda: both.pack([m, m.astype(pt.int32)]),
        lambda: both.pack([m, m[0]]),
        lambda: both.unpack(m),
        lambda: both.unpack(thrice.device_ids()),
    ]
    for call in bad:
        with pytest.raises(InvalidArgument, match=__file__):
            call()


def test_an_op_runs_once_for_each_member(ctx, m):
    members = [through(), through()]
    group = pt.ParallelDevice(members)
    copies = [group.replicate(m), m.to_device(group), group.pack([0.0, 0.0]) + m]
    assert [parts(x) for x in copies] == [[m.tolist()] * 2] * 3
    assert [member.log.count("add") for member in members] == [1, 1]
    with pt.placement("explicit"), pytest.raises(InvalidArgument, match=str(group)):
        copies[0] + m


def test_members_run_at_the_same_time(both):
    barrier = threading.Barrier(2, timeout=60)
    met = pt.callback(lambda n: n + 0 * barrier.wait(), pt.Spec((), pt.int64), both.device_ids())
    assert parts(met) == [0, 1]


def test_it_has_no_one_value(both):
    p = both.pack([[11, 12], [13, 14]]) * 1
    for use in (p.numpy, lambda: p.to_device("CPU:0"), lambda: bool(p[0])):
        with pytest.raises(InvalidArgument, match="unpack"):
            use()
    with pytest.raises(BufferError):
        np.from_dlpack(p)
    assert "[11, 12]" in repr(p) and "[13, 14]" in repr(p)


@RUNS
def test_parts_may_differ_in_length(both, run):
    p = both.shard(pt.reshape(pt.arange(10.0), (5, 2)))
    assert p.shape == pt.Variable(p).shape == (None, 2)

    def fn(p):
        return p * 2 + p, pt.mean(p), pt.concat([p, p])[1:], p.T @ p, pt.grad(lambda p: pt.mean(p * p))(p), p[-1]

    fn, reference = run(fn), fn
    for q in (p, p.astype(pt.float64)):
        results = fn(q)
        for rank, part in enumerate(both.unpack(q)):
            for actual, wanted in zip(results, reference(part), strict=True):
                np.testing.assert_allclose(parts(actual)[rank], wanted.numpy(), rtol=1e-6)
    assert [x.shape for x in results] == [(None, 2), (), (None, 2), (2, 2), (None, 2), (2,)]


def test_an_eager_op_needs_only_to_suit_each_part(both):
    p = both.pack([pt.ones(1), pt.ones(3)])
    p[0] = 5
    assert parts(p + pt.arange(3)) == [[5, 6, 7], [5, 2, 3]]
    assert parts(pt.grad(lambda p: pt.sum(p * pt.arange(3.0)))(p)) == [[3], [0, 1, 2]]
    assert parts(both.pack([pt.ones((1, 2)), pt.zeros((2, 1))]).reshape(2)) == [[1, 1], [0, 0]]
    with pytest.raises(InvalidArgument, match="broadcast"):
        p + pt.ones(2)


@RUNS
def test_the_gradient_for_a_plain_input(both, run):
    def own(x):
        return x * both.pack([1.0, 10.0])

    def whole(x):
        return sum(both.unpack(own(x))) + 100 * x

    def mixed(x):
        return pt.sum(own(x[0]) + 100 * both.shard(x))

    x = pt.asarray(1.0)
    assert parts(run(pt.grad(own))(x)) == [1, 10]
    assert float(run(pt.grad(whole))(x)) == float(pt.grad(run(whole))(x)) == 111
    assert run(pt.grad(mixed))(pt.ones(2)).tolist() == [111, 100]


def test_members_may_be_parallel(both):
    other = pt.ParallelDevice(["CPU:1", "CPU:0"])
    outer = pt.ParallelDevice([both, other])
    p = outer.pack([both.pack([1, 2]), other.pack([10, 20])])
    assert parts(p + 1) == [[2, 3], [11, 21]]
    assert parts(pt.function(pt.all_reduce)(p)) == [[11, 22]] * 2
    with pt.device(outer):
        assert len(set(np.ravel(parts(pt.random.uniform(()))))) == 4


@RUNS
def test_a_variable_has_a_value_on_each_member(both, run):
    counter = pt.Variable(0)
    with pt.device(both):
        v = pt.Variable([1, 1])

        @run
        def change(ids):
            v.assign_add(ids)
            v[0] = 7 * ids
            counter.assign_add(1)

        for _ in range(2):
            change(both.device_ids())
    assert (parts(v), int(counter), counter.device.type) == ([[0, 1], [7, 3]], 2, "CPU")


@RUNS
def test_a_plain_variable_takes_only_parts_that_agree(both, failing, run):
    total, other = pt.Variable(0), both.replicate(pt.Variable(0))

    @run
    def store(p):
        total.assign(p)
        other.assign(p)

    store(pt.all_reduce(both.pack([2, 4])))
    with failing(InvalidArgument, "parts differ"):
        store(both.pack([2, 4]))
    assert (int(total), parts(other)) == (6, [6, 6])


def test_replicating_a_module_keeps_its_ties(both):
    model = pt.nn.Linear(2, 2)
    model.tied = model.weight
    copy = both.replicate(model)
    assert copy.tied is copy.weight and copy.weight.device is both and model.weight.device.type == "CPU"
    assert parts(copy.weight) == [model.weight.tolist()] * 2 and len(copy.parameters()) == 2


@RUNS
def test_packed_variables_are_the_members_own(ctx, run):
    group = pt.ParallelDevice(["CPU:0", "CPU:1", through()])
    variables = [pt.Variable(float(n), device=member) for n, member in enumerate(group.members, 1)]
    packed = group.pack(variables)
    total, double = run(lambda: sum(group.unpack(packed))), run(lambda: packed.assign(packed * 2))
    assert float(total()) == 6
    variables[1].assign(20)
    double()
    packed.assign_add(1)
    assert (float(total()), [float(v) for v in variables]) == (51, [3, 41, 7])
    assert parts(run(pt.grad(lambda v: v * packed))(packed)) == [6, 82, 14]


@RUNS
def test_packing_differentiates(both, run):
    def loss(x):
        first, second = both.unpack(pt.sum(both.shard(x) ** 2))
        return first + 10 * second

    x = pt.arange(4.0)
    assert run(pt.grad(loss))(x).tolist() == [0, 2, 40, 60]
    assert run(pt.vmap(loss))(pt.stack([x, x * 0])).tolist() == [131, 0]
    assert float(pt.jvp(loss, [x], [pt.ones(4)])[1]) == 102


@RUNS
def test_members_draw_different_numbers(both, run):
    def draws():
        return pt.random.uniform((3,)), pt.scan(lambda c, _: (c, pt.random.uniform(())), 0, length=2)[1]

    pt.random.seed(5)
    alone = [x.tolist() for x in draws() + draws()]
    pt.random.seed(5)
    with pt.device(both):
        draws = run(draws)
        first, second = zip(*map(parts, draws() + draws()), strict=True)
    assert list(first) == alone and not {n for row in first for n in row} & {n for row in second for n in row}
    first, second = parts(run(pt.nn.dropout)(both.replicate(pt.ones(64))))
    assert first != second


REDUCTIONS = {"sum": 6, "mean": 3, "prod": 8, "max": 4, "min": 2}


@RUNS
def test_collectives(both, run):
    def every(p):
        tree = pt.all_reduce({"a": p, "b": [p > 3]})
        return [pt.all_reduce(p, op) for op in REDUCTIONS], pt.all_gather(p), pt.broadcast_from(p, 1), tree

    for dtype in (pt.int32, pt.bfloat16):
        results = pt.tree.map(parts, run(every)(both.pack([2, 4]).astype(dtype)))
        reduced = [[n, n] for n in REDUCTIONS.values()]
        assert results == (reduced, [[2, 4]] * 2, [4, 4], {"a": [6, 6], "b": [[1, 1]]})


def test_every_member_gets_the_same_bits(ctx):
    group, data = pt.ParallelDevice(["CPU:0", "CPU:1", "CPU:0"]), np.random.default_rng(0).normal(size=(3, 50))
    data = (data * [[1e4], [1], [-1e4]]).astype(np.float32)
    assert parts(pt.all_reduce(group.pack(list(data)))) == [(data[0] + data[1] + data[2]).tolist()] * 3


def test_collectives_differentiate_and_map(both):
    """Against the same sums on one device, where the members are the first axis."""

    def parallel(p):
        return [*[pt.all_reduce(p, op) for op in REDUCTIONS], pt.broadcast_from(p, 1), pt.all_gather(p)[0] * 3]

    def stacked(x):
        return [*[getattr(pt, op)(x, axis=0) for op in REDUCTIONS], x[1], x[0] * 3]

    def gradient(fn):
        return pt.grad(lambda x: pt.sum(sum(pt.sin(y * x) for y in fn(x))))

    x = pt.asarray([[0.0, 2.0, 0.5], [3.0, 2.0, -1.0]])
    p, wanted = both.pack(list(x)), gradient(stacked)(x).numpy()
    for fn in (gradient(parallel), pt.function(gradient(parallel))):
        np.testing.assert_allclose(parts(fn(p)), wanted, rtol=1e-4)
    np.testing.assert_allclose(parts(pt.vmap(gradient(parallel))(p)), wanted, rtol=1e-4)
    tangents = zip(pt.jvp(parallel, [p], [p * p])[1], pt.jvp(stacked, [x], [x * x])[1], strict=True)
    assert all(np.allclose(parts(actual), expected.numpy()) for actual, expected in tangents)


@RUNS
def test_collectives_inside_loops(both, run):
    def fn(p):
        grown = pt.while_loop(lambda p: pt.all_reduce(p) < 20, lambda p: p * 2, p)
        return grown, pt.scan(lambda p, _: (p + pt.all_reduce(p), None), p, length=2)[0]

    assert list(map(parts, run(fn)(both.pack([1, 2])))) == [[8, 16], [13, 14]]


def test_a_member_that_skips_a_collective(both, failing):
    with failing(InvalidArgument, "member 0 ended without it"):
        pt.cond(both.device_ids() > 0, pt.all_reduce, lambda p: p, both.pack([1, 2]))


def test_a_member_that_is_too_late(both, failing, monkeypatch, gate):
    def late(n):
        gate.wait(0.3 * int(n))
        return n

    monkeypatch.setattr(meeting, "DEADLINE_SECONDS", 0.01)
    with failing(DeadlineExceeded, "CPU:1"):
        pt.function(lambda n: pt.all_reduce(pt.callback(late, n, n)))(both.device_ids())


@RUNS
def test_a_bad_collective(both, m, run):
    p = both.pack([m, m])
    cases = [
        (lambda p: pt.all_reduce(p, "median"), p, "median"),
        (lambda p: pt.broadcast_from(p, 2), p, "root 2"),
        (pt.all_reduce, m, "ParallelDevice"),
        (pt.all_gather, m, "ParallelDevice"),
        (pt.all_reduce, both.pack([pt.ones((2, 3)), pt.ones((3, 2))]), r"\(2, 3\) and \(3, 2\)"),
    ]
    for fn, x, text in cases:
        with pytest.raises(InvalidArgument, match=text):
            run(fn)(x)
        assert parts(pt.all_reduce(p))[0] == [[2, 4], [6, 8]]


def test_a_failed_member_releases_the_rest_and_changes_nothing(both, failing):
    v = both.replicate(pt.Variable(1))

    @pt.function
    def step(before, after):
        v.assign_add(1)
        pt.check(before > 0, "early")
        v.assign_add(pt.all_reduce(before))
        pt.check(after > 0, "late")

    good = both.pack([1, 1])
    for bad in (both.pack([1, 0]), both.pack([0, 1])):
        for text, args in [("early", (bad, good)), ("late", (good, bad))]:
            with failing(InvalidArgument, text):
                step(*args)
            assert parts(v) == [1, 1] and parts(pt.all_reduce(bad + 1)) == [3, 3]
    step(good, good)
    assert parts(v) == [4, 4]


def test_errors_and_nans_on_one_member_name_the_line(both, failing):
    p = both.pack([pt.ones(100_000), -pt.ones(100_000)])
    with failing(InvalidArgument, f"^{__file__}.*why"):
        pt.check(p > 0, "why")
    with failing(FloatingPointError, f"^{__file__}.*sqrt"), pt.debug.nans():
        pt.sqrt(pt.cond(p[0] > 0, pt.exp, pt.sin, p[:2]))


def test_a_replicated_model_is_checkpointed_once(both, tmp_path):
    model = both.replicate({"w": pt.Variable([1, 2])})
    pt.checkpoint.save(tmp_path / "model", model)
    model["w"].assign_add(both.device_ids())
    with pytest.raises(InvalidArgument, match="parts differ"):
        pt.checkpoint.save(tmp_path / "model", model)
    pt.checkpoint.restore(tmp_path / "model", model)
    assert parts(model["w"]) == [[1, 2], [1, 2]] and pt.checkpoint.load(tmp_path / "model")["w"].tolist() == [1, 2]


@pytest.mark.parametrize("name", ["model.plait", "model.onnx"])
def test_a_model_with_batch_norm_is_saved_once_its_statistics_agree(both, tmp_path, name):
    if name.endswith("onnx"):
        pytest.importorskip("onnx")
    x, path = pt.asarray([[0.0], [2.0], [10.0], [16.0]]), tmp_path / name
    norm = both.replicate(pt.nn.BatchNorm(1, eps=0, momentum=1))
    norm(both.shard(x))
    with pytest.raises(InvalidArgument, match="mean: its parts differ"):
        pt.save(path, norm.eval(), pt.Spec(("batch", 1), pt.float32))
    for variable in pt.tree.leaves(norm):
        if isinstance(variable, pt.Variable) and not variable.trainable:
            variable.assign(pt.all_reduce(variable, "mean"))
    pt.save(path, norm, pt.Spec(("batch", 1), pt.float32))
    np.testing.assert_allclose(pt.load(path)(x)["output0"], (x.numpy() - 7) / 10**0.5, 1e-6)


def test_a_signature_serves_every_size(both):
    g = pt.function(lambda p: pt.all_reduce(pt.sum(p)) / p.shape[0], signature=[pt.Spec(("n",), pt.float32)])
    assert [parts(g(both.shard(pt.arange(float(n))))) for n in (2, 4, 3)] == [[1, 1], [3, 3], [1.5, 3]]

import time

import pytest

import plait as pt
from plait.base.errors import AlreadyExists, FailedPrecondition, InvalidArgument, NotFound


def test_a_variable_stays_where_it_was_made(ctx):
    with pt.device("CPU:1"):
        v = pt.Variable([1.0, 2.0])
    earlier = v.read()
    v.assign(pt.ones(2))
    with pt.device("CPU:0"):
        v.assign_add(pt.ones(2))
    for bad in (pt.ones(3), pt.ones(2, dtype=pt.float64)):
        with pytest.raises(InvalidArgument):
            v.assign(bad)
    assert (v.device.index, v.read().device.index, v.tolist(), earlier.tolist()) == (1, 1, [2, 2], [1, 2])


def test_threads_add_atomically_and_never_deadlock(ctx, on_threads):
    v, a, b = pt.Variable(0), pt.Variable(0), pt.Variable(0, device="CPU:1")
    updates = [pt.function(lambda x=x, y=y: (x.assign_add(1), y.assign_add(1))) for x, y in [(a, b), (b, a)]]
    for update in updates:
        update()

    def work(n):
        with ctx.active(), pt.Executor("sync" if n < 4 else ctx.executor.mode):
            for count in range(1000):
                v.assign_add(1)
                if count % 20 == 0:
                    updates[n % 2]()

    on_threads(work, 8)
    assert (int(v), int(a), int(b)) == (8000, 402, 402)


def test_a_shared_variable(ctx):
    w = pt.Variable([1, 2], shared_name="w", device="CPU:1")
    bump = pt.function(lambda: w.assign_add(1))
    pt.Variable.lookup("w", "CPU:1").assign_add(1)
    bump()
    assert w.tolist() == w.device.resources.get("w").tolist() == [3, 4]
    with pytest.raises(NotFound, match="'w'"):
        pt.Variable.lookup("w", "CPU:0")
    with pytest.raises(AlreadyExists, match="'w'"):
        pt.Variable(0, shared_name="w", device="CPU:1")
    earlier = w.read()
    w.device.resources.delete("w")
    for use in (w.read, lambda: w + 1, lambda: w.assign([0, 0]), lambda: w.__setitem__(0, 1), bump):
        with pytest.raises(FailedPrecondition, match="deleted"):
            use()
    assert earlier.tolist() == [3, 4] and "no value" in repr(w)


def test_names_belong_to_a_container_of_a_device(ctx):
    first, second = (device.resources for device in pt.devices()[:2])
    things = [first.create("r", object()), first.create("r", object(), "box"), second.create("r", None)]
    assert [first.get("r"), first.get("r", container="box"), second.get("r")] == things
    with pytest.raises(AlreadyExists, match=r"'r'.*'box'"):
        first.create("r", 1, "box")
    for use in (lambda: second.get("r", "box"), lambda: first.get("s"), lambda: first.delete("s")):
        with pytest.raises(NotFound):
            use()
    with pytest.raises(InvalidArgument):
        first.create(1, 1)


def test_a_factory_is_called_once_unless_it_raises(ctx, on_threads):
    resources, calls = pt.devices()[0].resources, []

    def factory():
        calls.append(None)
        time.sleep(0.01)
        return object()

    with pytest.raises(ZeroDivisionError):
        resources.get_or_create("r", lambda: 1 / 0)
    assert set(on_threads(lambda _: resources.get_or_create("r", factory), 8)) == {resources.get("r")}
    assert len(calls) == 1


def test_each_resource_is_closed_once():
    closed = []
    with pytest.raises(ZeroDivisionError), pt.Context() as ctx:
        resources = pt.devices()[0].resources
        for name, container in [("a", ""), ("b", "box"), ("c", "box"), ("d", ""), ("e", "other")]:
            resources.create(name, name, container, closed.append)
        resources.create("faulty", 0, close=lambda zero: 1 / zero)
        resources.delete("a")
        resources.clear("box")
        assert closed == ["a", "c", "b"] and resources.get("d") == "d"
    ctx.close()
    assert closed == ["a", "c", "b", "e", "d"] and ctx.is_closed

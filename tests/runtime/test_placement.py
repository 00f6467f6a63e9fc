import asyncio
import warnings

import pytest
from device_table import Through, through

import plait as pt
from plait.base.errors import InvalidArgument, Unimplemented
from plait.core.context import LOCAL
from plait.devices.cpu.device import Cpu

RUNS = pytest.mark.parametrize("run", [lambda fn: fn, pt.function], ids=["eager", "compiled"])


def stand_in(ctx, name, priority):
    """A CPU with the name and rank of a GPU or a remote device."""
    device = Cpu(0, ctx)
    device.name, device.priority = pt.DeviceName.parse(name), priority
    ctx.add_device(device)
    return device


def test_an_op_runs_on_its_device_then_the_scopes_then_its_inputs(ctx):
    first, second, third = ctx.devices()[:2] + ctx.add_cpus(1)
    x = pt.ones(2, device=second)
    for _ in range(2):  # the second time takes the short cuts
        assert [y.device for y in (pt.ones(2), -x, x + pt.ones(2), pt.ones(2) + x)] == [first, second, second, first]
        with pt.device(third):
            assert (-x).device is (x * 2).device is x[0].device is pt.ones(2).device is third
            assert (
                pt.execute("negative", [x], {}, device="CPU:0")[0].device is pt.ones(2, device="CPU:0").device is first
            )
    assert x.device is second


@RUNS
def test_assignments_run_at_the_variable(ctx, run):
    home, other = through(), through()
    v = pt.Variable([1.0, 2.0], device=home)

    def change():
        v.assign_add(pt.ones(2))
        v[0] = 7

    with pt.device(other):
        run(change)()
    assert (v.tolist(), v.device) == ([7, 3], home)
    assert {"add", "place"} <= set(home.log) and not {"add", "place"} & set(other.log)


def test_mixed_inputs_run_on_the_highest_device(ctx, both):
    gpu = stand_in(ctx, f"{LOCAL}/device:FAST:0", 1)
    remote = stand_in(ctx, "/job:worker/replica:0/task:1/device:CPU:0", 2)
    for top in (through(), both):
        order = ["CPU:1", gpu, remote, top]
        for low, high in [(a, b) for n, a in enumerate(order) for b in order[n + 1 :]]:
            x, y = pt.ones(1, device=low), pt.ones(1, device=high)
            assert (x + y).device is (y + x).device is high


def test_scopes_nest_and_merge(ctx):
    remote = [stand_in(ctx, f"/job:worker/replica:0/task:{task}/device:CPU:{n}", 2) for task in (0, 1) for n in (1, 0)]
    with pt.device("/job:worker/task:1"):
        assert pt.ones(1).device is remote[2]
        with pt.device("CPU:0"):
            assert pt.ones(1).device is remote[3]
            with pt.device("/task:0"):
                assert pt.ones(1).device is remote[1]
        with pytest.raises(KeyError), pt.device(None):
            assert pt.ones(1).device is ctx.devices()[0]
            raise KeyError
        assert pt.ones(1).device is remote[2]
        with pt.device("/job:localhost"):
            assert pt.ones(1).device is ctx.devices()[1]


def test_scopes_inside_a_function_place_its_results_as_eagerly(ctx):
    custom = through()

    def spread(x):
        with pt.device("CPU:1"):
            y = x + 1
        with pt.device(custom):
            z = y * y
        return x, y, z, pt.sum(z.to_device("CPU:0")), pt.zeros(1)

    def on_cpus(x):
        with pt.device("CPU:1"):
            y = x + 1
        return y, -x

    x = pt.asarray([1.0, 2.0])
    for fn in (spread, on_cpus):
        g = pt.function(fn)
        assert [(y.device, y.tolist()) for y in g(x) + g(x)] == [(y.device, y.tolist()) for y in fn(x) * 2]
    assert custom.log.count("multiply") == 3 and "add" not in custom.log
    assert pt.grad(lambda x: pt.function(spread)(x)[3])(x).tolist() == [4, 6]


def test_a_traced_loop_refuses_to_enter_a_custom_device(ctx):
    custom = through()

    def body(x):
        with pt.device(custom):
            return x + 1

    with pytest.raises(Unimplemented, match="outside"):
        pt.function(lambda x: pt.while_loop(lambda x: x < 3, body, x))(pt.asarray(0))


@RUNS
def test_warn_gives_one_warning_for_each_line(ctx, run):
    x, y = pt.ones(2), pt.ones(2, device="CPU:1")

    def mixed(x, y):
        z = x + y
        return z * y

    with warnings.catch_warnings(record=True) as caught, pt.placement("warn"):
        warnings.simplefilter("always")
        assert [run(mixed)(x, y).tolist() for _ in range(3)] == [[2, 2]] * 3
    line = mixed.__code__.co_firstlineno
    assert [(w.category, w.filename, w.lineno) for w in caught] == [
        (pt.PlacementWarning, __file__, line + n) for n in (1, 2)
    ]
    assert (x.device.index, y.device.index) == (0, 1)


@RUNS
def test_explicit_refuses_a_misplaced_input(ctx, run):
    x, y, add = pt.ones(2), pt.ones(2, device="CPU:1"), run(lambda x, y: x + y)
    assert add(x, y).tolist() == add(x, y).tolist() == [2, 2]
    with pt.placement("explicit"):
        with pytest.raises(InvalidArgument, match=r"add\(.*input 1 .*CPU:1 but the op runs on .*CPU:0"):
            add(x, y)
        with pytest.raises(InvalidArgument, match="CPU:1"):
            pt.Variable(x).assign(y)

        def allowed(x, y):
            with pt.device("CPU:1"):
                z = pt.where(y > 0, x.to_device("CPU:1") * 2, 0.5) + pt.add(1, 2) + 0 * pt.random.uniform(())
            return pt.sum(z * y)

        assert run(pt.grad(allowed))(x, y).tolist() == [2, 2]


def test_silent_for_ints_copies_only_integers(ctx):
    with pt.placement("silent_for_ints"), pt.device("CPU:1"):
        for dtype in (pt.int8, pt.uint16, pt.int32, pt.int64):
            assert (pt.ones(1, dtype=dtype, device="CPU:0") * 2.5).tolist() == [2.5]
        for dtype in (pt.float32, pt.bool):
            with pytest.raises(InvalidArgument, match="CPU:0"):
                pt.ones(1, dtype=dtype, device="CPU:0") * 2


def test_a_policy_and_a_scope_hold_for_one_thread_or_task(on_threads):
    with pytest.raises(InvalidArgument, match="loud"):
        pt.placement("loud")
    with pt.Context(cpus=2, placement="explicit") as ctx:
        x, y = pt.ones(1), pt.ones(1, device="CPU:1")

        def elsewhere(_):
            with ctx.active(), pytest.raises(InvalidArgument):
                x + y
            return (-x).device.index

        with pt.placement("silent"), pt.device("CPU:1"):
            assert (x + y).device.index == 1 and on_threads(elsewhere, 1) == [0]

        async def task(name):
            with pt.placement("silent"), pt.device(name):
                await asyncio.sleep(0)
                return (x + y).device.index

        async def tasks():
            return await asyncio.gather(task("CPU:1"), task("CPU:0"))

        assert asyncio.run(tasks()) == [1, 0]


class NoExp(Through):
    def execute(self, op, inputs, attrs):
        if op.name == "exp":
            raise Unimplemented("no exp here")
        return super().execute(op, inputs, attrs)


@RUNS
@pytest.mark.parametrize("executor", ["sync", "async"])
def test_soft_placement(executor, run):
    with warnings.catch_warnings(record=True) as caught, pt.Context(soft_placement=True, executor=executor):
        warnings.simplefilter("always")
        device, fn = pt.register_device(NoExp()), run(lambda x: pt.exp(x) + 1)
        for _ in range(2):
            with pt.device("TPU:3"):
                assert pt.ones(1).device is pt.devices()[0]
            assert fn(pt.zeros(1, device=device)).tolist() == [2]
    assert [(w.category, "TPU:3" in str(w.message)) for w in caught] == [(pt.PlacementWarning, n) for n in (1, 0)]
    with pt.Context(), pytest.raises(Unimplemented, match="no exp"):
        pt.exp(pt.zeros(1, device=pt.register_device(NoExp())))


TRANSFORMS = {
    "vjp": lambda fn, x: pt.vjp(fn, x)[0],
    "jvp": lambda fn, x: pt.jvp(fn, [x], [x])[0],
    "vmap": lambda fn, x: pt.vmap(lambda _: fn(x), out_axes=None)(x),
    "function": lambda fn, x: pt.function(fn)(x),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@RUNS
@pytest.mark.parametrize("is_parallel", [False, True])
def test_a_variable_is_read_on_its_own_device_after_an_assignment(ctx, both, transform, run, is_parallel):
    v = pt.Variable(pt.zeros(2), device=both if is_parallel else "CPU:0")
    assign = run(lambda x: v.assign(x))

    def step(x):
        assign(x)
        assert v.read().device is v.device
        return v * 2

    result = transform(step, pt.ones(2, device="CPU:1"))
    assert result.device is v.device
    assert [part.tolist() for part in (both.unpack(result) if is_parallel else [result])][-1] == [2, 2]


def test_a_gradient_flows_through_a_variable_on_another_device(ctx):
    v = pt.Variable(pt.zeros(2))
    gradient = pt.grad(lambda x: (v.assign(x), pt.sum(v * v))[1])(pt.asarray([1.0, 2.0], device="CPU:1"))
    assert gradient.tolist() == [2, 4]

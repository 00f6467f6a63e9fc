import logging
import os
import threading
import time

import numpy as np
import pytest
from device_table import Through, through
from processes import python

import plait as pt
from plait.base.errors import AlreadyExists, FailedPrecondition, InvalidArgument, NotFound
from plait.devices.cpu.native import Native

LOCAL = "/job:localhost/replica:0/task:0/device:"


def cpus():
    return [str(device) for device in pt.devices() if device.type == "CPU"]


def test_the_cpus():
    assert str(pt.devices()[0]) == LOCAL + "CPU:0" and isinstance(pt.devices()[0], pt.Device)
    with pt.Context(cpus=3):
        assert cpus() == [f"{LOCAL}CPU:{n}" for n in range(3)]


@pytest.mark.parametrize(
    "options",
    [
        {"cpus": 0},
        {"cpus": 1.5},
        {"placement": "loud"},
        {"executor": "lazy"},
        {"default_float": pt.int32},
        {"soft_placement": "yes"},
        {"threads": 0},
        {"stack_size": 100},
        {"affinity": []},
        {"affinity": [10**6]},
        {"numa_node": 999},
        {"gpus": 1},
    ],
    ids=str,
)
def test_a_bad_option(options):
    with pytest.raises(InvalidArgument if hasattr(os, "sched_setaffinity") else pt.errors.Error):
        pt.Context(**options)


def test_a_string_a_name_or_a_device_selects_a_device(ctx):
    first, second = pt.devices()[:2]
    far = pt.register_device(Through(name="/job:far/replica:0/task:0/device:NEAR:0"))
    near = pt.register_device(Through(name=LOCAL + "NEAR:0"))
    cases = [("cpu:1", second), (pt.DeviceName.parse("CPU:1"), second), (second, second), ("CPU", first), ("", first)]
    for wanted, device in [*cases, ("NEAR:0", near), ("/job:far", far)]:
        assert pt.ones(1).to_device(wanted).device is device
    with pytest.raises(NotFound, match=r"CPU:7.*CPU:0.*CPU:1"):
        pt.device("CPU:7")


def test_adding_cpus_to_a_live_context(ctx):
    x, v, g = pt.ones(2), pt.Variable([1.0, 2.0]), pt.function(lambda x: x + v)
    g(x)
    ctx.add_cpus(2)
    assert cpus() == [f"{LOCAL}CPU:{n}" for n in range(4)]
    with pt.device("CPU:3"):
        y = x + v
    assert (g(x).tolist(), y.tolist(), y.device.index) == ([2, 3], [2, 3], 3)


def test_contexts_nest_and_share_nothing():
    default = pt.context()
    with pt.Context(executor="async") as outer:
        device, cpu = through(), pt.devices()[0]
        outer.functions.add("f", abs)
        cpu.resources.create("r", 1)
        pt.check(pt.asarray(False), "why")
        with pt.Context(executor="async") as inner:
            assert pt.context() is inner and device not in pt.devices() and "f" not in inner.functions
            with pytest.raises(NotFound):
                pt.devices()[0].resources.get("r")
            assert cpu.resources.get("r") == 1 and (pt.ones(1) + 1).tolist() == [2]
        assert pt.context() is outer
        with pytest.raises(InvalidArgument, match="why"):
            outer.wait()
    assert pt.context() is default


def test_a_tensor_from_outside_computes_on_this_contexts_cpu(m):
    with pt.Context(placement="explicit"):
        mine = pt.ones((2, 2))
        for _ in range(2):
            assert (m + mine).device is (m @ m).device is pt.random.uniform(()).device is pt.devices()[0]
    assert (mine + 1).device is pt.devices()[0]


def test_the_default_float_holds_only_inside():
    ints, half = pt.arange(3), pt.function(lambda x: x / 2)
    for dtype in (pt.float32, pt.float64, pt.float32):
        with pt.Context(default_float=dtype) if dtype is pt.float64 else pt.device(None):
            results = [pt.asarray(1.0), pt.zeros(2), ints / 2, ints * 0.5, pt.sqrt(ints), half(ints)] * 2
            assert {x.dtype for x in results} == {dtype}


def test_leaving_waits_for_the_work_and_ends_the_threads():
    before, seen = set(threading.enumerate()), []
    with pt.Context(cpus=2, executor="async", threads=2) as ctx:
        y = pt.exp(pt.zeros(1 << 20) + pt.arange(1 << 20) * 0)
        z = pt.all_reduce(pt.ParallelDevice(["CPU:0", "CPU:1"]).device_ids())
        pt.callback(seen.append, None, y[0])
        device = through()
        held = y.to_device(device)
        ctx.wait()
        assert {thread.name for thread in set(threading.enumerate()) - before} == {
            f"plait-{job}" for job in ("executor", "member", "pool")
        }
        pt.callback(seen.append, None, y[1])
    assert set(threading.enumerate()) <= before and seen == [1, 1]
    ctx.close()
    assert float(pt.sum(y)) == 1 << 20 and z.device.unpack(z)[0].item() == 1
    for use in (ctx.__enter__, held.numpy, pt.context().close):
        with pytest.raises(FailedPrecondition):
            use()


def test_another_thread_can_join_a_context(ctx, on_threads):
    def work(_):
        outside = pt.context()
        with ctx.active():
            return outside is not ctx and pt.ones(1).device is ctx.devices()[0]

    assert on_threads(work, 2) == [True, True] and not ctx.is_closed


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
def test_thread_options_apply_to_the_executor_the_members_and_the_pool():
    printed = python("""
        import ctypes, os, threading, numpy as np, plait as pt

        def stack_size(thread):
            libc, attributes, size = ctypes.CDLL(None), ctypes.create_string_buffer(256), ctypes.c_size_t()
            libc.pthread_getattr_np(ctypes.c_ulong(thread.ident), attributes)
            libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
            return size.value

        allowed = os.sched_getaffinity(0)
        x, cpu = pt.asarray(np.linspace(0, 1, 1 << 20)), max(allowed)
        with pt.Context(cpus=2, executor="async", threads=4, stack_size=3 << 20, affinity=[cpu]):
            both = pt.ParallelDevice(["CPU:0", "CPU:1"])
            results = [pt.exp(x), *both.unpack(pt.exp(both.replicate(x)))]
            assert len({each.numpy().tobytes() for each in results}) == 1
            ours = [thread for thread in threading.enumerate() if thread.name.startswith("plait")]
            print(*sorted(thread.name[6:] for thread in ours))
            print({(stack_size(thread) >> 20, os.sched_getaffinity(thread.native_id) == {cpu}) for thread in ours})
        print(threading.active_count(), os.sched_getaffinity(0) == allowed, threading.stack_size())
    """)
    # Three help the executor's thread with its op. Each member has two of the four, and so one helper.
    assert printed == "executor member pool pool pool pool pool\n{(3, True)}\n1 True 0\n"


def test_cache_stats(ctx):
    def counted(x):
        return x * 3

    g, x = pt.function(counted), pt.arange(4)
    g(x).numpy()
    before = ctx.cache_stats()
    assert g(x).to_device("CPU:1").tolist() == [0, 3, 6, 9]
    ctx.wait()
    after = ctx.cache_stats()
    assert (after["hits"], after["misses"]) == (before["hits"] + 1, before["misses"])
    assert 0 < after["kernels"] <= before["kernels"] and after["bytes"] > 0
    assert (after["traces"][counted.__qualname__], after["pending_transfers"]) == (1, 0)


def test_threads_that_make_the_first_call_together_compile_once(on_threads, monkeypatch):
    compiled, compile, barrier = [], Native.compile, threading.Barrier(4, timeout=60)
    monkeypatch.setattr(Native, "compile", lambda self, key: compiled.append(time.sleep(0.05)) or compile(self, key))
    g = pt.function(lambda x: x * 3 + 0 * min(0, barrier.wait()))
    assert on_threads(lambda n: int(g(pt.asarray(n))), 4) == [0, 3, 6, 9] and len(compiled) == 1


def test_clearing_the_caches():
    printed = python("""
        import plait as pt
        for executor in ("sync", "async"):
            with pt.Context(executor=executor) as ctx:
                g, x = pt.function(lambda x: x * 3), pt.arange(4)
                first = g(x).tolist()
                ctx.clear_caches()
                print([ctx.cache_stats()[name] for name in ("kernels", "bytes", "traces")], g(x).tolist() == first)
    """)
    assert printed == "[0, 0, {}] True\n" * 2


def test_a_loaded_model_keeps_no_closed_context_or_cleared_code(tmp_path):
    printed = python(f"""
        import gc, weakref, plait as pt
        pt.save(path := {str(tmp_path / "m.plait")!r}, lambda x: x * 3, pt.Spec(("n",), pt.int64))
        model, x, contexts = pt.load(path), pt.arange(3), []
        model(x)
        for threads in (None, 2):
            with pt.Context(threads=threads) as ctx:
                model(x)
            contexts.append(weakref.ref(ctx))
        del ctx
        pt.context().clear_caches()
        print([each() for each in contexts], pt.context().cache_stats()["kernels"], model(x)["output0"].tolist())
        graph, before = model.graph, len(model.graph.derived)
        for threads in (None, 2):
            with pt.Context(threads=threads):
                model(x)
        print(len(graph.derived) - before)
    """)
    assert printed == "[None, None] 0 [0, 3, 6]\n0\n"


def test_a_function_forgets_a_closed_context_and_does_not_warn():
    def local(x):
        return x

    g = pt.function(local)
    for _ in range(10):
        with pt.Context():
            g(pt.ones(1))
    assert local.__qualname__ not in pt.context().cache_stats()["traces"]


def test_functions_by_name(ctx, m):
    g = pt.function(lambda a, b: {"sum": a + b, "same": a})
    for _ in range(2):
        ctx.functions.add("f", g)
    assert [x.tolist() for x in pt.execute("f", [m, m], {})] == [[[2, 4], [6, 8]], m.tolist()]
    assert "f" in ctx.functions and ctx.functions["f"] is g and list(ctx.functions) == ["f"]
    for name in ("f", "matmul", "dot"):
        with pytest.raises(AlreadyExists, match=name):
            ctx.functions.add(name, pt.function(abs))
    del ctx.functions["f"]
    for use in (ctx.functions.__getitem__, ctx.functions.__delitem__, lambda name: pt.execute(name, [m, m])):
        with pytest.raises(NotFound, match="'f'"):
            use("f")


@pytest.mark.parametrize("executor", ["sync", "async"])
def test_the_placement_log(executor, caplog, m):
    @pt.function
    def twice(x):
        return x + x

    for logs in (False, True):
        with caplog.at_level(logging.INFO, "plait"), pt.Context(cpus=2, executor=executor, log_placement=logs):
            for _ in range(2):
                with pt.device("CPU:1"):
                    pt.nn.softmax(m)
                twice(m)
        lines = [f"softmax runs on {LOCAL}CPU:1", f"{twice.__qualname__} runs on {LOCAL}CPU:0"]
        assert caplog.messages == lines * 2 * logs


def test_a_profile_lists_each_op_and_function(ctx, both, m):
    g, p = pt.function(lambda x: -x), both.replicate(m)
    with pt.profile() as profile:
        with pt.device("CPU:1"):
            m @ m
        g(m)
        p + p
    found = [(event.name.rpartition(".")[2], event.device, event.shapes) for event in profile.events]
    pair = ((2, 2), (2, 2))
    assert found == [("matmul", "CPU:1", pair), ("<lambda>", "CPU:0", pair[:1]), ("add", both.short_name, pair)]
    assert all(event.duration > 0 and event.line.startswith(__file__) for event in profile.events)


def test_every_dtype_copies_to_each_device_and_back(ctx, both):
    custom, names = through(), pt.__array_namespace_info__().dtypes()
    for dtype in [*names.values(), pt.float16, pt.bfloat16]:
        for shape in [(), (0,), (2, 1, 3, 2)]:
            x = pt.astype(pt.reshape(pt.arange(int(np.prod(shape))) - 3, shape), dtype)
            copies = [x.to_device(device).to_device(device) for device in ("CPU:1", custom)]
            for copy in [*copies, *both.unpack(x.to_device(both))]:
                back = copy.to_device("CPU:0")
                assert (back.dtype, back.shape, back.numpy().tobytes()) == (dtype, shape, x.numpy().tobytes())


def test_a_closed_context_is_freed_once_the_bounded_caches_drop_it():
    source = """
        import gc, weakref, plait as pt
        from plait.array import composite, convert

        def used():
            with pt.Context(cpus=2) as context:
                pt.sum(pt.ones(3) + 1)
            return weakref.ref(context)

        first = used()
        for _ in range(max(convert._constants.limit, composite._PLANS)):
            used()
        while gc.collect():
            pass
        print(first())
    """
    assert python(source) == "None\n"

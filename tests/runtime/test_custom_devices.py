import gc
import weakref

import numpy as np
import pytest
from device_table import Through, through

import plait as pt
from plait.base.errors import AlreadyExists, Internal, InvalidArgument

NAME = "/job:localhost/replica:0/task:0/device:"


def test_registering(ctx):
    class Lazy(pt.Device):
        def copy_in(self, tensor):
            return tensor

    for device, text in [
        (Through(name="CUSTOM:0"), "full name"),
        (Lazy(NAME + "A:0"), "copy_out or execute"),
        (1, "subclass"),
    ]:
        with pytest.raises(InvalidArgument, match=text):
            pt.register_device(device)
    device = pt.register_device(Through(name=NAME + "A:0"))
    assert pt.devices()[-1] is device is pt.ones(1, device="A:0").device
    for name in ("A:0", "CPU:1"):
        with pytest.raises(AlreadyExists, match=name):
            pt.register_device(Through(name=NAME + name))


def test_copies_call_copy_in_and_copy_out_once(ctx, m):
    device = through()
    x = m.to_device(device).to_device(device)
    assert (device.log, x.device, x.backing_device.type, m.payload) == (["copy_in"], device, "CPU", None)
    assert x.debug_info() == ((2, 2), (8, 4), 16) and x.to_device("CPU:1").device.index == 1
    assert x.numpy().tolist() == m.tolist() and device.log == ["copy_in", "copy_out", "copy_out"]
    source = np.ones(2, np.float32)
    copy = pt.asarray(source, device=device)
    source[0] = m[0, 0] = 5
    assert (copy.tolist(), x.tolist()[0]) == ([1, 1], [1, 2])
    assert np.from_dlpack(copy).tolist() == [1, 1]
    with pytest.raises(BufferError):
        np.from_dlpack(copy, copy=False)


def test_each_op_reaches_execute_once(ctx, m):
    class Watching(Through):
        def execute(self, op, inputs, attrs):
            assert all(x.device is self for x in inputs) and pt.ones(1).device.type == "CPU"
            self.attrs = attrs
            return super().execute(op, inputs, attrs)

    device = pt.register_device(Watching())
    x = m.to_device(device)
    for _ in range(2):
        device.log.clear()
        with pt.device(device):
            y = pt.exp(m)
        results = [y, x @ x, m + x, pt.sum(x, axis=-1)]
        ctx.wait()
        assert device.log == ["copy_in", "exp", "dot", "copy_in", "add", "reduce_sum"]
        assert device.attrs == {"axes": (1,)} and {y.device for y in results} == {device}
    with pt.placement("explicit"):
        with pytest.raises(InvalidArgument, match=str(device)):
            m + x
        assert (x * 2).tolist() == [[2, 4], [6, 8]]


def test_one_device_wraps_another(ctx, m):
    outer = through(inner := through())
    y = -m.to_device(outer)
    assert (y.tolist()[0], y.payload.device, y.backing_device.type) == ([-1, -2], inner, "CPU")
    assert outer.log == inner.log == ["copy_in", "negative", "copy_out"]


def test_inputs_on_two_custom_devices(ctx, m):
    first, second = through(), through()
    x, y = m.to_device(first), m.to_device(second)
    for add in (pt.add, pt.function(pt.add)):
        with pytest.raises(InvalidArgument, match=f"{first}.*{second}"):
            add(x, y)
    with pt.device(second):
        assert (x + y).payload.tolist() == [[2, 4], [6, 8]]
    assert (first.log, second.log) == (["copy_in", "copy_out"], ["copy_in", "copy_in", "add"])


@pytest.mark.parametrize("run", [lambda fn: fn, pt.function], ids=["eager", "compiled"])
def test_an_op_that_it_does_not_accept(ctx, run):
    class Choosy(Through):
        def accepts(self, op):
            return op.name != "exp"

    device, exp = pt.register_device(Choosy()), run(lambda x: pt.exp(-x))
    x = pt.zeros(2, device=device)
    for scope in (None, device, None):
        with pt.device(scope):
            y = exp(x)
        assert (y.device, y.tolist()) == (pt.devices()[0], [1, 1])
    assert pt.nn.softmax(x).tolist() == [0.5, 0.5] and "exp" not in device.log and device.log.count("negative") == 3
    with pt.placement("explicit"), pytest.raises(InvalidArgument, match=f"exp.*{device}"):
        exp(x)


def test_variables_and_functions_op_by_op(ctx):
    device = through()
    with pt.device(device):
        v, counter = pt.Variable([1.0, 2.0]), pt.Variable(0, device="CPU:0")
        optimizer = pt.optim.SGD([v], lr=0.25)

        @pt.function
        def step():
            optimizer.update([pt.grad(lambda v: pt.sum(v * v))(v)])
            counter.assign_add(1)
            return pt.scan(lambda x, _: (pt.sqrt(x), None), v, length=3)[0]

        step(), step()
        v[0] = 9
    assert (v.tolist(), v.device, int(counter), device.log.count("sqrt")) == ([9, 0.5], device, 2, 6)


def test_a_device_with_call_gets_whole_functions(ctx, m):
    class Whole(Through):
        def call(self, graph, inputs):
            self.log.append([node.op.name for node in graph.nodes])
            return [self.wrap(y, y.shape, y.dtype) for y in pt.execute(graph, [x.payload for x in inputs])]

    device = pt.register_device(Whole())
    x = m.to_device(device)
    assert pt.function(lambda x: -(x @ x))(-x).tolist() == [[-7, -10], [-15, -22]]
    assert device.log == ["copy_in", "negative", ["dot", "negative"], "copy_out"]


@pytest.mark.parametrize(
    ("answer", "kind", "text"),
    [
        (lambda device, x: {}["boom"], KeyError, "boom"),
        (lambda device, x: (x, x), Internal, None),
        (lambda device, x: x, Internal, None),
        (lambda device, x: (x.payload.numpy(),), Internal, None),
        (lambda device, x: (device.wrap(None, (3,), x.dtype),), Internal, None),
        (lambda device, x: (device.wrap(None, x.shape, pt.int8),), Internal, None),
    ],
)
def test_its_faults_reach_the_caller(failing, m, answer, kind, text):
    class Faulty(Through):
        is_well = True

        def execute(self, op, inputs, attrs):
            return super().execute(op, inputs, attrs) if self.is_well else answer(self, inputs[0])

    device = pt.register_device(Faulty())
    x = m.to_device(device)
    (-x).numpy()
    device.is_well = False
    for op in (pt.negative, pt.exp, pt.function(pt.exp)):
        with failing(kind, text or f"execute of {device}"):
            op(x)


def test_a_faulty_copy(ctx, m):
    class Faulty(Through):
        def copy_in(self, tensor):
            return self.wrap(tensor, (2, 2), tensor.dtype) if tensor.ndim else tensor

        def copy_out(self, tensor, target):
            return tensor

    device = pt.register_device(Faulty())
    for use in (
        lambda: pt.asarray([1], device=device),
        lambda: pt.asarray(1, device=device),
        m.to_device(device).numpy,
    ):
        with pytest.raises(Internal, match=f"copy_.* of {device}"):
            use()
    assert "<no value>" in repr(m.to_device(device))


@pytest.mark.parametrize("executor", ["sync", "async"])
def test_summarize_payloads_and_close(executor, m):
    payloads, closed = [], []

    class Tidy(Through):
        def wrap(self, payload, shape, dtype):
            payloads.append(weakref.ref(payload))
            return super().wrap(payload, shape, dtype)

        def summarize(self, tensor):
            return f"{tensor.size} secrets"

        def close(self):
            closed.append(self)

    gc.disable()
    try:
        with pt.Context(executor=executor) as ctx:
            device, g = pt.register_device(Tidy()), pt.function(lambda x: x * 2)
            y = g(g(pt.exp(m.to_device(device)) + 1)) + 1
            assert repr(y).startswith("Tensor(4 secrets, shape=(2, 2)") and "copy_out" not in device.log
            ctx.wait()
            assert [ref() is y.payload for ref in payloads if ref() is not None] == [True]
            del y
            assert not any(ref() is not None for ref in payloads) and not closed
    finally:
        gc.enable()
    ctx.close()
    assert closed == [device]

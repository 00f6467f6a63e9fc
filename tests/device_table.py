"""The same programs on every kind of device. A kind takes the inputs of two members, and gives their results."""

import itertools

import numpy as np

import plait as pt

_indices = itertools.count()


class Through(pt.Device):
    """Passes every op down, to `inner` if there is one, and keeps a log."""

    def __init__(self, inner=None, name=None):
        super().__init__(name or f"/job:localhost/replica:0/task:0/device:CUSTOM:{next(_indices)}")
        self.inner, self.group, self.log = inner, inner and inner.group, []

    def copy_in(self, tensor):
        self.log.append("copy_in")
        return self.wrap(tensor.to_device(self.inner) if self.inner else tensor, tensor.shape, tensor.dtype)

    def copy_out(self, tensor, target):
        self.log.append("copy_out")
        return tensor.payload.to_device(target)

    def execute(self, op, inputs, attrs):
        self.log.append(op.name)
        results = pt.execute(op, [x.payload for x in inputs], attrs, device=self.inner)
        return tuple(self.wrap(x, x.shape, x.dtype) for x in results)


def through(inner=None):
    return pt.register_device(Through(inner))


def one_by_one(device):
    def run(fn, inputs):
        results = [fn(*[pt.asarray(x, device=device) for x in each]) for each in inputs]
        assert {leaf.device for leaf in pt.tree.leaves(results)} == {device}
        return results

    return run


def together(group, front=None):
    def run(fn, inputs):
        results = fn(*[group.pack(parts).to_device(front or group) for parts in zip(*inputs, strict=True)])
        assert {leaf.device for leaf in pt.tree.leaves(results)} == {front or group}
        return [pt.tree.map(lambda x, n=n: group.unpack(x.to_device(group))[n], results) for n in range(2)]

    return run


def _cpus():
    return pt.ParallelDevice(["CPU:0", "CPU:1"])


KINDS = {
    "cpu": lambda: one_by_one(pt.devices()[1]),
    "custom": lambda: one_by_one(through()),
    "custom over custom": lambda: one_by_one(through(through())),
    "parallel": lambda: together(_cpus()),
    "custom over parallel": lambda: together(group := _cpus(), through(group)),
    "parallel over custom": lambda: together(pt.ParallelDevice([through(), through()])),
}
"""Each needs a context with two CPUs."""


def _layer(x, w):
    return pt.nn.softmax(pt.tanh(x @ w) * 2) * pt.arange(3)


def _indexing(x, w):
    y = pt.concat([x[::-1], w[:1]])
    y[0] = pt.take(w, pt.argmax(x, axis=1), axis=0)[0]
    return pt.sort(y, axis=0)


def _control(x, w):
    h, stacked = pt.scan(lambda h, row: (pt.tanh(h @ w + row), h), x[0], x)
    h = pt.cond(pt.sum(x) > 0, lambda h: h * 3, pt.sin, h)
    return stacked + pt.while_loop(lambda h: pt.sum(h * h) < 20, lambda h: h * 2, h)


@pt.custom_vjp
def _reversed(x):
    return x * 1


_reversed.defvjp(lambda x: (x * 1, None), lambda _, cotangent: (-cotangent,))

PROGRAMS = [_layer, _indexing, _control, lambda x, w: _reversed(x @ w) * x]


def all_programs(x, w):
    return [program(x, w) for program in PROGRAMS]


def _gradient(fn):
    return pt.grad(lambda x, w: sum(pt.sum(pt.sin(y)) for y in fn(x, w)), argnums=(0, 1))


TRANSFORMS = {
    "eager": lambda fn: fn,
    "function": pt.function,
    "grad": _gradient,
    "grad of function": lambda fn: _gradient(pt.function(fn)),
    "vmap": lambda fn: lambda x, w: pt.vmap(fn, in_axes=(0, None))(pt.stack([x, -x]), w),
}

_random = np.random.default_rng(0)
INPUTS = [
    [(sign * np.abs(_random.normal(size=(2, 3)))).astype(np.float32), _random.normal(size=(3, 3)).astype(np.float32)]
    for sign in (1, -1)  # so that the members take different branches
]


def results(run, transform):
    return [leaf.numpy() for leaf in pt.tree.leaves(run(TRANSFORMS[transform](all_programs), INPUTS))]


def expected(transform):
    """From the default device, eagerly."""
    plain = {"function": "eager", "grad of function": "grad"}.get(transform, transform)
    return results(one_by_one(pt.devices()[0]), plain)

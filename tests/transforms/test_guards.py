import cProfile
import dataclasses
import gc
import math
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest

import plait as pt
from plait.base.errors import FailedPrecondition
from plait.transforms.guards import Recorder, snapshot_key


class Leaf:
    pass


class Opaque(Leaf):
    pass


PRELUDE = """
import collections, contextvars, copy, dataclasses, enum, functools, itertools, logging, os, random, types
import numpy as np
from types import SimpleNamespace as NS
class Box:
    def __init__(self, **fields):
        for name, value in fields.items(): setattr(self, name, value)
"""
# Stands in for Plait's own wrappers and trees, whose frames are not users' code.
LIBRARY = """
def wrap(f):
    return lambda *args: f(*args)
class Compiled:
    def __init__(self, f): self.__wrapped__ = f
    def __call__(self): return self.__wrapped__()
def flatten(module):
    return [value for value in vars(module).values() if type(value).__name__ == "Opaque"]
"""


def program(source):
    library = {"__name__": "plait.stand_in"}
    exec(LIBRARY, library)
    scope = {"__name__": "user", "Leaf": Leaf, "Opaque": Opaque}
    scope |= {name: library[name] for name in ("wrap", "Compiled", "flatten")}
    exec(PRELUDE + source, scope)
    return scope


def trace(fn, **static):
    with Recorder(fn, static, leaf_type=Leaf, opaque_types=(Opaque,)) as recorder:
        result = fn(*static.values())
    return recorder.guard(), result


# A program that defines f, and a change that alters what f returns.
CHANGES = [
    ("K = 2\nf = lambda: K", "K = 5"),
    ("K = 1\nf = lambda: K", "K = 1.0"),
    ("K = 0.0\nf = lambda: K", "K = -0.0"),
    ("K = (1, 2)\nf = lambda: K", "K = (True, 2)"),
    ("f = lambda: abs(-2)", "abs = lambda x: 7"),
    ("config = types.ModuleType('config'); config.K = 2\nf = lambda: config.K", "config.K = 3"),
    ("def make(k): return lambda: k\nf = make(2)", "f.__closure__[0].cell_contents = 3"),
    ("def make(b): return lambda: [(lambda: b.k)() for _ in 'a']\nb = Box(k=1); f = make(b)", "b.k = 3"),
    ("def f(k=2): return k", "f.__defaults__ = (3,)"),
    ("b = Box(k=1)\ndef f(*, b=b): return b.k", "b.k = 3"),
    ("class M(Box):\n def f(self): return self.k\nm = M(k=1); f = m.f", "m.k = 2"),
    ("class M:\n k = 1\n def __call__(self): return self.k\nf = M()", "M.k = 2"),
    ("class M:\n k = 1\n def __call__(self): return self.k\nf = M()", "f.k = 2"),
    ("class M:\n def __call__(self): return 1\nf = M()", "M.__call__ = lambda self: 2"),
    ("class A:\n k = 1\nclass B(A): pass\nf = lambda: B().k", "A.k = 2"),
    ("class A:\n k = 1\n @classmethod\n def g(cls): return cls.k\nf = lambda: A.g()", "A.k = 2"),
    ("class A:\n k = 1\na = A()\nf = lambda: type(a).k", "A.k = 2"),
    ("class A:\n def g(s): return 1\nclass B(A):\n def g(s): return super().g()\nf = B().g", "A.g = lambda s: 2"),
    ("class S:\n __slots__ = ('k',)\ns = S(); s.k = 1\nf = lambda: s.k", "s.k = 2"),
    ("class S:\n __slots__ = ('k',)\ns = S()\nf = lambda: getattr(s, 'k', 0)", "s.k = 2"),
    ("class P(Box):\n k = property(lambda s: s._b)\np = P(_b=Box(j=1))\nf = lambda: p.k.j", "p._b.j = 2"),
    ("class G(Box):\n def __getattr__(s, n): return s.d[n]\ng = G(d={'k': 1})\nf = lambda: g.k", "g.d['k'] = 2"),
    ("class D(dict): __getattr__ = dict.__getitem__\nd = D(k=1)\nf = lambda: d.k", "d['k'] = 2"),
    ("class D(dict): __getattr__ = dict.__getitem__\nds = [D(k=1)]\nf = lambda: [d.k for d in ds]", "ds[0]['k'] = 2"),
    ("cfg = {'k': 1}\nf = lambda: cfg['k']", "cfg['k'] = 2"),
    ("cfg = {'k': 1}; n = 'k'\nf = lambda: cfg[n]", "cfg['k'] = 2"),
    ("cfg = {}\nf = lambda: cfg.get('k', 1)", "cfg['k'] = 2"),
    ("cfg = {'kk': 1}; n = 'k'\nf = lambda: cfg.get('k' + n)", "cfg['kk'] = 2"),
    ("cfg = {'k': Box(j=1)}\nf = lambda: cfg.get('k').j", "cfg['k'].j = 2"),
    ("cfg = {}\nf = lambda: 'k' in cfg", "cfg['k'] = 2"),
    ("cfg = {'k': 1}\nf = lambda: (lambda k: k)(**cfg)", "cfg['k'] = 2"),
    ("cfg = {'k': 1}; get = cfg.get\nf = lambda: get('k')", "cfg['k'] = 2"),
    ("cfg = collections.defaultdict(int, k=1)\nf = lambda: cfg['k']", "del cfg['k']"),
    ("cfg = collections.UserDict(k=1)\nf = lambda: cfg['k']", "cfg['k'] = 2"),
    ("d = {'k': 1}; cfg = collections.ChainMap({}, d)\nf = lambda: cfg['k']", "d['k'] = 2"),
    ("d = collections.OrderedDict(a=1, b=2)\nf = lambda: list(d)", "d.move_to_end('a')"),
    ("b = Box(k=1); n = 'k'\nf = lambda: getattr(b, n)", "b.k = 2"),
    ("b = Box(); n = 'k'\nf = lambda: getattr(b, n, 0)", "b.k = 2"),
    ("bs = [Box(k1=1)]; i = 0\nf = lambda: getattr(bs[i], f'k{1}')", "bs[0].k1 = 2"),
    ("b = Box(k1=1); i = '1'\nf = lambda: getattr(b, 'k' + i)", "b.k1 = 2"),
    ("b = Box(j=1, k=1)\ndef f(): return [getattr(b, n) for n in 'jk']", "b.k = 2"),
    ("b = Box(k=1, n='k')\nf = lambda: getattr(b, b.n, 0)", "b.k = 2"),
    ("b = Box(k=1)\nf = lambda: getattr(b, 'K'.lower())", "b.k = 2"),
    ("b = Box(k=1)\nf = lambda: getattr(b, '{}'.format('k'), 0)", "b.k = 2"),
    ("b = Box()\nf = lambda: hasattr(b, 'k')", "b.k = 2"),
    ("b = NS(k=1)\nf = lambda: dict(vars(b))", "b.k = 2"),
    ("K = 1\nf = lambda: globals()['K']", "K = 2"),
    ("ls = [Box(k=1), Box(k=2)]\nf = lambda: sum(x.k for x in ls)", "ls[1].k = 5"),
    ("ls = [Box(k=1)]\nf = lambda: [x.k for x in ls]", "ls.append(Box(k=1))"),
    ("ls = {'a': Box(k=1)}\nf = lambda: [x.k for x in ls.values()]", "ls['a'].k = 2"),
    ("b = Box(k=1); ls = {b}\nf = lambda: [x.k for x in ls]", "b.k = 2"),
    ("ls = [1]\nf = lambda: len(ls)", "ls.append(1)"),
    ("ls = [1]\nf = lambda: ls[-1]", "ls.append(2)"),
    ("ls = [[i] for i in range(99)]\nf = lambda: sum(x[0] for x in ls)", "ls[70][0] = 70.0"),
    ("b = Box(c=Box(k=1))\ndef f():\n x = b\n y = x.c\n return y.k", "b.c.k = 2"),
    ("a = Box(k=1); b = Box(k=2); c = True\nf = lambda: (a if c else b).k", "a.k = 3"),
    ("b = Box(k=1)\ndef get(): return b\nf = lambda: get().k", "b.k = 2"),
    ("b = Box(k=1)\nf = lambda: Box(inner=b).inner.k", "b.k = 2"),
    ("b = Box(k=1)\nf = lambda: copy.copy(b).k", "b.k = 2"),
    ("b = Box(k=1); s = Box(c=Box(k=0))\ndef f():\n old, s.c = s.c, b\n k = s.c.k\n s.c = old\n return k", "b.k = 2"),
    ("b = Box(k=1)\nf = functools.partial(lambda b: b.k, b=b)", "b.k = 2"),
    ("@dataclasses.dataclass\nclass C:\n k: int\nc = C(1)\nf = lambda: c.k", "c.k = 2"),
    ("@dataclasses.dataclass\nclass C:\n k: int\nc = C(1)\nf = lambda: dataclasses.asdict(c)", "c.k = 2"),
    ("@dataclasses.dataclass\nclass C:\n k: int\nc = C(1)\nf = lambda: c == C(1)", "c.k = 2"),
    ("T = collections.namedtuple('T', 'b'); t = T(Box(k=1))\nf = lambda: t.b.k", "t.b.k = 2"),
    ("T = collections.namedtuple('T', 'k'); t = T(1)\nf = lambda: t[0]", "t = T(2)"),
    ("ns = [NS(k=1)]\nf = lambda: [n.k for n in ns]", "ns[0].k = 2"),
    ("E = enum.Enum('E', 'a b'); e = E.a\nf = lambda: e.value", "e = E.b"),
    ("b = Box(k=1)\ndef g():\n yield 0\n yield b.k\nf = lambda: list(g())", "b.k = 2"),
    ("b = Box(k=1)\ndef f():\n match b:\n  case Box(k=k): return k", "b.k = 2"),
    ("def g(): return 1\nf = lambda: g()", "g = lambda: 2"),
    ("def g(): return 1\nf = lambda: g()", "g.__code__ = (lambda: 2).__code__"),
    ("class M:\n def g(self): return 1\nm = M()\nf = lambda: m.g()", "M.g = lambda self: 2"),
    ("class M:\n def g(self): return 1\nm = M()\nf = lambda: m.g()", "m.g = lambda: 2"),
    ("f = lambda: os.environ['GUARDED']", "os.environ['GUARDED'] = '2'"),
    ("f = lambda: os.getenv('GUARDED')", "del os.environ['GUARDED']"),
    ("v = contextvars.ContextVar('v', default=1)\nf = lambda: v.get()", "v.set(2)"),
    ("import threading; t = threading.local(); t.k = 1\nf = lambda: t.k", "t.k = 2"),
    ("a = np.zeros(3)\nf = lambda: a.sum()", "a[1] = 1"),
    ("a = np.zeros((3, 2))\nf = lambda: a[1].tolist()", "a[1, 1] = 1"),
    ("a = np.zeros((99, 99)).T\nf = lambda: a.sum()", "a[98, 97] = 1"),
    ("a = np.zeros(9999)[::2]\nf = lambda: a.sum()", "a[-1] = 1"),
    ("import weakref; b = Box(k=1); r = weakref.ref(b)\nf = lambda: r().k", "b.k = 2"),
    (
        "class G(Box):\n def __getattribute__(s, n): return 2 * object.__getattribute__(s, n)\n"
        "g = G(k=1)\nf = lambda: g.k",
        "g.k = 2",
    ),
    ("a = np.zeros(3)\nf = lambda: a.shape", "a = np.zeros(4)"),
    ("a = [1]; b = [1]\nf = lambda: a is b", "b = a"),
    ("b = Box(k=1); b.me = b; ls = [b]; ls.append(ls)\nf = lambda: list(ls)[0].me.me.k", "b.k = 2"),
    ("def make(b): return lambda: b.k\nb = Box(k=1); f = wrap(Compiled(make(b)))", "b.k = 2"),
    ("m = Box(w=Opaque())\nf = lambda: flatten(m)", "m.w = Opaque()"),
    ("ws = [Opaque()]; ws[0].k = 1\nf = lambda: [w.k for w in ws]", "ws[0].k = 2"),
    ("d = {1: 0, 'k': 0}\nf = lambda: list(d)", "d = {True: 0, 'k': 0}"),
    ("d = {(1, 2): 0}\nf = lambda: list(d)", "d[3] = 0"),
    ("K = ((1, 2), int)\nf = lambda: K", "K = ((1, 2.0), int)"),
    ("ls = [1, 2]\nf = lambda: (ls[1], list(ls))", "ls = (1, 3)"),
    ("class M:\n g = staticmethod(lambda: 1)\nf = lambda: M.g()", "M.g = staticmethod(lambda: 2)"),
    ("m = Box(w=Opaque())\nf = lambda: flatten(m)", "m.b = Opaque()"),
    ("n = 'a b\"); x('; b = Box(**{n: 1}); d = {n: b}\nf = lambda: getattr(d[n], n)", "setattr(b, n, 2)"),
]

# A program, and a change that f cannot see.
UNRELATED = [
    ("K = float('nan'); J = 1\nf = lambda: K", "K = float('nan'); J = 2"),
    ("class M(Box):\n def f(self): return self.k\nm = M(k=1, history=[]); f = m.f", "m.history.append(1)"),
    ("m = Box(w=Opaque(), history=[])\nf = lambda: flatten(m)", "m.history.append(Leaf())"),
    ("class M(Box):\n def f(s): return s.o.step()\nm = M(o=Box(step=int), step=0); f = m.f", "m.step += 1"),
    ("b = Box(k0=1, history=[])\nf = lambda: [getattr(b, f'k{i}') for i in range(1)]", "b.history.append(1)"),
    ("b = Box(k=1, history=[])\nf = lambda: [getattr(b, n, 0) for n in 'jk']", "b.history.append(1)"),
    ("log = logging.getLogger('guards')\nf = lambda: log.debug('x')", "log.info('y'); logging.getLogger('z')"),
    ("data = list(range(10**5))\nf = lambda: data[3] + len(data)", "data[4] = 0"),
    ("data = np.zeros((99, 9))\nf = lambda: data.shape[0] + data[3, 0] + len(data)", "data[4] = 1"),
    ("cfg = {'k': 1, 'step': 0}\nf = lambda: cfg['k'] + cfg.get('j', 0)", "cfg['step'] = 1"),
    ("@functools.lru_cache\ndef g(n): return n\nf = lambda: g(1)", "g(2)"),
    ("traces = []\nf = lambda: traces.append(1)", "pass"),
    ("b = Box(); d = {}\ndef f(): b.last = d['last'] = object()", "pass"),
    ("cfg = {'k': [1, 2]}\nf = lambda: dict(cfg)", "cfg = {'k': [1, 2]}"),
    ("f = lambda: os.environ.get('ABSENT')", "os.environ['GUARDED'] = '2'"),
    ("def f():\n b = Box(k=[])\n b.k.append(1)\n return (lambda: len(b.k))()", "pass"),
    ("f = lambda: random.Random(0).gauss() + np.random.default_rng(0).random()", "random.random()"),
    ("f = lambda: np.random.RandomState(0).rand()", "np.random.rand()"),
    ("import threading\nt = threading.Thread(target=random.random)\nf = lambda: (t.start(), t.join())", "pass"),
    ("import threading\nt = threading.Thread(target=np.random.rand)\nf = lambda: (t.start(), t.join())", "pass"),
]

SELF_CHANGING = [
    "n = 0\ndef f():\n global n\n n += 1\n return n",
    "def make():\n n = 0\n def f():\n  nonlocal n\n  n += 1\n  return n\n return f\nf = make()",
    "b = Box(n=0)\ndef f():\n b.n += 1\n return b.n",
    "log = []\ndef size(): return len(log)\ndef f():\n log.append(1)\n return size()",
    "a = np.zeros(1)\ndef get(): return a[0]\ndef f():\n a[0] += 1\n return get()",
    "it = itertools.count()\nf = lambda: next(it)",
]

DRAWS = [
    "f = lambda: random.random()",
    "f = lambda: random.choice([1, 2, 3])",
    "r = random.Random(0)\nf = lambda: r.gauss()",
    "f = lambda: random.Random().random()",
    "f = lambda: np.random.rand()",
    "from numpy.random import normal\nf = lambda: normal()",
    "def f():\n import numpy\n return numpy.random.rand()",
    "b = Box(r=np.random.default_rng(0))\nf = lambda: b.r.normal()",
    "rs = [np.random.RandomState(0)]\nf = lambda: [r.rand() for r in rs]",
    "f = lambda: np.random.default_rng().random()",
    "def f():\n try: random.random()\n except Exception: pass",
]


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("GUARDED", "1")


@pytest.mark.parametrize(("source", "change"), CHANGES)
def test_a_change_that_alters_the_result_is_noticed(source, change):
    scope = program(source)
    guard, before = trace(scope["f"])
    assert guard.check() == (), guard.explain()
    exec(change, scope)
    assert guard.check() is None
    assert guard.explain() != "nothing"
    assert repr(scope["f"]()) != repr(before)


@pytest.mark.parametrize(("source", "change"), UNRELATED)
def test_an_unrelated_change_is_ignored(source, change):
    scope = program(source)
    guard, _ = trace(scope["f"])
    exec(change, scope)
    assert guard.check() == (), guard.explain()


@pytest.mark.parametrize("source", SELF_CHANGING)
def test_a_function_that_changes_what_it_reads_is_traced_again(source):
    assert trace(program(source)["f"])[0].check() is None


@pytest.mark.parametrize("source", DRAWS)
def test_random_draws_raise(source):
    with pytest.raises(FailedPrecondition, match=r"pt\.random"):
        trace(program(source)["f"])
    assert sys.getprofile() is None


def test_explain_names_the_path():
    scope = program("K = 2; m = Box(cfg={'k': 1})\ndef f(self): return K + self.cfg['k']")
    guard, _ = trace(scope["f"], self=scope["m"])
    scope["K"] = 5
    assert guard.explain() == "the global K (2, now 5)"
    scope["K"] = 2
    del scope["m"].cfg["k"]
    assert guard.explain() == "self.cfg['k'] (1, now missing)"


def test_leaves_are_read_afresh_and_not_kept_alive():
    scope = program("w = Leaf(); p = {'a': [w]}; m = Box(w=w)\ndef f():\n global w\n r = w, dict(p), m.w\n w = Leaf()")
    first, model = weakref.ref(scope["w"]), scope["m"]
    with Recorder(scope["f"], {}, leaf_type=Leaf, opaque_types=(Opaque,)) as recorder:
        scope["f"]()
    guard = recorder.guard()
    assert guard.leaves == (first(),) * 3
    model.w = Leaf()
    scope["p"] = {"a": [Leaf()]}
    assert set(guard.check()) == {scope["w"], scope["p"]["a"][0], model.w}
    del recorder
    assert first() is None
    second, model, scope["m"] = weakref.ref(model.w), None, None
    gc.collect()
    assert second() is None
    assert guard.check() is None


def test_a_leaf_that_becomes_opaque_is_a_change():
    scope = program("w = Leaf()\nf = lambda: w")
    guard, _ = trace(scope["f"])
    scope["w"] = Opaque()
    assert guard.check() is None


def test_a_library_function_needs_no_guard():
    assert trace(os.getcwd)[0].is_trivial
    assert not trace(program("K = 1\nf = lambda: K")["f"])[0].is_trivial


def test_plaits_layers_count_as_user_code():
    nn = {"__name__": "plait.nn.stand_in"}
    exec("class Layer:\n def __call__(self): return self.training, len(vars(self))", nn)
    layer = nn["Layer"]()
    layer.training, layer.weight, layer.history = True, Opaque(), []
    for name, value in [("training", False), ("weight", Opaque())]:
        guard, _ = trace(layer)
        layer.history.append(1.0)
        assert guard.check() == ()
        setattr(layer, name, value)
        assert guard.check() is None


def test_deep_nesting():
    scope = program("inner = data = [1]\nfor _ in range(3000): data = [data]\nf = lambda: list(data)")
    guard, _ = trace(scope["f"])
    assert guard.check() == ()
    scope["inner"][0] = 2
    assert guard.check() is None


def test_a_module_first_imported_by_the_trace(tmp_path, monkeypatch):
    (tmp_path / "guarded_config.py").write_text("import random\nK = random.random()")
    monkeypatch.syspath_prepend(tmp_path)
    f = program("def f():\n from guarded_config import K\n return K")["f"]
    guards = [trace(f)[0], trace(f)[0]]
    assert [guard.check() for guard in guards] == [(), ()]
    sys.modules.pop("guarded_config").K = 2
    assert [guard.check() for guard in guards] == [None, None]


def test_recorders_nest_and_threads_are_apart():
    scope = program("A = B = 1\ninner = lambda: A\nother = lambda: B")
    thread = threading.Thread(target=scope["other"])
    with Recorder(scope["inner"], {}, leaf_type=Leaf) as outer:
        with Recorder(scope["inner"], {}, leaf_type=Leaf) as inner:
            scope["inner"]()
        thread.start()
        thread.join()
    scope["B"] = 2
    assert outer.guard().check() == inner.guard().check() == ()
    scope["A"] = 2
    assert outer.guard().check() is inner.guard().check() is None


def test_earlier_profilers_keep_running():
    f, seen = program("def f(): return 1")["f"], []

    def profiler(frame, event, arg):
        seen.append(frame.f_code)

    sys.setprofile(profiler)
    try:
        trace(f)
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)
    assert f.__code__ in seen
    with cProfile.Profile() as profile:
        trace(f)
        math.gcd(1, 2)
    assert any("gcd" in str(entry.code) for entry in profile.getstats())


@dataclasses.dataclass(frozen=True)
class Frozen:
    k: object


def test_snapshot_key():
    def values():
        numbers = [1, 1.0, True, 0.0, -0.0, float("nan"), 1j, np.float32(1), np.float64(1), np.float32("nan")]
        nested = [(1,), (1.0,), ((1,), 2), ((1, 2),), frozenset([1]), slice(1), Frozen(1), Frozen(True)]
        return [*numbers, *nested, "1", b"1", None, np.dtype("f4"), os.getcwd, thread.run]

    thread = threading.Thread()
    keys = [snapshot_key(value) for value in values()]
    assert len(set(keys)) == len(keys)
    assert keys == [snapshot_key(value) for value in values()]
    assert len({snapshot_key(make()) for make in (list, dict, types.SimpleNamespace, Leaf) for _ in range(9)}) == 36


# Real programs. Each defines `step(x)`, which is run both compiled and eagerly, before and after a change.
MODEL = """
import plait as pt
from plait.nn import relu
pt.random.seed(0)
class Scaled(pt.nn.Linear):
    pass
class Descent(pt.optim.SGD):
    pass
class Net(pt.nn.Module):
    def __init__(self):
        self.body = pt.nn.Sequential(Scaled(3, 3), pt.nn.BatchNorm(3), pt.tanh)
        self.head, self.history = pt.nn.Linear(3, 1), []
    def __call__(self, x):
        return self.head(relu(self.body(x))) * getattr(self, "gain", 1)
def scaling(box):
    return lambda x: x * box.k
net, box = Net(), Box(k=2.0)
loss = lambda net, x: pt.mean(pt.square(net(x) - 1))
def train(x):
    optimizer.update(pt.grad(loss)(net, x))
    return net.head.weight + net.head.bias
"""
INFER = "step = lambda x: net(x)"
ADAM = "optimizer = pt.optim.Adam(net, lr=0.1); step = train"
LISTED = "ws = {}\nstep = lambda x: sum(n * w.sum() for n, w in enumerate({}, 1)) + x"
PAIR = "pt.Variable(1.0), pt.Variable(2.0)"
CUSTOM = """
h = pt.custom_vjp(lambda x: x.sum())
def rules(box): return lambda x: (x.sum(), x), lambda x, g: (box.k * g * x,)
h.defvjp(*rules(box))
step = pt.grad(h)
"""
PROGRAM_CHANGES = [
    (CUSTOM, "box.k = 3.0"),
    (CUSTOM, "h.defvjp(*rules(Box(k=3.0)))"),
    (INFER, "net.eval()"),
    (INFER, "net.body.layers[1].eps = 1.0"),
    (INFER, "net.head = pt.nn.Linear(3, 1)"),
    (INFER, "net.head.weight = pt.Variable(pt.ones((3, 1)))"),
    (INFER, "net.head.bias = None"),
    (INFER, "net.body.layers.reverse()"),
    (INFER, "net.body.layers.pop()"),
    (INFER, "net.body.layers[2].function = pt.sin"),
    (INFER, "net.gain = 2"),
    (INFER, "Net.gain = 2"),
    (INFER, "net.body.layers[1].training = False"),
    (INFER, "Scaled.__call__ = lambda self, x: x"),
    (INFER, "relu = pt.nn.gelu"),
    (INFER, "net = Net()"),
    ("net.body = pt.nn.Sequential(scaling(box))\n" + INFER, "box.k = 3.0"),
    ("Scaled.__call__ = lambda s, x: pt.nn.Linear.__call__(s, x) + s.k * x; Scaled.k = 1\n" + INFER, "Scaled.k = 2"),
    ("step = pt.nn.Dropout(0.5)", "step.rate = 0.0"),
    ("step = pt.nn.Dropout(0.5)", "step.eval()"),
    ("g = pt.random.Generator(1)\nstep = lambda x: g.normal(x.shape)", "g.state = pt.random.Generator(2).state"),
    ("step = lambda x: x + len(net.parameters())", "net.head.bias.trainable = False"),
    ("step = lambda x: x + len(net.parameters())", "net.extra = pt.Variable(1.0)"),
    (ADAM, "optimizer.lr = 0.5"),
    (ADAM, "optimizer.lr = pt.optim.cosine_decay(0.5, 10)"),
    (ADAM, "optimizer.eps = 1.0"),
    (ADAM, "optimizer.betas = (0.0, 0.5)"),
    (ADAM, "optimizer.update = lambda grads: None"),
    (ADAM, "optimizer = pt.optim.SGD(net, lr=0.1)"),
    (ADAM, "net.head.bias.trainable = False"),
    (ADAM + "; optimizer.lr = pt.optim.warmup(lambda n, b=box: b.k, 1)", "box.k = 0.5"),
    ("optimizer = Descent(net.parameters(), lr=0.1); step = train", "Descent.rule = lambda s, lr, n, w, g: [w + g]"),
    ("g = pt.grad(scaling(box))\nstep = lambda x: g(x.sum())", "box.k = 3.0"),
    ("step = pt.vmap(scaling(box))", "box.k = 3.0"),
    ("step = pt.vmap(net.head)", "net.head.bias = None"),
    ("step = pt.function(pt.function(scaling(box)))", "box.k = 3.0"),
    ("Net.f = lambda s, x: x * s.k; net.k = 2; g = pt.grad(net.f)\nstep = lambda x: g(x.sum())", "net.k = 3"),
    (LISTED.format(f"[{PAIR}]", "ws"), "ws.reverse()"),
    (LISTED.format(f"[{PAIR}]", "ws"), "ws[0] = pt.Variable(5.0)"),
    (LISTED.format(f"dict(zip('ab', [{PAIR}]))", "ws.values()"), "ws['a'] = ws.pop('a')"),
    (LISTED.format("net.parameters()", "ws"), "ws.pop()"),
    ("k = 2\nstep = lambda x: x * k", "k = pt.asarray(3.0)"),
]
UNSEEN = [
    (INFER, "net.history.append(1); net.train()"),
    (INFER, "net.head.weight.assign(pt.ones((3, 1))); net.body.layers = list(net.body.layers)"),
    (INFER, "net.body.layers[1].eps = float(str(net.body.layers[1].eps))"),
    (ADAM, "pt.tanh(pt.ones(7)); pt.nn.relu(pt.ones(7)); optimizer.betas = tuple(list(optimizer.betas))"),
    ("g = pt.function(pt.sin)\nstep = lambda x: g(x) + g.__call__(x)", "g(pt.ones(2))"),
    ("step = lambda x: pt.random.uniform(x.shape)", "pt.random.seed(5)"),
]


def two_calls(source, change, stage):
    """What `step` gives before and after the change."""
    scope = program(MODEL + source)
    step, x = stage(scope["step"]), pt.asarray([[1.0, -2.0, 0.5], [0.0, 3.0, 2.0], [4.0, 1.0, -1.0]])
    before = step(x).numpy()
    exec(change, scope)
    return np.stack([before, step(x).numpy()])


@pytest.mark.parametrize(("source", "change"), PROGRAM_CHANGES)
def test_a_compiled_program_follows_a_change(source, change):
    expected = two_calls(source, change, lambda step: step)
    assert not np.allclose(expected, two_calls(source, "pass", lambda step: step), atol=1e-3)
    np.testing.assert_allclose(two_calls(source, change, pt.function), expected, atol=1e-4)


@pytest.mark.parametrize(("source", "change"), UNSEEN)
def test_a_compiled_program_is_not_traced_again_without_need(source, change):
    traces = []

    def counted(step):
        return pt.function(lambda x: (traces.append(1), step(x))[1])

    expected = two_calls(source, change, lambda step: step)
    np.testing.assert_allclose(two_calls(source, change, counted), expected, atol=1e-4)
    assert len(traces) == 1


def test_plaits_own_functions_need_no_facts(monkeypatch):
    scope = program(MODEL + "f = lambda: pt.nn.gelu(pt.random.uniform((2,)) @ pt.ones((2, 2)))")
    with Recorder(scope["f"], {}, leaf_type=pt.Tensor, opaque_types=(pt.Variable,)) as recorder:
        scope["f"]()
    guard = recorder.guard()
    monkeypatch.setattr(pt.nn, "gelu", None)
    assert guard.check() == ()
    scope["pt"] = np
    assert guard.explain().startswith("the global pt")


def test_an_unseeded_generator_made_while_tracing_raises():
    with pytest.raises(FailedPrecondition, match="would get the same entropy"):
        pt.function(lambda: pt.random.Generator().uniform())()


def test_a_dropped_model_is_freed():
    scope = program(MODEL + INFER)
    step = pt.function(scope["step"])
    step(pt.ones((3, 3)))
    net = scope.pop("net")
    modules, weight = [weakref.ref(module) for module in net.modules()], weakref.ref(net.head.weight._cell)
    del net
    gc.collect()
    assert not any(module() for module in modules)
    del step
    gc.collect()
    assert weight() is None


def test_reads_are_seen_after_an_op_has_raised():
    settings = types.SimpleNamespace(factor=2)

    def scaled(x):
        return x * settings.factor

    @pt.function
    def f(x):
        with pytest.raises(pt.errors.InvalidArgument):
            pt.reshape(x, (5,))
        return scaled(x + 1)

    assert f(pt.ones(2)).tolist() == [4, 4]
    settings.factor = 3
    assert f(pt.ones(2)).tolist() == [6, 6]


@pytest.mark.parametrize("wrap", [pt.function, lambda fn: fn], ids=["compiled", "eager"])
def test_code_that_an_op_runs_for_its_options_is_not_stale(wrap):
    settings = types.SimpleNamespace(axis=0, size=2)

    class Axis:
        def __index__(self):
            return settings.axis

    def sizes():
        yield settings.size

    axis, x = Axis(), pt.ones((2, 3))
    f = wrap(lambda x: (pt.sum(x, axis=axis), pt.broadcast_to(x[0, 0], sizes())))
    assert [y.shape for y in f(x)] == [(3,), (2,)]
    settings.axis = 1
    assert [y.shape for y in f(x)] == [(2,), (2,)]
    settings.size = 5
    assert [y.shape for y in f(x)] == [(2,), (5,)]

"""Code that is kept by its graph: a later process skips the compiler, and never gets code that is out of date."""

import gc
import platform
import shutil
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from processes import python

import plait as pt
from plait.base import collector, dims
from plait.compiler import fingerprint
from plait.compiler.cpu import emit_nest, target
from plait.compiler.cpu.binary import Size, label
from plait.compiler.cpu.build import Build
from plait.compiler.llvm import backend, elf
from plait.compiler.llvm.builder import Module
from plait.compiler.llvm.jit import Job
from plait.compiler.llvm.pieces import Effort
from plait.core.value import PRIMITIVES

MAPS_CODE = (sys.platform, platform.machine()) == ("linux", "x86_64")
SETTLED = "import plait; plait._IMPORTED_NS += 2 * 10**9\n"  # as if the source had not just been written


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(fingerprint, "_SETTLED_NS", 0)


@pytest.fixture
def compiles(monkeypatch):
    builds, passes = [], Build.passes
    monkeypatch.setattr(Build, "passes", lambda self: builds.append(self) or passes(self))
    return builds


def test_a_second_process_loads_neither_the_passes_nor_llvm():
    source = f"""{SETTLED}
import sys, numpy as np, plait as pt
w = pt.Variable(pt.ones((200, 200)))
step = pt.function(lambda x: w.assign_add(x.mT @ pt.abs(x @ w)), signature=[pt.Spec(("n", 200), pt.float32)])
step(pt.ones((300, 200)))
print(np.unique(w.numpy()), "plait.compiler.cpu.pipeline" in sys.modules, "llvmlite.binding" in sys.modules)
"""
    assert [python(source), python(source)] == ["[60001.] True True\n", f"[60001.] False {not MAPS_CODE}\n"]


def test_every_process_makes_the_same_code_however_its_threads_share_the_work(tmp_path):
    source = f"""{SETTLED}
import plait as pt
from plait.compiler.llvm import backend
backend._TEXT_FOR_A_THREAD = TEXT
def loss(w, x):
    h = pt.tanh(x @ w)
    return pt.sum(pt.nn.softmax(h @ h.mT, axis=-1) @ h[:, pt.argmax(w, axis=0)] * pt.cumulative_sum(h, axis=0))
pt.function(pt.grad(loss), signature=[pt.Spec(s, pt.float32) for s in [("k", "m"), ("n", "k")]])(*[pt.ones((9, 9))] * 2)
"""

    def entries(seed, text):
        python(f"TEXT = {text}\n{source}", PYTHONHASHSEED=seed, PLAIT_THREADS=3, PLAIT_CACHE_DIR=tmp_path / str(seed))
        return {entry.name: entry.read_bytes() for entry in (tmp_path / f"{seed}/code").iterdir()}

    assert entries(1, 1) == entries(2, 10**9) != {}


def test_an_error_from_cached_code_names_the_line_that_made_it_this_time(compiles):
    first = pt.function(lambda x, i: x[i])
    second = pt.function(lambda x, i: x[i])
    x = pt.asarray([5, 6, 7])
    assert (first(x, pt.asarray(1)).item(), second(x, pt.asarray(2)).item(), len(compiles)) == (6, 7, 1)
    for function in (first, second):
        with pytest.raises(pt.errors.OutOfRange, match=rf"py:{function.__wrapped__.__code__.co_firstlineno}: .* 9 "):
            function(x, pt.asarray(9))


def test_cached_code_calls_the_callback_of_its_own_graph():
    spec, x = pt.Spec((2,), pt.float32), pt.asarray([1.0, 4.0])
    results = [pt.function(lambda x, fn=fn: pt.callback(fn, spec, x) + 1)(x).tolist() for fn in (np.sqrt, np.square)]
    assert results == [[2, 3], [2, 17]]


def test_graphs_that_differ_in_any_detail_do_not_share_code():
    x, y = np.float32([[-0.0, 2], [3, 5]]), np.float32([[7, 11], [13, 17]])
    cases = [
        (lambda x, y: x + 0.0, x + np.float32(0.0)),
        (lambda x, y: x + -0.0, x),
        (lambda x, y: x - y, x - y),
        (lambda x, y: y - x, y - x),
        (lambda x, y: pt.sum(y, axis=0), y.sum(0)),
        (lambda x, y: pt.sum(y, axis=1), y.sum(1)),
        (lambda x, y: pt.cond(x[1, 1] > 0, pt.square, pt.negative, y), y * y),
        (lambda x, y: pt.cond(x[1, 1] > 0, pt.negative, pt.square, y), -y),
    ]
    for function, expected in cases:
        assert pt.function(function)(pt.asarray(x), pt.asarray(y)).numpy().tobytes() == expected.tobytes()


def test_code_is_kept_for_each_layout_and_thread_count(compiles):
    x = np.arange(4.0).reshape(2, 2)
    for threads, array in [(1, x), (1, x.T), (3, x), (1, x), (1, x.T), (3, x)]:
        with pt.Context(threads=threads):
            assert pt.function(lambda x: x + 1)(pt.from_dlpack(array)).tolist() == (array + 1).tolist()
    assert len(compiles) == 3


def test_a_change_to_a_users_op_is_seen():
    source = """
import plait as pt
op = pt.register_op(pt.Op("scaled", lambda x: x, lambda x: x * K, element=lambda index, x: x(index) * K))
print(pt.function(op)(pt.asarray(1.0)).item())
"""
    assert [python(f"{SETTLED}K = {k}{source}") for k in (2, 3)] == ["2.0\n", "3.0\n"]


def test_a_change_to_plaits_source_is_seen_even_while_a_program_runs(tmp_path):
    shutil.copytree(Path(pt.__file__).parent, tmp_path / "plait")
    file = tmp_path / "plait/base/expr.py"
    original = file.read_text()
    (edited := tmp_path / "edited").write_text(original + "\nExpr.__add__ = Expr.__mul__\n")
    start = f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n{SETTLED}import plait as pt; x = pt.asarray(5.0)\n"
    edit = f"import shutil, time; time.sleep(0.1); shutil.copyfile({str(edited)!r}, {str(file)!r})\n"
    run = "print(pt.function(lambda x: x + 2)(x).item())"
    assert [python(start + each) for each in (run, edit + run, run)] == ["7.0\n", "7.0\n", "10.0\n"]


def test_every_op_of_plaits_can_be_cached():
    pt.linalg, pt.fft, pt.sort, pt.custom_vjp, pt.scan  # noqa: B018, registers them
    describer = fingerprint._Describer()
    ours = [op for op in PRIMITIVES.values() if type(getattr(op.kernel, "__self__", None)).__name__ != "_Rules"]
    assert len({describer._describe(op) for op in ours}) == len(ours) > 100


def test_a_stored_size_has_the_value_of_the_dimension():
    n, m = symbols = dims.Symbol("n"), dims.Symbol("n", 12)
    dim = 3 * n.dim * dims.least(n.dim, 2 * m.dim) - (n.dim + 5) // 4 + dims.Quotient(n.dim, m.dim).dim + 7
    for values in [(0, 0), (9, 2), (3, 8)]:
        expected = dims.substitute(dim, dict(zip(symbols, values, strict=True)))
        assert Size.of(dim).at(dict(zip(map(label, symbols), values, strict=True))) == expected


def test_a_long_program_is_translated_in_pieces_that_either_linker_can_join(monkeypatch):
    def refuse(*_):
        raise elf.Unsupported

    def program(xp, x):
        for n in range(1, 40):
            x = xp.tanh(xp.roll(x, n, axis=0) - xp.mean(x, axis=0))
        return x

    jobs, generate = [], backend.generate
    monkeypatch.setattr(backend, "generate", lambda new, threads: jobs.extend(new) or generate(new, threads))
    x = np.random.default_rng(0).standard_normal((700, 300), np.float32)
    with pt.Context(threads=3):
        mapped = pt.function(lambda x: program(pt, x))(x).numpy()
        monkeypatch.setattr(elf, "load", refuse)
        assert np.array_equal(pt.function(lambda x: program(pt, x))(x).numpy(), mapped)
    np.testing.assert_allclose(mapped, program(np, x), atol=1e-5)
    assert (
        any(job.effort is Effort.HASTY for job in jobs)
        and sum("define hidden void @stage" in job.ir for job in jobs) > 1
    )
    assert "plait-compiler" not in [thread.name for thread in threading.enumerate()]


def test_layers_that_skip_the_same_triangle_are_written_once(monkeypatch):
    def written(layers):
        nests.clear()
        pt.function(lambda xs: [pt.nn.attention(*qkv, causal=True) for qkv in xs])(
            [[x + 0 for _ in "qkv"] for _ in layers]
        )
        return sum(nest.band is not None for nest in nests)

    nests, emit, x = [], emit_nest.emit, pt.ones((2, 256, 16))
    monkeypatch.setattr(emit_nest, "emit", lambda *args: nests.append(args[2]) or emit(*args))
    assert written(range(3)) == written(range(1)) > 0


def test_an_interrupt_while_a_thread_starts_ends_the_translation(monkeypatch):
    def interrupted(thread, start=threading.Thread.start):
        start(thread)
        raise KeyboardInterrupt

    done = []
    monkeypatch.setattr(threading.Thread, "start", interrupted)
    monkeypatch.setattr(backend, "_generate", lambda job: time.sleep(0.05) or done.append(job))
    with pytest.raises(KeyboardInterrupt):
        backend.generate([Job("", "", "", str(n) * 50_000) for n in range(100)], 2)
    assert len(done) < 100 and "plait-compiler" not in [thread.name for thread in threading.enumerate()]


def test_code_is_made_without_llvmlites_private_functions(monkeypatch):
    monkeypatch.setattr(backend, "_emitting_functions", lambda: backend.absent)
    assert pt.function(lambda x: x * 7)(pt.asarray(6)).item() == 42


def test_tracing_leaves_the_collector_as_the_user_set_it():
    usual = gc.get_threshold()
    with pytest.raises(ZeroDivisionError):
        pt.function(lambda: 1 / 0)()
    first, second = collector.paused(), collector.paused()  # as on two threads
    first.__enter__(), second.__enter__()
    assert gc.get_threshold() > usual
    first.__exit__(None, None, None), second.__exit__(None, None, None)
    assert (gc.isenabled(), gc.get_threshold()) == (True, usual)
    try:
        pt.function(lambda: (gc.disable(), gc.set_threshold(123)))()
        assert (gc.isenabled(), gc.get_threshold()[0]) == (False, 123)
    finally:
        gc.enable(), gc.set_threshold(*usual)


@pytest.mark.skipif(not MAPS_CODE, reason="LLVM links all code here")
def test_mapped_code_cannot_be_written_and_goes_with_its_library():
    def permissions(address):
        rows = [line.replace("-", " ", 1).split() for line in Path("/proc/self/maps").read_text().splitlines()]
        return [row[2] for row in rows if int(row[0], 16) <= address < int(row[1], 16)]

    module = Module()
    module.function("nothing", [])
    library = target.host().unit(module, ["nothing"]).code().link()
    assert permissions(address := library.addresses["nothing"]) == ["r-xp"]
    del library
    assert permissions(address) != ["r-xp"]


def test_long_generated_python_is_compiled_by_one_process_only():
    source = """
import builtins, plait as pt
weights, lengths, compile = [pt.Variable(pt.ones(2)) for _ in range(150)], [], builtins.compile
step = pt.function(lambda: [w.assign_add(1) for w in weights] and None)
builtins.compile = lambda text, name, *rest, **options: (
    lengths.append(len(text) * name.startswith("<plait")) or compile(text, name, *rest, **options)
)
step(), step()
print(max(lengths, default=0) > 8192, {w.tolist()[0] for w in weights})
"""
    assert [python(source), python(source)] == ["True {3.0}\n", "False {3.0}\n"]

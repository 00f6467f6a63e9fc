"""The benchmarks cover what they claim to. Nothing here is timed."""

import inspect
from xml.etree import ElementTree

import plait as pt
from benchmarks.chart import chart
from benchmarks.sweep.table import ROWS

NOT_OPS = {
    *["callback", "cond", "custom_vjp", "execute", "function", "grad", "jvp", "scan", "value_and_grad", "vjp", "vmap"],
    *["while_loop", "context", "device", "devices", "load", "profile", "save", "random.seed"],
    *["__array_namespace_info__", "broadcast_shapes", "can_cast", "finfo", "iinfo", "isdtype", "result_type"],
    *["get_op", "list_ops", "placement", "register_device", "register_op", "register_pass", "rewrite"],
    *["all_gather", "all_reduce", "broadcast_from"],  # these need several devices
}


def test_the_sweep_has_every_public_op():
    spaces = {"": pt, "linalg.": pt.linalg, "fft.": pt.fft, "nn.": pt.nn, "nn.init.": pt.nn.init, "random.": pt.random}
    public = {prefix + name: getattr(space, name) for prefix, space in spaces.items() for name in space.__all__}
    swept = {name.split()[0] for name in ROWS}
    covered = [public[name] for name in swept | NOT_OPS if name in public]  # some ops have two names
    missing = [name for name, op in public.items() if inspect.isroutine(op) and op not in covered]
    assert not missing, f"add {missing} to the sweep's table, or to NOT_OPS"
    assert swept - set(public) == {"getitem", "setitem"}


def test_the_chart_draws_wins_and_losses_from_one_line():
    workloads = [
        {"workload": name, "best_peer": "jax-jit", "speedups": {"plait vs best peer": ratio}}
        for name, ratio in {"a<b": 0.5, "skipped": None, "c": 2.0}.items()
    ]
    picture = ElementTree.fromstring(chart({"about": {"hardware": "cpu"}, "workloads": workloads}))
    (win, width), (loss, other) = [(float(bar.get("x")), float(bar.get("width"))) for bar in picture.findall("{*}rect")]
    assert loss + other == win and width == other
    assert "a<b" in picture.itertext()

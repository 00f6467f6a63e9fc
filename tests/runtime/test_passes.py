import dataclasses

import pytest
from device_table import through

import plait as pt
from plait.base.errors import AlreadyExists, Internal, InvalidArgument


def names(graph):
    return [node.op.name for node in graph.nodes]


def add_to_multiply(graph):
    return pt.rewrite(
        graph, lambda _, node, t: t(node.inputs[0]) * t(node.inputs[1]) if node.op.name == "add" else None
    )


def test_passes_run_in_order_once_for_each_compilation(ctx):
    seen, x, g = [], pt.asarray([3.0, 4.0]), pt.function(lambda x: x + 5)
    pt.register_pass(lambda graph: seen.append(graph) or add_to_multiply(graph))
    pt.register_pass(lambda graph: seen.append(graph) or graph, device_type="cpu")
    pt.register_pass(lambda graph: 1 / 0, device_type="GPU")
    assert g(x).tolist() == g(x).tolist() == [15, 20] and (x + 5).tolist() == [8, 9]
    assert [names(graph)[-1] for graph in seen] == ["add", "multiply"]
    assert [node.attrs["fill"] for node in seen[0].nodes if node.op.name == "full"] == [5]
    assert [(value.shape, value.dtype) for value in seen[0].inputs + seen[0].outputs] == [((2,), pt.float32)] * 2
    g(x[:1])
    assert len(seen) == 4


def test_registering_and_removing_recompile_what_they_affect(ctx, both):
    def looped(x):
        return pt.scan(lambda x, _: (x + 5, None), x, length=1)[0]

    g, x, custom = pt.function(looped), pt.asarray(3), through()

    def results():
        return [int(g(x)), int(both.unpack(g(both.replicate(x)))[1]), int(g(x.to_device(custom)))]

    assert results() == [8, 8, 8]
    misses, handle = ctx.cache_stats()["misses"], pt.register_pass(add_to_multiply)
    assert results() == [15, 15, 8] and ctx.cache_stats()["misses"] == misses + 2
    with pt.Context():
        assert int(g(x)) == 15
    for _ in range(2):
        handle.remove()
    assert results() == [8, 8, 8]


def test_a_pass_ends_with_its_context():
    g, x = pt.function(lambda x: x + 5), pt.asarray(3)
    with pt.Context():
        pt.register_pass(add_to_multiply)
        assert int(g(x)) == 15
    assert int(g(x)) == 8


def test_a_bad_registration(ctx):
    for fn, kind, disable in [(None, "CPU", []), (abs, "", []), (abs, "CPU", ["unfold"]), (abs, "CPU", "fold")]:
        with pytest.raises(InvalidArgument):
            pt.register_pass(fn, device_type=kind, disable=disable)
    pt.register_pass(abs)
    pt.register_pass(abs, "GPU")
    with pytest.raises(AlreadyExists, match="abs"):
        pt.register_pass(abs)


@pytest.mark.parametrize(("disable", "op", "count"), [("fold", "add", 3), ("cse", "sin", 2), ("algebra", "dot", 1)])
def test_disabling_a_built_in_pass(disable, op, count):
    g, x = pt.function(lambda x: (pt.sin(x) + x.T @ pt.sin(x)) * (pt.ones(()) + 2)), pt.asarray([[1.0, 2.0]])
    with pt.Context():
        usual, wanted = names(g.lower(x).graph), g(x).tolist()
        pt.register_pass(lambda graph: graph, "GPU", disable=[disable])
        assert names(g.lower(x).graph) == usual and usual.count(op) < count
        pt.register_pass(lambda graph: graph, "CPU", disable=[disable])
        assert names(g.lower(x).graph).count(op) == count and g(x).tolist() == wanted


FAULTS = {
    "raises": lambda graph: 1 / 0,
    "gives nothing": lambda graph: None,
    "breaks it": lambda graph: graph.replace(nodes=graph.nodes[::-1]),
    "lies": lambda graph: graph.replace(nodes=[dataclasses.replace(n, inputs=graph.inputs) for n in graph.nodes]),
    "alters its signature": lambda graph: graph.replace(outputs=graph.outputs * 2),
    "drops an effect": lambda graph: graph.replace(nodes=[node for node in graph.nodes if node.op.name != "check"]),
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_faulty_pass_is_named_and_nothing_is_cached(ctx, fault):
    calls = []

    def suspect(graph):
        calls.append(graph)
        return fault(graph)

    g = pt.function(lambda x: pt.check(x > 0, "why") or -x)
    with pt.register_pass(suspect):
        for _ in range(2):
            with pytest.raises(Internal, match="suspect"):
                g(pt.asarray(1))
    assert len(calls) == 2 and int(g(pt.asarray(1))) == -1

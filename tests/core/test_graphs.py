import dataclasses
import re

import numpy as np
import pytest

import plait as pt
from plait.core.graph import attr_key
from plait.core.value import Value

X, Y = pt.asarray([1.0, 2.0]), pt.asarray([5.0, 7.0])


def model(x, y):
    return {"total": pt.sum(x * y), "same": x}


def graph_of(fn=model, **options):
    return pt.function(fn, **options).lower(X, Y).graph


def test_the_text_is_stable_and_names_lines():
    line = f"test_graphs.py:{model.__code__.co_firstlineno + 1}"
    assert repr(graph_of()).splitlines() == [
        "graph(%0: float32[2], %1: float32[2]):",
        f"  %2: float32[2] = multiply(%0, %1)  # {line}",
        f"  %3: float32[] = reduce_sum(%2, axes=(0))  # {line}",
        "  return %3, %0",
    ]


def test_a_graph_runs_by_position_or_name():
    g = pt.function(graph_of())
    for total, same in (g(X, Y), g(y=Y, x=X), g(X.numpy(), y=Y)):
        assert (total.item(), same.tolist()) == (19, [1, 2])
    assert pt.grad(lambda x: g(x, Y)[0])(X).tolist() == [5, 7]
    assert pt.function(lambda x: g(x, x)[0])(X).item() == 5
    for args, kwargs in [((X,), {}), ((X, Y, Y), {}), ((X,), {"z": Y}), ((X,), {"x": Y}), ((X, pt.ones(3)), {})]:
        with pytest.raises(pt.errors.InvalidArgument):
            g(*args, **kwargs)


def test_a_graph_keeps_its_named_sizes():
    g = pt.function(graph_of(signature=[pt.Spec(("n",), pt.float32)] * 2))
    assert [g(pt.ones(n), pt.ones(n))[0].item() for n in (3, 0, 50)] == [3, 0, 50]


def test_a_graph_is_immutable():
    graph = graph_of()
    with pytest.raises(dataclasses.FrozenInstanceError):
        graph.nodes = ()
    product = graph.replace(outputs=graph.nodes[0].outputs)
    assert pt.function(product)(X, Y).tolist() == [5, 14]
    assert len(graph.outputs) == 2


def test_names():
    assert (graph_of().name, graph_of().input_names, graph_of().output_names) == (
        "model",
        ("x", "y"),
        ("total", "same"),
    )
    assert graph_of(output_names=["a", "b"]).output_names == ("a", "b")
    assert pt.function(graph_of()).lower(X, Y).graph.output_names == ("total", "same")
    v = pt.Variable(X)
    graph = pt.function(lambda batch: v.assign_add(batch["a"] * Y) or batch["a"] + 1).lower({"a": X}).graph
    assert graph.input_names == ("batch['a']", "captured 0", "variable 0")
    assert graph.output_names == ("output0", "new variable 0")
    for names in (["a", "a"], ["a"], ["a", "b", "c"], [], "ab"):
        with pytest.raises(pt.errors.InvalidArgument, match="names"):
            pt.function(model, output_names=names)(X, Y)


def changed_node(graph, **fields):
    return graph.replace(nodes=[graph.nodes[0], dataclasses.replace(graph.nodes[1], **fields)])


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda g: g.replace(nodes=g.nodes[::-1]), "not defined before it"),
        (lambda g: g.replace(nodes=g.nodes * 2), "defines a value again"),
        (lambda g: g.replace(nodes=g.nodes[:1]), "output is not defined"),
        (lambda g: g.replace(inputs=g.inputs * 2), "one input twice"),
        (lambda g: g.replace(input_names=["x", "x"]), "all different"),
        (lambda g: g.replace(output_names=["x"]), "2 names"),
        (lambda g: changed_node(g, attrs={"axes": ()}), "gives [float32[2]] but declares [float32[]]"),
        (lambda g: changed_node(g, attrs={"axes": (3,)}), "node 1 (reduce_sum)"),
        (lambda g: changed_node(g, attrs={"axis": 0}), "node 1 (reduce_sum)"),
        (lambda g: changed_node(g, inputs=()), "node 1 (reduce_sum)"),
        (lambda g: changed_node(g, inputs=(Value(g.inputs[0].spec, None),)), "not defined before it"),
    ],
)
def test_a_broken_graph_is_refused(damage, reason):
    with pytest.raises(pt.errors.InvalidArgument, match=re.escape(reason)):
        pt.function(damage(graph_of()))


def test_keys_tell_apart_what_python_takes_for_equal():
    assert len({attr_key(x) for x in (0.0, -0.0, 0, False, 1, 1.0, True, float("nan"), float("nan"))}) == 8
    assert len({attr_key(x) for x in (np.float32(0.0), np.float32(-0.0), np.int32(0), np.False_)}) == 4
    results = pt.function(lambda x: (x * 0.0, x * -0.0))(X)
    assert [np.signbit(x.numpy()[0]) for x in results] == [False, True]

"""A graph pass that turns `log(1 + x)` into `log1p(x)`, which keeps the digits of a small `x`."""

import plait as pt


def is_one(graph, value):
    node = graph.makers.get(value)
    if node and node.op.name == "broadcast":
        return is_one(graph, node.inputs[0])
    return bool(node) and node.op.name == "full" and node.attrs["fill"] == 1


def log1p_rule(graph, node, tensor):
    source = graph.makers.get(node.inputs[0]) if node.op.name == "log" else None
    if source and source.op.name == "add":
        for one, x in (source.inputs, source.inputs[::-1]):
            if is_one(graph, one):
                return pt.log1p(tensor(x))
    return None


def use_log1p(graph):
    return pt.rewrite(graph, log1p_rule)


def main():
    softplus, x = pt.function(lambda x: pt.log(1 + pt.exp(x))), pt.asarray([-30.0, 0.0])
    print("without the pass:", softplus(x).numpy())
    with pt.register_pass(use_log1p, device_type="CPU"):
        print("with the pass:   ", softplus(x).numpy())
        print(softplus.lower(x).graph)


if __name__ == "__main__":
    main()

"""Graph rewrites that never change a bit of any result."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from plait.base import dims
from plait.base.dims import Shape
from plait.core.graph import Graph, Node
from plait.core.op import Op
from plait.core.value import Value
from plait.primitives import arithmetic, assembly, creation, views
from plait.primitives.dot import dot
from plait.primitives.families import replaced


def simplify(graph: Graph) -> Graph:
    """Fold constants and views, do elementwise work before a broadcast, and compute each live value once."""
    rewriter = _Rewriter(graph.disabled)

    def inner(body: Graph) -> Graph:
        return simplify(body.replace(disabled=graph.disabled) if graph.disabled else body)

    renames: dict[Value, Value] = {}
    for node in remove_dead_code(graph).nodes:
        rewriter.node = node
        inputs = [renames.get(value, value) for value in node.inputs]
        renames.update(zip(node.outputs, rewriter.add(node.op, inputs, node.attrs_with(inner)), strict=True))
    outputs = [renames.get(value, value) for value in graph.outputs]
    return remove_dead_code(graph.replace(nodes=rewriter.seen.values(), outputs=outputs))


def remove_dead_code(graph: Graph) -> Graph:
    live, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if node.has_effect or not live.isdisjoint(node.outputs):
            kept.append(node)
            live.update(node.inputs)
    return graph.replace(nodes=reversed(kept))


class _Rewriter:
    """Builds the new nodes, trying every rule on each as it is added."""

    node: Node  # the original that is being replaced

    def __init__(self, disabled: frozenset[str]) -> None:
        self.rules = [rule for rule in _RULES if _PASS_OF.get(rule, "algebra") not in disabled]
        self.merges = "cse" not in disabled
        self.seen: dict[Hashable, Node] = {}
        self.makers: dict[Value, Node] = {}

    def add(self, op: Op, inputs: Sequence[Value], attrs: dict[str, Any]) -> tuple[Value, ...]:
        for rule in self.rules:
            if (simpler := rule(self, op, inputs, attrs)) is not None:
                return (simpler,)
        specs = op.unpacked(op.infer(*[value.spec for value in inputs], **attrs))
        outputs = tuple(Value(spec.on(like.spec.device), like.handler) for spec, like in zip(specs, self.node.outputs))  # noqa: B905
        node = Node(op, tuple(inputs), attrs, outputs, self.node.line)
        is_repeatable = op.checks is not None or not node.has_effect  # a check that passed once passes again
        node = self.seen.setdefault(node.key() if is_repeatable and self.merges else node, node)
        self.makers.update(dict.fromkeys(node.outputs, node))
        return node.outputs

    def apply(self, op: Op, *inputs: Value, **attrs: Any) -> Value:
        return self.add(op, inputs, attrs)[0]

    def cut(self, constant: Value, axis: int, size: dims.Dim) -> Value:
        """A constant with another size along one axis."""
        return self.apply(
            creation.full, **{**self.makers[constant].attrs, "shape": replaced(constant.shape, axis, size)}
        )

    def made_by(self, value: Value, op: Op) -> Node | None:
        node = self.makers.get(value)
        return node if node is not None and node.op is op else None

    def fill(self, value: Value) -> Any:
        """The number that fills `value`, or None."""
        node = self.made_by(value, creation.full)
        return node.attrs["fill"] if node and isinstance(node.attrs["fill"], int | float | complex) else None


def _fold_views(r: _Rewriter, op: Op, inputs: Sequence[Value], attrs: dict[str, Any]) -> Value | None:
    if op is arithmetic.stop_gradient:
        return inputs[0]
    if not op.is_view or not inputs:
        return None
    (x,) = inputs
    shape = op.infer(x.spec, **attrs).shape
    if source := r.made_by(x, creation.full):
        return r.apply(creation.full, **{**source.attrs, "shape": shape})
    if op in (views.reshape, views.broadcast):
        if shape == x.shape:
            return x
        if source := r.made_by(x, op):
            return r.apply(op, source.inputs[0], shape=shape)
    if op is views.transpose:
        if attrs["axes"] == tuple(range(x.ndim)):
            return x
        if source := r.made_by(x, op):
            return r.apply(op, source.inputs[0], axes=tuple(source.attrs["axes"][axis] for axis in attrs["axes"]))
    return None


def _fold_constants(r: _Rewriter, op: Op, inputs: Sequence[Value], attrs: dict[str, Any]) -> Value | None:
    if not op.is_elementwise:
        return None
    fills = [r.fill(value) for value in inputs]
    if None not in fills:
        spec = op.infer(*[value.spec for value in inputs], **attrs)
        with np.errstate(all="ignore"):
            result = op.kernel(*map(creation.scalar_array, fills, [value.dtype for value in inputs]), **attrs)
        return r.apply(creation.full, fill=np.asarray(result).item(), shape=spec.shape, dtype=spec.dtype)
    if op in (arithmetic.scale, arithmetic.unscale) and inputs[0].dtype.kind == "float":
        # With a tangent that is never zero, or a slope that keeps zeros as they are, nothing needs guarding.
        tangent, slope = (1 if f is None else creation.scalar_array(f, inputs[0].dtype).item() for f in fills)
        if (fills[0] is not None and tangent != 0) or (fills[1] is not None and 0 < slope < np.inf):
            return r.apply(arithmetic.multiply if op is arithmetic.scale else arithmetic.divide, *inputs)
    if op is arithmetic.multiply and 1 in fills and inputs[0].dtype.kind != "complex":
        return inputs[1 - fills.index(1)]
    return None


def _work_before_broadcasts(r: _Rewriter, op: Op, inputs: Sequence[Value], attrs: dict[str, Any]) -> Value | None:
    if not op.is_elementwise:
        return None
    shape = inputs[0].shape
    sources = [r.made_by(value, views.broadcast) or r.made_by(value, creation.full) for value in inputs]
    known = [source for source in sources if source is not None]
    if len(known) < len(inputs):
        return None
    shapes = [source.inputs[0].shape[::-1] for source in known if source.inputs]
    varying = [any(axis < len(each) and each[axis] != 1 for each in shapes) for axis in range(len(shape))][::-1]
    small: Shape = tuple(size if flag else 1 for size, flag in zip(shape, varying, strict=True))
    if small == shape or dims.product(shape) == 0:
        return None
    shrunk = [r.apply(source.op, *source.inputs, **{**source.attrs, "shape": small}) for source in known]
    return r.apply(views.broadcast, r.apply(op, *shrunk, **attrs), shape=shape)


def _work_before_transposes(r: _Rewriter, op: Op, inputs: Sequence[Value], attrs: dict[str, Any]) -> Value | None:
    """Operands that are all transposed alike are worked on as they lie, so that the next transpose can cancel."""
    if not op.is_elementwise:
        return None
    turns = [
        r.made_by(x, views.transpose)
        for x in inputs
        if not (r.made_by(x, views.broadcast) or r.made_by(x, creation.full))
    ]
    if not all(turn and not r.made_by(turn.inputs[0], views.broadcast) for turn in turns):
        return None
    match list({turn.attrs["axes"] for turn in turns if turn}):
        case [axes]:
            plain = [r.apply(views.transpose, value, axes=views.inverse_order(axes)) for value in inputs]
            return r.apply(views.transpose, r.apply(op, *plain, **attrs), axes=axes)
    return None


def _swap_transposed_product(r: _Rewriter, op: Op, inputs: Sequence[Value], attrs: dict[str, Any]) -> Value | None:
    """The transpose of a product whose first operand is transposed too, as in the gradient of `a @ b.mT`."""
    if op is not views.transpose or not (product := r.made_by(inputs[0], dot)):
        return None
    rank = inputs[0].ndim
    flip = (*range(rank - 2), rank - 1, rank - 2)
    first = r.made_by(product.inputs[0], op)
    if attrs["axes"][-1] != rank - 2 or first is None or first.attrs["axes"][-2] != rank - 1:
        return None
    swapped = r.apply(dot, *[r.apply(op, operand, axes=flip) for operand in product.inputs[::-1]])
    return r.apply(op, swapped, axes=tuple(flip[axis] for axis in attrs["axes"]))


def _pad_by_joining(r: _Rewriter, op: Op, inputs: Sequence[Value], attrs: dict[str, Any]) -> Value | None:
    """A slab placed in a constant is a concatenation, which the next rule can see into."""
    if op is not assembly.place or r.fill(inputs[0]) is None or set(attrs["steps"]) != {1}:
        return None
    whole, part = inputs
    match [axis for axis in range(whole.ndim) if whole.shape[axis] != part.shape[axis]]:
        case []:
            return part
        case [axis]:
            start = attrs["starts"][axis]
            before, after = (r.cut(whole, axis, size) for size in (start, whole.shape[axis] - start - part.shape[axis]))
            return r.apply(
                assembly.concat, *[x for x in (before, part, after) if x.shape[axis] != 0 or x is part], axis=axis
            )
    return None


def _add_slabs_apart(r: _Rewriter, op: Op, inputs: Sequence[Value], attrs: dict[str, Any]) -> Value | None:
    """The gradients of a tensor's slices are padded and added. Where they do not overlap, that is one concatenation."""
    joins = [join for value in inputs if (join := r.made_by(value, assembly.concat))]
    if op is not arithmetic.add or len(joins) != 2 or joins[0].attrs != joins[1].attrs:
        return None
    axis, pairs = joins[0].attrs["axis"], []
    left, right = (list(join.inputs[::-1]) for join in joins)
    while left and right:
        sizes = [side[-1].shape[axis] for side in (left, right)]
        if not all(isinstance(size, int) for size in sizes) or (r.fill(left[-1]), r.fill(right[-1])) == (None, None):
            return None
        pair = [left.pop(), right.pop()]
        for n, side in enumerate((left, right)):
            if sizes[n] > min(sizes):
                if r.fill(pair[n]) is None:
                    return None
                side.append(r.cut(pair[n], axis, sizes[n] - min(sizes)))
                pair[n] = r.cut(pair[n], axis, min(sizes))
        pairs.append(pair)
    return r.apply(assembly.concat, *[r.apply(op, *pair) for pair in pairs], axis=axis)


def _add_zero_once(r: _Rewriter, op: Op, inputs: Sequence[Value], attrs: dict[str, Any]) -> Value | None:
    """Adding zero turns -0.0 into 0.0, so it must stay; but doing it again changes nothing."""
    for zero, other in (inputs, inputs[::-1]) if op is arithmetic.add else ():
        if r.fill(zero) == 0 and (earlier := r.made_by(other, op)) and zero in earlier.inputs:
            return other
    return None


def _multiply_outer_products(r: _Rewriter, op: Op, inputs: Sequence[Value], attrs: dict[str, Any]) -> Value | None:
    """A product with one term to each sum is elementwise, and can be done where it is used."""
    if op is not dot or inputs[0].shape[-1] != 1 or inputs[0].dtype.kind == "complex":
        return None
    shape = (*inputs[0].shape[:-1], inputs[1].shape[-1])
    terms = r.apply(arithmetic.multiply, *[r.apply(views.broadcast, value, shape=shape) for value in inputs])
    return r.apply(arithmetic.add, terms, r.apply(creation.full, fill=0, shape=shape, dtype=terms.dtype))


_RULES = (
    _multiply_outer_products,
    _fold_views,
    _fold_constants,
    _work_before_broadcasts,
    _work_before_transposes,
    _swap_transposed_product,
    _pad_by_joining,
    _add_slabs_apart,
    _add_zero_once,
)
_PASS_OF = {_fold_constants: "fold", _fold_views: "views"}  # the other rules end only once views are folded
PASSES = ("fold", "algebra", "cse")
"""The names by which `Graph.disabled` turns parts of `simplify` off."""

"""Turns a function, with all that it reads, into a model."""

import copy
import gc
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from plait.array import tree
from plait.array.convert import as_tensor
from plait.array.tensor import Tensor
from plait.array.variable import Variable
from plait.base.errors import InvalidArgument, Unimplemented
from plait.core import context
from plait.core.spec import Spec
from plait.core.state import Cell
from plait.core.value import Value
from plait.formats.model import Model
from plait.formats.program import Program
from plait.transforms.function.arguments import Arguments, Interface
from plait.transforms.function.cache import Function
from plait.transforms.function.traced import Traced


def as_model(fn: Callable[..., Any], examples: Sequence[Any]) -> Model:
    """A model of `fn` for arguments like the examples, in which a spec may stand for a tensor."""
    if isinstance(fn, Model):
        if examples and len(examples) != len(fn.inputs):
            raise InvalidArgument(f"give an example for each of the model's inputs {list(fn.inputs)}, or for none")
        specs = [x if isinstance(x, Spec) else as_tensor(x)._value.spec.on(None) for x in examples]
        return fn.with_inputs(dict(zip(fn.inputs, specs, strict=True))) if examples else fn
    interface, bound = _interface_of(fn)
    leaves, structure = tree.flatten(tuple(examples) or interface.signature, tree.is_container)
    args = (*bound, *structure.unflatten(map(_stand_in, leaves)))
    try:
        inspect.signature(interface.fn).bind(*args)
    except TypeError as error:
        raise InvalidArgument(f"{error}; give an example or a pt.Spec for each argument of the function") from None
    reading = copy.copy(interface)
    reading.fn = lambda *given: tree.map(_as_result, interface.fn(*given))
    traced = Traced(Arguments(args, {}, reading))
    if traced.changed:
        raise Unimplemented("the function changes a tensor in place; return the new value, or use a pt.Variable")
    graph, handles, count = traced.graph, traced.take_handles(), len(traced.names)
    # A trace takes the tensors that it captured before its variables, and a program takes them after.
    inputs = graph.inputs[:count] + graph.inputs[len(traced.used) :] + graph.inputs[count : len(traced.used)]
    constants = [*traced.constants, *[handles[n]._value for n in traced.used[count:]]]
    program = Program(graph.replace(inputs=inputs, input_names=()), traced.cells, traced.written, constants)
    outputs = graph.output_names[: len(traced.result_leaves)]
    return Model.of_program(program, traced.names, outputs, _named(traced.cells, interface.fn, args))


def _interface_of(fn: Any) -> tuple[Interface, tuple[Any, ...]]:
    """Also the arguments that are given already: the instance, if it is a compiled method."""
    if tree.is_container(fn) and isinstance(inspect.getattr_static(fn, "__call__", None), Function):
        fn = fn.__call__
    if isinstance(fn, Function):
        return fn._interface, ()
    if isinstance(getattr(fn, "func", None), Function) and not fn.keywords:
        return fn.func._interface, fn.args
    return Interface(fn, None, None), ()


def _as_result(leaf: Any) -> Tensor:
    """A compiled function may give any object as it is, even a variable. A model gives only tensors."""
    if not isinstance(leaf, Tensor | np.ndarray):
        raise InvalidArgument(f"a model's results must be tensors, and one is of type {type(leaf).__name__}")
    return Tensor(as_tensor(leaf)._value)


def _stand_in(leaf: Any) -> Any:
    device = context.default_device()
    return Tensor(Value(leaf.on(device), device)) if isinstance(leaf, Spec) else leaf


def _named(cells: Sequence[Cell], fn: Any, args: Sequence[Any]) -> dict[str, Variable]:
    """Variables go by their paths, as in a checkpoint, from the module or the name by which `fn` knows them."""
    wanted, named = set(cells), {}
    for start, root in _roots(fn, args):
        with suppress(InvalidArgument):  # a global may be no tree, such as a list that holds itself
            leaves, structure = tree.flatten(root)
            for leaf, path in zip(leaves, structure.paths(), strict=True):
                name = ".".join(map(str, start + path))
                if isinstance(leaf, Variable) and leaf._cell in wanted and name and name not in named:
                    named[name] = leaf
                    wanted.remove(leaf._cell)
    # A trace sees only a variable's cell, which does not say whether it is trainable.
    others = {x._cell: x for x in gc.get_objects() if issubclass(type(x), Variable)} if wanted else {}
    names = (name for n in range(2 * len(cells)) if (name := f"variable.{n}") not in named)
    return named | {next(names): others[cell] for cell in cells if cell in wanted and cell in others}


def _roots(fn: Any, args: Sequence[Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    yield from (((), root) for root in (getattr(fn, "__self__", fn), *args))
    if inspect.isfunction(fn):
        with suppress(ValueError):  # a cell of its closure is empty
            found = inspect.getclosurevars(fn)
            yield from (((name,), root) for name, root in {**found.globals, **found.nonlocals}.items())

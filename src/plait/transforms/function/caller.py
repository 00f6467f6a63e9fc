"""Writes the one function that checks a trace's guards and calls its machine code."""

import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from plait.array.tensor import Tensor, blank_tensor
from plait.base.cache import Cache
from plait.base.codegen import Source, tuple_of
from plait.base.ownership import ALONE, references
from plait.compiler.lasting_code import lasting_code
from plait.core.graph import substitute_attr
from plait.core.scope import PLAIN, Scope, current, require_uncancelled
from plait.core.spec import Spec
from plait.core.value import Value, blank_value
from plait.transforms.function.arguments import OWNERS
from plait.transforms.function.traced import RENEWED, Traced, aliases_among
from plait.transforms.guards import snapshot_key

MISS = object()
_MISS = "return miss(leaves, kwargs)"


class Counts:
    __slots__ = ("hits", "misses")

    def __init__(self) -> None:
        self.hits = self.misses = 0


counts = Counts()


def write_caller(traced: Traced, leaves: Sequence[Any], active: Scope) -> Callable[..., Any]:
    """A function of a call's leaves, which gives `MISS` unless they and all else are as the trace needs."""
    device = traced.device
    source = Source(Tensor=Tensor, Value=Value, references=references, current=current)
    source.names |= {"device": device, "executable": traced.executable, "key": snapshot_key}
    source.names |= {"blank_tensor": blank_tensor, "blank_value": blank_value, "miss": _miss, "counts": counts}
    handles = _write_guards(source, traced, leaves, active)
    inputs = [f"v{n}" if traced.specs[n].device is device else f"device.receive(v{n})" for n in traced.used]
    for n, cell in enumerate(traced.cells):
        inputs.append(f"c{n}" if cell.spec.device is device else f"device.receive(c{n})")
    inputs += [source.name(device.receive(value)) for value in traced.constants]
    specs = _write_output_specs(source, traced)
    source.add("counts.hits += 1")
    if traced.changed:
        source.add(f"{source.name(traced.require_distinct)}({tuple_of(handles)})")
    outputs = [f"r{n}" for n in range(len(specs))]
    _write_call(source, traced, inputs, outputs, specs)
    count = sum(leaf is Tensor for leaf in traced.result_leaves)
    for n in range(count):
        source.add(f"value = blank_value(); value.spec = {specs[n]}; value.handler = device; value.payload = r{n}")
        if (home := traced.graph.outputs[n].spec.device) not in (None, device):
            source.add(f"value = {source.name(home)}.receive(value)")
        source.add(f"t{n} = blank_tensor(); t{n}._value = value")
    for n, position in enumerate(traced.changed, count + len(traced.written)):
        source.add(f"{handles[position]}._value = Value({specs[n]}, device, r{n})")
    tensors = iter(range(count))
    results = [f"t{next(tensors)}" if leaf is Tensor else source.name(leaf) for leaf in traced.result_leaves]
    for n, leaf in enumerate(traced.result_leaves):
        if isinstance(leaf, RENEWED):
            results[n] = f"{source.name(traced.renewed)}({results[n]}, {_arguments(traced)})"
    if traced.structure.is_leaf():
        source.add(f"return {results[0]}")
    else:
        source.add(f"return {source.name(traced.structure.unflatten)}({tuple_of(results)})")
    return source.build(["*leaves", "**kwargs"], lasting_code)


def _is_like(usual: Scope) -> bool:
    active = current()
    if active.cancellations:
        require_uncancelled()
        active = active._replace(cancellations=())
    return active == usual


def _miss(leaves: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return MISS


def _arguments(traced: Traced) -> str:
    return ", ".join(f"v{n}" for n in range(len(traced.positions)))


def _write_guards(source: Source, traced: Traced, leaves: Sequence[Any], active: Scope) -> list[str]:
    """Leaves the value of the nth handle in `vn`, and gives the handles' names."""
    names = [f"x{n}" for n in range(len(leaves))]
    usual = active._replace(cancellations=())
    scope = source.name(PLAIN if usual == PLAIN else usual)
    source.add(f"if kwargs or len(leaves) != {len(names)}: {_MISS}")
    source.add(f"if current() is not {scope} and not {source.name(_is_like)}({scope}): {_MISS}")
    source.add(f"{tuple_of(names)} = leaves")
    for n, leaf in enumerate(leaves):
        if n in traced.positions:
            source.add(f"if type(x{n}) is not Tensor: {_MISS}")
        elif isinstance(leaf, OWNERS):
            source.add(f"if x{n} is not {source.name(weakref.ref(leaf))}() or x{n} is None: {_MISS}")
        else:
            source.add(f"if key(x{n}) != {source.name(snapshot_key(leaf))}: {_MISS}")
    if traced.aliases:
        tensors = ", ".join(names[position] for position in traced.positions)
        source.add(f"if {source.name(aliases_among)}({tensors}) != {traced.aliases}: {_MISS}")
    captured = [f"y{n}" for n in range(len(traced.specs) - len(traced.positions))]
    if not traced.guard.is_trivial:
        source.add(f"captured = {source.name(traced.guard.check)}()", f"if captured is None: {_MISS}")
        source.add(*[f"{tuple_of(captured)} = captured"] * bool(captured))
    handles = [names[position] for position in traced.positions] + captured
    for n, (handle, spec) in enumerate(zip(handles, traced.specs, strict=True)):
        is_pattern = n < len(traced.positions) and leaves[traced.positions[n]]._value.spec is not spec
        tests = [f"v{n}.spec is not {source.name(spec)}"] * (spec.is_static or not is_pattern)
        tests += [f"v{n}.handler is not {source.name(spec.device)}"] * (n in traced.used)
        source.add(f"v{n} = {handle}._value", f"if {' or '.join(tests)}: {_MISS}")
    source.add(*[f"if v{a} is not v{b}: {_MISS}" for a, b in traced.twins])
    source.add(*[f"if v{n} is not {source.name(value)}: {_MISS}" for n, value in traced.pinned.items()])
    return handles


def _write_output_specs(source: Source, traced: Traced) -> list[str]:
    specs = tuple(value.spec.on(traced.device) for value in traced.graph.outputs)
    if traced.graph.is_static:
        return list(map(source.name, specs))
    known: Cache[tuple[Spec, ...], tuple[Spec, ...]] = Cache(256)

    def sized(*values: Value) -> tuple[Spec, ...]:
        key = tuple([value.spec for value in values])
        return known.get(key) or known.put(key, substitute_attr(specs, traced.bind(values)))

    source.add(f"specs = {source.name(sized)}({_arguments(traced)})")
    return [f"specs[{n}]" for n in range(len(specs))]


def _write_call(source: Source, traced: Traced, inputs: list[str], outputs: list[str], specs: list[str]) -> None:
    """Run the executable, holding the variables that it writes, and give those their new values."""
    cells = {cell: (f"c{n}", source.name(cell)) for n, cell in enumerate(traced.cells)}
    reads = [f"{value} = {name}.stored()" for cell, (value, name) in cells.items() if cell not in traced.written]
    arguments = tuple_of(inputs + [f"free{out}" for out in traced.reusable])
    if not traced.written:
        return source.add(*reads, f"{tuple_of(outputs)} = executable.run{arguments}")
    # Python may raise KeyboardInterrupt after any call, but not after it has run through an iterator. So iterators
    # take the locks, bring the results and release the locks, and no interrupt can leave one of those half done.
    source.names |= {"starmap": itertools.starmap, "compress": itertools.compress}
    call = f"[{tuple_of(outputs)}] = starmap(executable.run, [{arguments}])"
    # Reading a variable can wait for its lock, so every lock is taken in one order, before anything is read.
    locks = tuple(cell.lock for cell in sorted(cells, key=lambda cell: cell.order))
    kinds = set(map(type, locks))
    for name in ("acquire", "release"):
        source.names[name] = getattr(type(locks[0]), name) if len(kinds) == 1 else operator.methodcaller(name)
    source.names["locks"] = locks
    written = [(out, cell, *cells[cell]) for out, cell in zip(traced.reusable, traced.written, strict=True)]
    take, commit = [], []
    for out, cell, value, name in written:
        take += [f"if ({value} := {name}.value) is None: {value} = {name}.stored()", f"{name}.value = None"]
        take += [f"free{out} = references({value}) == {ALONE}"]
        new = f"Value({specs[out]}, device, r{out})"
        new = new if cell.spec.device is traced.device else f"{source.name(cell.spec.device)}.receive({new})"
        commit.append(f"if r{out} is not {value}.payload: {value} = {new}")
    source.add(" = ".join([*[value for _, _, value, _ in written], "None"]), "held = []")
    source.add("releases = map(release, compress(locks, held))", "try:")
    source.add("held += map(acquire, locks)", *reads, *take, "try:", indent=1)
    source.add(call, *commit, indent=2)
    source.add(
        "except BaseException as error:",
        f"    if '_results' in vars(error): {tuple_of(outputs)} = vars(error).pop('_results')",
        indent=1,
    )
    source.add(f"if {outputs[-1]!r} in locals():", *[f"    {line}" for line in commit], "raise", indent=2)
    source.add("finally:")
    source.add(*[f"if {value} is not None: {name}.value = {value}" for _, _, value, name in written], indent=1)
    source.add("[*releases]", indent=1)

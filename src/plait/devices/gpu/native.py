"""Calls compiled programs: finds memory for their results, and compiles again for each size that a symbol takes."""

from collections.abc import Callable, Mapping, Sequence
from itertools import starmap
from typing import TYPE_CHECKING, Any

from plait.base.cache import Cache
from plait.base.codegen import Source, tuple_of
from plait.base.ownership import ALONE, references
from plait.compiler.gpu.pipeline import TARGETS, Compiled
from plait.core.graph import Graph, substitute_attr
from plait.core.handler import Executable
from plait.core.spec import Spec
from plait.core.value import Value
from plait.devices.gpu.runner import Runner
from plait.devices.gpu.sharing import Borrowed
from plait.primitives.casts import bitcast, cast
from plait.primitives.views import reshape

if TYPE_CHECKING:
    from plait.devices.gpu.device import Gpu

MAX_SHAPES = 64


class Native(Executable):
    """A graph as kernels, made at the first call with each set of shapes."""

    device: "Gpu"

    def __init__(self, device: "Gpu", graph: Graph, reusable: Mapping[int, int], takes_payloads: bool = False) -> None:
        super().__init__(device, graph, reusable)
        self.takes_payloads = takes_payloads
        """If so, the graph is an eager op's, and `run` has the form that `Device.prepare` promises."""
        self.variants: Cache[tuple[Spec, ...], Callable[..., Any]] = Cache(MAX_SHAPES)

    def compile(self, specs: Sequence[Spec], target: str) -> tuple[Compiled, list[int]]:
        """For inputs of these specs: the program, and where each output is among its inputs and then its outputs."""
        graph = with_sizes(self.graph, specs)
        outputs, given = _holders(graph), set(graph.inputs)
        computed = [value for value in dict.fromkeys(outputs) if value not in given]
        numbers = {value: n for n, value in enumerate((*graph.inputs, *computed))}
        kept = set(outputs)
        reusable = {
            numbers[outputs[out]] - len(given): source
            for out, source in self.reusable.items()
            if outputs[out] not in given and graph.inputs[source] not in kept
        }
        return Compiled(graph.replace(outputs=computed), reusable, target), [numbers[value] for value in outputs]

    def run(self, *arguments: Any) -> Any:
        """The general path. For static shapes, the code that it makes takes this method's place."""
        values = self.graph.inputs if self.graph.is_static else arguments[: len(self.graph.inputs)]
        specs = tuple([value.spec for value in values])
        variant = self.variants.get(specs) or self.variants.put(specs, self.caller(specs))
        if self.graph.is_static:
            self.run = variant  # type: ignore[method-assign]
        [results] = starmap(variant, [arguments])  # unlike a call, this gives an interrupt no chance to lose them
        return results

    def caller(self, specs: Sequence[Spec] = ()) -> Callable[..., Any]:
        card = self.device.card
        compiled, chosen = self.compile(specs, card.target(TARGETS))
        program = compiled.program
        with card:
            runner = Runner(card, compiled, replays=not self.takes_payloads)
        source = Source(card=card, allocate=card.allocate, run=runner.run, runner=runner, references=references)
        source.names |= {"Borrowed": Borrowed, "lock": card.lock, "push": card.push, "pop": card.pop}
        names = parameters = [f"a{n}" for n in range(len(program.inputs))]
        if not self.takes_payloads:
            parameters = [*[f"v{n}" for n in range(len(names))], *[f"free{out}" for out in self.reusable]]
            source.add(*[f"a{n} = v{n}.payload" for n in range(len(names))])
        names = names + [f"r{n}" for n in range(len(program.outputs))]
        returned = names[chosen[0]] if self.takes_payloads and len(chosen) == 1 else tuple_of(names[n] for n in chosen)
        flags = {position: f"free{out}" for out, position in self.reusable.items()}
        positions = {buffer: n for n, buffer in enumerate(program.inputs)}
        lines = []
        for n, buffer in enumerate(program.outputs):
            new = f"allocate({buffer.nbytes})"
            if buffer.overwrites:
                old = f"a{(position := positions[buffer.overwrites])}"
                is_alone = f"references({old}) == {ALONE + 1} and type({old}) is not Borrowed"
                new = f"{old} if {flags[position]} and {is_alone} else {new}"
            lines.append(f"r{n} = {new}")
        if runner.is_one_piece:
            arena = f"card.arena({runner.arena_bytes})" if runner.arena_bytes else "0"
        else:  # other programs may run while the host has its turn
            arena, lines = "arena.ptr", [*lines, f"arena = allocate({runner.arena_bytes})"]
        lines.append(f"bases = [{''.join(f'{name}.ptr, ' for name in names)}{arena}, {runner.mailbox}]")
        call = ["run(bases, trips)", f"return {returned}"]
        lines = [  # `with card`, less the calls of Python functions, which are slow and can be interrupted
            "with lock:",
            "    if status := push(): card.refuse(status)",
            "    try:",
            *[f"        {line}" for line in lines + call * runner.is_one_piece],
            "    finally: pop()",
        ]
        lines += call * (not runner.is_one_piece)
        source.add("trips = {}")
        if runner.overwritten:
            source.add("try:", *[f"    {line}" for line in lines], "except BaseException as error:")
            source.add(f"if runner.has_overwritten(trips): error._results = {returned}", "raise", indent=1)
        else:
            source.add(*lines)
        return source.build(parameters)


def _holders(graph: Graph) -> list[Value]:
    """For each output, the first value with the same bytes: memory on a GPU has no shape, and can serve for both."""
    same: dict[Value, Value] = {}
    for node in graph.nodes:
        if node.op in (reshape, bitcast) or (node.op is cast and node.inputs[0].dtype is node.outputs[0].dtype):
            same[node.outputs[0]] = same.get(node.inputs[0], node.inputs[0])
    return [same.get(value, value) for value in graph.outputs]


def with_sizes(graph: Graph, specs: Sequence[Spec]) -> Graph:
    """The graph for inputs of these specs, with no symbol left."""
    sizes = graph.bind(specs)
    graph.require_sizes(sizes)
    return substitute_attr(graph, sizes) if sizes else graph

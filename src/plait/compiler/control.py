"""Lowers branches and loops.

`cond(flag, *operands, branches=(if_false, if_true))`; `while_loop(*carries, *constants, body)`, which goes on while
its first carry is true; `scan(*carries, *sequences, *constants, body, carries, sequences, length, reverse)`. Each inner
graph takes the op's inputs in the same order, less the flag of `cond`, and with one item of each sequence.
`custom_vjp` runs its `primal` graph in place.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from plait.base import dims
from plait.base.dims import Dim, Symbol
from plait.compiler.lazy import Lazy
from plait.compiler.order import hoist_invariants, overwrite_inputs
from plait.compiler.program import Branch, Buffer, Loop
from plait.core.graph import Node
from plait.core.value import Value

if TYPE_CHECKING:
    from plait.compiler.lower import Block


def _part(block: "Block", like: Buffer, home: tuple[Buffer, Dim] | None = None) -> Buffer:
    """A buffer that no block may claim."""
    return Buffer(f"b{next(block.numbers)}", like.size, like.dtype, home)


def _reading(buffers: Sequence[Buffer], like: Sequence[Lazy | Value]) -> list[Lazy]:
    return [Lazy.loading(buffer, value.shape) for buffer, value in zip(buffers, like, strict=True)]


def _in_memory(block: "Block", sources: Sequence[Lazy]) -> tuple[list[Buffer], list[Lazy]]:
    buffers = [block.store(source) for source in sources]
    return buffers, _reading(buffers, sources)


def _lower_cond(block: "Block", node: Node, sources: list[Lazy]) -> list[Lazy]:
    buffers, (_, *operands) = _in_memory(block, sources)
    results = [block.new_buffer(value.spec.size, value.dtype) for value in node.outputs]
    arms = []
    for graph in node.attrs["branches"]:
        arm = block.inner()
        for value, result in zip(arm.run(graph, operands), results, strict=True):
            arm.claim(value).home = (result, 0)
        arms.append(arm.steps)
    block.steps.append(Branch(tuple(arms), tuple(buffers), tuple(results), buffers[0]))
    return _reading(results, node.outputs)


class _Carries:
    """The values that a loop passes from trip to trip.

    Each has room for two copies, and the trip's number says which is read and which is written. Where the new
    value can be written over the old, one copy serves.
    """

    def __init__(self, block: "Block", initial: Sequence[Lazy]) -> None:
        self.block, self.initial, self.body = block, initial, block.inner()
        self.counter = Symbol(f"trip {next(block.numbers)}")  # with a space, which no user's symbol has
        self.first = [block.claim(value, fresh=True) for value in initial]  # the loop overwrites them
        self.current = [_part(block, buffer) for buffer in self.first]

    def read(self, buffers: Sequence[Buffer]) -> list[Lazy]:
        return _reading(buffers, self.initial)

    def close(
        self, updated: Sequence[Lazy], operands: Sequence[Buffer], stacks: Sequence[Buffer], count: Dim | None
    ) -> list[Lazy]:
        """Add the loop, whose flag is the first carry if it has no `count`, and give the carries' final values."""
        following = [self.body.claim(value) for value in updated]
        pairs = list(zip(following, self.current, strict=True))
        steps = overwrite_inputs(self.body.steps, pairs, self.body.new_buffer, after_checks=False)
        final, trip = [], self.counter.dim
        for first, current, new in zip(self.first, self.current, following, strict=True):
            gap = 0 if new.overwrites else dims.ceil_divide(first.size, 64) * 64
            room = Buffer(f"{current}s", first.size + gap, first.dtype)
            first.home, current.home, new.home = (room, 0), (room, trip % 2 * gap), (room, (trip + 1) % 2 * gap)
            final.append(_part(self.block, first, current.home))
        flag = self.current[0] if count is None else None
        loop = Loop((steps,), (*self.first, *operands), (*final, *stacks), flag, self.counter, count)
        self.block.steps += hoist_invariants(loop)
        return self.read(final)


def _lower_while(block: "Block", node: Node, sources: list[Lazy]) -> list[Lazy]:
    count = len(node.outputs)
    buffers, constants = _in_memory(block, sources[count:])
    carries = _Carries(block, sources[:count])
    updated = carries.body.run(node.attrs["body"], [*carries.read(carries.current), *constants])
    return carries.close(updated, buffers, (), None)


def _lower_scan(block: "Block", node: Node, sources: list[Lazy]) -> list[Lazy]:
    count, sequences, length = node.attrs["carries"], node.attrs["sequences"], node.attrs["length"]
    if length == 0:  # the body would read items that are not there
        empty = [Buffer("nothing", 0, value.dtype) for value in node.outputs]
        return [*sources[:count], *_reading(empty, node.outputs)[count:]]
    buffers, operands = _in_memory(block, sources[count:])
    carries = _Carries(block, sources[:count])
    position = length - 1 - carries.counter.dim if node.attrs["reverse"] else carries.counter.dim
    for n, (whole, value) in enumerate(zip(buffers[:sequences], operands, strict=False)):
        size = dims.product(value.shape[1:])
        item = Buffer(f"{whole}[{position}]", size, whole.dtype, (whole, position * size))
        operands[n] = Lazy.loading(item, value.shape[1:])
    results = carries.body.run(node.attrs["body"], [*carries.read(carries.current), *operands])
    stacks, stacked = [], []
    for result, out in zip(results[count:], node.outputs[count:], strict=True):
        stacks.append(block.new_buffer(out.spec.size, out.dtype))
        item = carries.body.claim(result)
        item.home = (stacks[-1], position * item.size)
        stacked.append(Lazy.loading(stacks[-1], out.shape))
    return [*carries.close(results[:count], buffers, stacks, length), *stacked]


LOWERINGS: dict[str, Callable[["Block", Node, list[Lazy]], list[Lazy]]] = {
    "cond": _lower_cond,
    "while_loop": _lower_while,
    "scan": _lower_scan,
    "custom_vjp": lambda block, node, sources: block.run(node.attrs["primal"], sources),
}

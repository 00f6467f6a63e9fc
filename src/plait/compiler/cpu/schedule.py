"""Chooses how each stage runs: in register tiles if it is a matrix product that suits them, else as plain loops."""

import itertools
from collections.abc import Iterator
from functools import partial

from plait.compiler import contraction
from plait.compiler.axes import normalize
from plait.compiler.cpu.loops.schedule import add_loops
from plait.compiler.cpu.plan import Plan
from plait.compiler.cpu.products.schedule import Sizes, add_product
from plait.compiler.cpu.target import Target
from plait.compiler.order import hoist_invariants
from plait.compiler.program import Loop, Stage, Step


def schedule(steps: list[Step], target: Target) -> list[Step]:
    return _block(target, itertools.count(), None, steps)


def _block(target: Target, numbers: Iterator[int], owner: Step | None, steps: list[Step]) -> list[Step]:
    invariant = set(owner.operands) if isinstance(owner, Loop) else set()
    plan = Plan(target, numbers, invariant, may_fuse=owner is not None or len(steps) > 2)
    for step in steps:
        if not isinstance(step, Stage):
            plan.steps += hoist_invariants(step.with_blocks(partial(_block, target, numbers, step)))
        elif (parts := contraction.match(step)) and (sizes := Sizes(parts, target)).suit_register_tiles(plan):
            add_product(plan, step, parts, sizes)
        else:
            add_loops(plan, normalize(step))
    return plan.steps

"""Runs a list of launches: one by one, or as a CUDA graph in which those that share no memory run side by side."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from ctypes import c_uint64, c_void_p
from typing import NamedTuple

from plait.base.codegen import Source
from plait.base.errors import Internal
from plait.devices.gpu import driver
from plait.devices.gpu.card import Card
from plait.devices.gpu.launches import Launch


class Call(NamedTuple):
    launch: Launch
    places: Sequence[tuple[int, int]]
    """For each address: which of the bases that are given at each run, and how many bytes past it."""
    reads: Iterable[Hashable]
    writes: Iterable[Hashable]
    """Names of pieces of memory, such that two pieces with different names never overlap."""

    def addresses(self, bases: Sequence[int]) -> list[int]:
        return [bases[base] + offset for base, offset in self.places]


def one_by_one(calls: Sequence[Call]) -> Callable[..., None]:
    source = Source()
    for call in calls:
        addresses = [f"bases[{base}]" + f" + {offset}" * bool(offset) for base, offset in call.places]
        source.add(f"{source.name(call.launch.run)}({', '.join(addresses)})")
    return source.build(["bases", "trips"])


class Replay:
    """The graph is built at the first run. After that, only the nodes whose addresses have changed are touched."""

    def __init__(self, card: Card, calls: Sequence[Call]) -> None:
        self.card, self.calls = card, calls
        self.bases: Sequence[int] = ()
        self.nodes: list[c_void_p] = []
        self.executable = c_void_p()
        self.users: dict[int, set[int]] = defaultdict(set)
        for number, call in enumerate(calls):
            for base, _ in call.places:
                self.users[base].add(number)

    def __call__(self, bases: Sequence[int], trips: object, statuses: list[int] | None = None) -> None:
        """The launch's status is added to `statuses` in a way that no interrupt can come between the two."""
        if bases != self.bases:
            old, self.bases = self.bases, [-1] * len(bases)  # so that an interrupt leaves every node to be moved
            if not self.nodes or not self._move(old, bases):
                self._build(bases)
            self.bases = bases
        statuses = [] if statuses is None else statuses
        statuses.extend(map(driver.cuda().cuGraphLaunch, [self.executable], [None]))
        if statuses[-1]:
            driver.fail(statuses[-1])

    def _move(self, old: Sequence[int], bases: Sequence[int]) -> bool:
        """False if the driver refuses, as it may where cuBLAS takes another course for the new addresses."""
        try:
            for n in set().union(*[users for base, users in self.users.items() if bases[base] != old[base]]):
                self.calls[n].launch.move(self.executable, self.nodes[n], *self.calls[n].addresses(bases))
        except Internal:
            return False
        return True

    def _build(self, bases: Sequence[int]) -> None:
        graph = self.card.own("cuGraphDestroy", driver.create("cuGraphCreate", 0))
        nodes: list[c_void_p] = []
        for call, earlier in zip(self.calls, _direct_dependencies(self.calls), strict=True):
            after = (c_void_p * len(earlier))(*[nodes[n] for n in earlier])
            nodes.append(call.launch.add(graph, after, *call.addresses(bases)))
        executable = self.card.own(
            "cuGraphExecDestroy", driver.create("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        )
        self.graph, self.executable, self.nodes = graph, executable, nodes  # the nodes belong to the graph


def _direct_dependencies(calls: Sequence[Call]) -> list[list[int]]:
    """For each call, the earlier ones that it must wait for, less those that another of them waits for already."""
    writer: dict[Hashable, list[int]] = defaultdict(list)
    readers: dict[Hashable, list[int]] = defaultdict(list)
    ancestors: list[int] = []  # as sets of bits
    result: list[list[int]] = []
    for number, call in enumerate(calls):
        earlier = {n for piece in (*call.reads, *call.writes) for n in writer[piece]}
        earlier.update(n for piece in call.writes for n in readers[piece])
        covered, direct = 0, []
        for n in sorted(earlier, reverse=True):
            if not covered >> n & 1:
                covered |= ancestors[n] | 1 << n
                direct.append(n)
        ancestors.append(covered)
        result.append(direct)
        for piece in call.reads:
            readers[piece].append(number)
        for piece in call.writes:
            writer[piece], readers[piece] = [number], []
    return result

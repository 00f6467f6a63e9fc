"""One member's side of the collectives among workers, each of which is connected to every other."""

import functools
import itertools
import os
import zlib
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from time import monotonic
from typing import TYPE_CHECKING

import numpy as np

from plait.base import dtypes
from plait.base.errors import DeadlineExceeded, InvalidArgument, Unavailable
from plait.cluster.net import channel, ring
from plait.cluster.net import messages as m
from plait.cluster.net.channel import Channel
from plait.cluster.worker.connection import wait_until
from plait.cluster.worker.program import Program
from plait.core import scope
from plait.core.graph import Graph
from plait.core.handler import Attrs, Device, Values
from plait.core.spec import Spec
from plait.core.trace import trace
from plait.core.value import Value
from plait.devices.cpu import buffers
from plait.devices.cpu.reference import quiet
from plait.parallel.share import Share
from plait.primitives.collectives import collective

if TYPE_CHECKING:
    from plait.cluster.worker.session import Session

SCATTER_BYTES = 1 << 17
"""From this size, a sum's second round of messages costs less than sending everything to everyone."""
_NAP_SECONDS, _SPIN_SECONDS = 0.05, 1e-4

Arrays = Sequence[np.ndarray]


class Group(Share):
    fuses = False

    def __init__(self, session: "Session", request: m.Join) -> None:
        if request.rank >= len(request.members):
            raise InvalidArgument(f"there is no member {request.rank} among {len(request.members)}")
        super().__init__(request.rank, len(request.members), lambda parts: [parts])
        self._session, self._key, self._members = session, request.key, request.members
        self._channels: dict[int, Channel] = {}
        self._is_closed = False

    def call(self, program: Program, values: list[Value]) -> list[Value]:
        program.result_specs(values)
        if self._is_closed:
            raise Unavailable("an earlier collective of this group failed")
        if len(self._channels) < self.size - 1:
            self._connect()
        return list(self.run(self._session.device, program.graph, values))

    def close(self) -> None:
        self._is_closed, connection = True, self._session.connection
        connection.peers = [each for each in connection.peers if each not in self._channels.values()]
        for each in self._channels.values():
            each.close()
        self._channels.clear()

    def _connect(self) -> None:
        session = self._session
        for rank, peer in enumerate(self._members):
            if rank < self.rank:
                self._channels[rank] = session.dial(peer).release()
                self._channels[rank].post([m.Attach(peer.secret, self._key, self.rank)])
                self._channels[rank].push()
            elif rank > self.rank:
                with session.changed:
                    has_come = functools.partial(session.arrivals.__contains__, (self._key, rank))
                    if not wait_until(session.changed, has_come, m.COLLECTIVE_SECONDS):
                        raise DeadlineExceeded(f"{peer.name} did not join within {m.COLLECTIVE_SECONDS:g} s")
                    self._channels[rank] = session.arrivals.pop((self._key, rank))
            if rank != self.rank:
                session.connection.peers = [*session.connection.peers, self._channels[rank]]

    def collective(self, device: Device, inputs: Sequence[Value], attrs: Attrs) -> Values:
        if attrs["size"] not in (0, self.size) or attrs["root"] >= self.size:
            raise InvalidArgument(f"the collective {dict(attrs)} does not suit {self.size} members")
        label, arrays = (
            _label(tuple([value.spec for value in inputs]), *attrs.items()),
            list(map(device.to_numpy, inputs)),
        )
        is_sum = attrs["kind"] in ("sum", "mean")
        if is_sum and self.size == 2 and all(x.dtype.kind in dtypes.REAL and not x.dtype.is_half for x in inputs):
            totals = self._summed_in_pair(arrays, attrs["kind"] == "mean", label)
            return tuple(map(device.from_numpy, totals))
        if is_sum and sum(array.nbytes for array in arrays) >= SCATTER_BYTES:
            return tuple(map(device.from_numpy, self._summed(arrays, attrs, label)))
        if attrs["kind"] == "broadcast":
            sent = arrays if self.rank == attrs["root"] else []
            return self._combined_here([self._swap([sent] * self.size, label)[attrs["root"]]] * self.size, attrs)
        return self._combined_here(self._swap([arrays] * self.size, label), attrs)

    def _summed_in_pair(self, arrays: Arrays, is_mean: bool, label: int) -> Arrays:
        """Two members swap their parts whole, which is the least that they could send, and add as the bytes come."""
        other, silenced = 1 - self.rank, quiet()
        inward, chunks = self._channels[other].inward, deque[np.ndarray]()
        is_streamed = [inward is not None and array.nbytes >= ring.LEAST_BYTES for array in arrays]
        for array in itertools.compress(arrays, is_streamed):
            flat, step = array.reshape(-1), ring.SLOT_BYTES // array.itemsize
            chunks += [flat[start : start + step] for start in range(0, flat.size, step)]

        def add(own: np.ndarray, theirs: np.ndarray, total: np.ndarray) -> None:
            first, second = (own, theirs) if other else (theirs, own)
            silenced.run(np.add, first, second, out=total)
            if is_mean:
                silenced.run(np.multiply, total, 0.5, out=total)

        def take(place: memoryview, slot: memoryview) -> None:
            if not chunks or (own := chunks.popleft()).nbytes != len(slot):
                raise self._unlike(other)
            add(own, np.frombuffer(slot, own.dtype), np.frombuffer(place, own.dtype))

        with inward.taking(take) if inward else nullcontext():
            totals = self._swap([arrays] * 2, label)[other]
        for array, total, is_done in zip(arrays, totals, is_streamed, strict=True):
            if not is_done:
                add(array, total, total)
        return totals

    def _summed(self, arrays: Arrays, attrs: Attrs, label: int) -> list[np.ndarray]:
        """Each member sums one slice of everything and then shares it, so it sends less than twice what it has."""
        kinds = list(dict.fromkeys(array.dtype for array in arrays))
        flats = [_joined([array.reshape(-1) for array in arrays if array.dtype == kind]) for kind in kinds]
        slices = list(zip(*[np.array_split(flat, self.size) for flat in flats], strict=True))
        own = list(map(self._session.device.to_numpy, self._combined_here(self._swap(slices, label), attrs)))
        sums = dict(zip(kinds, map(_joined, zip(*self._swap([own] * self.size, label), strict=True)), strict=True))
        results = []
        for array in arrays:
            part, sums[array.dtype] = np.split(sums[array.dtype], [array.size])
            results.append(part.reshape(array.shape))
        return results

    def _combined_here(self, everyone: Sequence[Arrays], attrs: Attrs) -> Values:
        """With the code that members in one process use, and so with their bits."""
        device = self._session.device
        parts = [list(map(device.from_numpy, arrays)) for arrays in everyone]
        graph = _graph_of(tuple([value.spec for value in parts[self.rank]]), *attrs.items())
        return Share(self.rank, self.size, lambda own: parts).run(device, graph, parts[self.rank])

    def _swap(self, outgoing: Sequence[Arrays], label: int) -> list[Arrays]:
        """Give each member its arrays, in one frame, and take that member's for this one."""
        incoming, started = list(outgoing), monotonic()
        for rank, each in self._channels.items():
            each.post([m.Parts(label, list(outgoing[rank]))])
        sending, awaited = dict(self._channels), dict(self._channels)
        while True:
            for rank, each in (sending | awaited).items():
                try:
                    if rank in sending and each.push():
                        del sending[rank]
                    batch = each.receive() if rank in awaited else None
                    if rank in sending and rank not in awaited:
                        _require_present(each)
                except Unavailable as error:
                    raise Unavailable(f"{self._members[rank].name} has left the collective: {error}") from None
                if batch is not None:
                    incoming[rank] = self._parts_in(batch, rank, label)
                    del awaited[rank]
            if not sending and not awaited:
                return incoming
            self._require_progress(sending | awaited, started)
            if monotonic() - max([started, *[each.heard for each in (sending | awaited).values()]]) < _SPIN_SECONDS:
                os.sched_yield()  # members are seldom far apart, and waking up would take longer than this
            else:
                channel.wait(awaited.values(), _NAP_SECONDS, writing=sending.values())

    def _parts_in(self, batch: list[m.Message], rank: int, label: int) -> Arrays:
        match batch:
            case [m.Parts() as parts] if parts.label == label:
                return parts.arrays
        raise self._unlike(rank)

    def _unlike(self, rank: int) -> InvalidArgument:
        return InvalidArgument(f"the members' parts must be alike, but those of {self._members[rank].name} differ")

    def _require_progress(self, pending: Mapping[int, Channel], started: float) -> None:
        scope.require_uncancelled()
        now, silence = monotonic(), self._session.connection.silence
        for rank, each in pending.items():
            if now - max(each.heard, started) > silence:
                raise DeadlineExceeded(f"{self._members[rank].name} has been silent in a collective for {silence:g} s")
            if now - started > m.COLLECTIVE_SECONDS:
                raise DeadlineExceeded(
                    f"{self._members[rank].name} is {m.COLLECTIVE_SECONDS:g} s late for a collective"
                )


def _require_present(peer: Channel) -> None:
    if peer.is_hung_up():
        raise Unavailable("the connection is closed")


def _joined(arrays: Arrays) -> np.ndarray:
    if len(arrays) == 1:
        return arrays[0]
    size, dtype = sum(array.size for array in arrays), arrays[0].dtype
    return np.concatenate(arrays, out=buffers.allocate(size, dtype, size * dtype.itemsize))


@functools.lru_cache(256)
def _label(specs: tuple[Spec, ...], *attrs: tuple[str, object]) -> int:
    return zlib.crc32(repr((specs, sorted(attrs))).encode())


@functools.lru_cache(256)
def _graph_of(specs: tuple[Spec, ...], *attrs: tuple[str, object]) -> Graph:
    with scope.changed(device=None):
        return trace(functools.partial(collective, **dict(attrs)), specs, records_lines=False)[0]

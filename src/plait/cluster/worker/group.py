"""One member's side of the collectives among workers, each of which is connected to every other."""

import functools
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from plait.base import dtypes
from plait.base.cache import Cache
from plait.base.errors import InvalidArgument
from plait.cluster.net import messages as m
from plait.cluster.net import ring
from plait.cluster.worker.local_sum import LocalSum, add_up
from plait.cluster.worker.mesh import Arrays, Mesh
from plait.cluster.worker.program import Program
from plait.core.handler import Attrs, Device, Values
from plait.core.op_graphs import OpGraphs
from plait.core.spec import Spec
from plait.core.value import Value
from plait.devices.cpu import buffers
from plait.devices.cpu.reference import quiet
from plait.parallel.share import Share
from plait.primitives.collectives import collective

if TYPE_CHECKING:
    from plait.cluster.worker.session import Session

SCATTER_BYTES = 1 << 17
"""From this size, a sum's second round of messages costs less than sending everything to everyone."""

_ADDED_AS_THEY_ARE = {dtype for dtype in dtypes.BY_NAME.values() if dtype.kind in dtypes.REAL and not dtype.is_half}


class Group(Share):
    fuses = False

    def __init__(self, session: "Session", request: m.Join) -> None:
        if request.rank >= len(request.members):
            raise InvalidArgument(f"there is no member {request.rank} among {len(request.members)}")
        super().__init__(request.rank, len(request.members), lambda parts: [parts])
        self._device, self._mesh = session.device, Mesh(session, request)
        self._op_graphs = OpGraphs(session.device, 256)
        self._local_sums: Cache[tuple[Spec, ...], LocalSum] = Cache(256)
        is_local = all(peer.address.startswith("unix:") for peer in request.members)
        self._is_local = is_local and ring.IS_SUPPORTED and self.size > 1

    def call(self, program: Program, values: list[Value]) -> Values:
        program.result_specs(values)
        self._mesh.connect()
        if (node := program.only_node) and node.op is collective:
            return self.collective(self._device, values, node.attrs)
        return self.run(self._device, program.graph, values)

    def close(self) -> None:
        self._mesh.close()
        self._local_sums.clear()

    def collective(self, device: Device, inputs: Sequence[Value], attrs: Attrs) -> Values:
        kind, root, size = attrs["kind"], attrs["root"], self.size
        if attrs["size"] not in (0, size) or root >= size:
            raise InvalidArgument(f"the collective {dict(attrs)} does not suit {size} members")
        specs, arrays = tuple([value.spec for value in inputs]), list(map(device.to_numpy, inputs))
        label, is_plain, is_large = _described(kind, root, *specs)
        if kind in ("sum", "mean"):
            if is_plain and is_large and self._is_local:
                return tuple(map(device.from_numpy, self._local_sum(specs)(arrays, kind == "mean", label)))
            if is_plain and size == 2:
                return tuple(map(device.from_numpy, self._summed_in_pair(arrays, kind == "mean", label)))
            if is_large:
                return tuple(map(device.from_numpy, self._summed(arrays, attrs, label)))
        if kind == "broadcast":
            offered = [arrays if rank == root else [] for rank in range(size)]
            return tuple(map(device.from_numpy, self._mesh.swap([offered[self.rank]] * size, offered, label)[root]))
        return self._combined_here(self._mesh.swap([arrays] * size, [arrays] * size, label), attrs)

    def _summed_in_pair(self, arrays: Arrays, is_mean: bool, label: int) -> Arrays:
        """Two members swap their parts whole, which is the least that they could send."""
        parts = self._mesh.swap((arrays, arrays), (arrays, arrays), label)
        for first, second, total in zip(*parts, totals := parts[1 - self.rank], strict=True):
            quiet().run(add_up, (first, second), total, is_mean)
        return totals

    def _local_sum(self, specs: tuple[Spec, ...]) -> LocalSum:
        return self._local_sums.get(specs) or self._local_sums.put(specs, LocalSum(self._mesh, self.rank, specs))

    def _summed(self, arrays: Arrays, attrs: Attrs, label: int) -> list[np.ndarray]:
        """Each member sums one slice of everything and then shares it, so it sends less than twice what it has."""
        kinds, swap = list(dict.fromkeys(array.dtype for array in arrays)), self._mesh.swap
        flats = [_joined([array.reshape(-1) for array in arrays if array.dtype == kind]) for kind in kinds]
        slices = list(zip(*[np.array_split(flat, self.size) for flat in flats], strict=True))
        total = self._combined_here(swap(slices, [slices[self.rank]] * self.size, label), attrs)
        totals = swap([list(map(self._device.to_numpy, total))] * self.size, slices, label)
        sums = dict(zip(kinds, map(_joined, zip(*totals, strict=True)), strict=True))
        results = []
        for array in arrays:
            part, sums[array.dtype] = np.split(sums[array.dtype], [array.size])
            results.append(part.reshape(array.shape))
        return results

    def _combined_here(self, everyone: Sequence[Arrays], attrs: Attrs) -> Values:
        """With the code that members in one process use, and so with their bits."""
        device = self._device
        parts = [list(map(device.from_numpy, arrays)) for arrays in everyone]
        graph = self._op_graphs.get(collective, [value.spec for value in parts[self.rank]], attrs)
        return Share(self.rank, self.size, lambda own: parts).run(device, graph, parts[self.rank])


def _joined(arrays: Arrays) -> np.ndarray:
    if len(arrays) == 1:
        return arrays[0]
    size, dtype = sum(array.size for array in arrays), arrays[0].dtype
    return np.concatenate(arrays, out=buffers.allocate(size, dtype, size * dtype.itemsize))


@functools.lru_cache(256)
def _described(kind: str, root: int, *specs: Spec) -> tuple[int, bool, bool]:
    """The label that its members share, whether NumPy adds its parts as our kernels do, and whether they are large."""
    is_plain = all(spec.dtype in _ADDED_AS_THEY_ARE for spec in specs)
    is_large = sum(int(spec.size) * spec.dtype.itemsize for spec in specs) >= SCATTER_BYTES
    return zlib.crc32(repr((kind, root, specs)).encode()), is_plain, is_large

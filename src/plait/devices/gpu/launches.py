"""The things that are queued on a GPU. Each can run by itself, or be a node of a graph whose addresses can change."""

import os
import struct
from collections.abc import Sequence
from ctypes import addressof, byref, c_double, c_float, c_int64, c_size_t, c_void_p
from functools import partial
from typing import Any

from plait.base import dtypes
from plait.base.cache import Cache
from plait.compiler.gpu.kernels import Kernel
from plait.compiler.gpu.products import Matrix, Product
from plait.devices.gpu import driver
from plait.devices.gpu.card import Card

_DATA_TYPES = {dtypes.float32: 0, dtypes.float64: 1, dtypes.float16: 2, dtypes.bfloat16: 14}
_FLOAT32, _FLOAT64, _TF32 = 68, 70, 77  # cuBLAS's compute types
_ANY_ALGORITHM = -1


class Launch:
    """`addresses` are those of the step's `parameters`."""

    def run(self, *addresses: int) -> None:
        raise NotImplementedError

    def add(self, graph: c_void_p, after: Any, *addresses: int) -> c_void_p:
        """Make it a node that follows the nodes in the array `after`."""
        raise NotImplementedError

    def move(self, executable: c_void_p, node: c_void_p, *addresses: int) -> None:
        """Change the addresses that later launches of the graph use."""


class KernelLaunch(Launch):
    def __init__(self, kernel: Kernel, module: c_void_p | None, name: str) -> None:
        self._module, function = module, driver.create("cuModuleGetFunction", module, name.encode())
        count, layout = len(kernel.writes + kernel.reads), kernel.layout
        self._values = (c_void_p * count)()
        self._table = (c_void_p * count)(*[addressof(self._values) + 8 * n for n in range(count)])
        self._fill = partial(struct.Struct(f"{count}Q").pack_into, self._values, 0)
        sizes = (layout.blocks, 1, 1), (layout.threads, 1, 1)
        self._config, self._node = driver.LaunchConfig(*sizes), driver.KernelNode(function, *sizes)
        self._node.parameters = addressof(self._table)
        self._launch = partial(driver.cuda().cuLaunchKernelEx, byref(self._config), function, self._table, None)
        if len(kernel.stages) == 1 and kernel.stages[0].is_identity:
            self._fill = partial(_fill_copy, self._fill, layout.blocks, self._config, self._node)

    def run(self, *addresses: int) -> None:
        self._fill(*addresses)
        if status := self._launch():
            driver.fail(status)

    def add(self, graph: c_void_p, after: Any, *addresses: int) -> c_void_p:
        self._fill(*addresses)
        return driver.create("cuGraphAddKernelNode_v2", graph, after, c_size_t(len(after)), byref(self._node))

    def move(self, executable: c_void_p, node: c_void_p, *addresses: int) -> None:
        self._fill(*addresses)
        driver.call("cuGraphExecKernelNodeSetParams_v2", executable, node, byref(self._node))


def _fill_copy(fill: Any, blocks: int, config: Any, node: Any, *addresses: int) -> None:
    """A copy onto itself, with which an update in place begins, need not run more than one block."""
    config.grid[0] = node.grid[0] = 1 if addresses[0] == addresses[1] else blocks
    fill(*addresses)


class ProductLaunch(Launch):
    """cuBLAS stores matrices by columns, so it is asked for the transpose: `b.mT @ a.mT`."""

    def __init__(self, card: Card, product: Product) -> None:
        self._card, self._cublas = card, card.cublas  # now, since finding its memory during a call may free the arena
        self._pointers = out, a, b = c_void_p(), c_void_p(), c_void_p()
        dtype, is_batched = product.a.buffer.dtype, product.batch > 1
        number = c_double if dtype is dtypes.float64 else c_float
        allows_tf32 = dtype is dtypes.float32 and os.environ.get("PLAIT_TF32") == "1"
        compute = _FLOAT64 if dtype is dtypes.float64 else _TF32 if allows_tf32 else _FLOAT32

        def described(matrix: Matrix, pointer: c_void_p) -> list[Any]:
            return [
                pointer,
                _DATA_TYPES[matrix.buffer.dtype],
                matrix.leading,
                *[c_int64(matrix.batch_stride)] * is_batched,
            ]

        self._name = "cublasGemmStridedBatchedEx" if is_batched else "cublasGemmEx"
        self._arguments = (
            *[int(product.b.is_transposed), int(product.a.is_transposed), product.n, product.m, product.k],
            *[byref(number(1)), *described(product.b, b), *described(product.a, a)],
            *[byref(number(0)), *described(product.out, out), *[product.batch] * is_batched, compute, _ANY_ALGORITHM],
        )
        self._recordings: Cache[Sequence[int], c_void_p] = Cache(64)

    def _call(self, addresses: Sequence[int], handle: c_void_p) -> None:
        out, a, b = self._pointers
        out.value, a.value, b.value = addresses
        driver.call_cublas(self._name, handle, *self._arguments)

    def _recorded(self, addresses: Sequence[int]) -> c_void_p:
        found = self._recordings.get(addresses)
        return found or self._recordings.put(addresses, self._card.record(partial(self._call, addresses)))

    def run(self, *addresses: int) -> None:
        self._call(addresses, self._cublas)

    def add(self, graph: c_void_p, after: Any, *addresses: int) -> c_void_p:
        return driver.create("cuGraphAddChildGraphNode", graph, after, c_size_t(len(after)), self._recorded(addresses))

    def move(self, executable: c_void_p, node: c_void_p, *addresses: int) -> None:
        driver.call("cuGraphExecChildGraphNodeSetParams", executable, node, self._recorded(addresses))


class Signal(Launch):
    """Lets the host wait for some of the work, while the rest goes on."""

    def __init__(self, card: Card) -> None:
        self._event = card.event()

    def run(self, *addresses: int) -> None:
        driver.call("cuEventRecord", self._event, None)

    def add(self, graph: c_void_p, after: Any, *addresses: int) -> c_void_p:
        return driver.create("cuGraphAddEventRecordNode", graph, after, c_size_t(len(after)), self._event)

    def wait(self) -> None:
        driver.call("cuEventSynchronize", self._event)

"""The places where ops run. Importing this package lets contexts find them."""

from plait.core.context import DISCOVERERS, STATISTICS, TARGETS
from plait.devices import gpu
from plait.devices.cpu import buffers
from plait.devices.cpu import device as cpu

DISCOVERERS["CPU"] = cpu.discover
DISCOVERERS["GPU"] = gpu.discover
TARGETS["sm_"] = gpu.absent
STATISTICS["kernels"] = lambda: len(cpu.code_sizes()) + len(gpu.code_sizes)
STATISTICS["bytes"] = lambda: sum(cpu.code_sizes()) + sum(gpu.code_sizes.values()) + buffers.spare_bytes()

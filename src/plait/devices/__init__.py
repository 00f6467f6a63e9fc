"""The places where ops run. Importing this package lets contexts find them."""

from plait.core.context import DISCOVERERS, TARGETS
from plait.devices import gpu
from plait.devices.cpu.device import discover as discover_cpus

DISCOVERERS["CPU"] = discover_cpus
DISCOVERERS["GPU"] = gpu.discover
TARGETS["sm_"] = gpu.absent

"""The places where ops run. Importing this package lets contexts find them."""

from plait.core.context import DISCOVERERS
from plait.devices.cpu.device import discover as discover_cpus

DISCOVERERS["CPU"] = discover_cpus

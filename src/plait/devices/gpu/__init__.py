"""NVIDIA GPUs. Nothing of CUDA or CuPy is loaded until one is asked for."""

from plait.core.context import Context
from plait.core.handler import Device

code_sizes: dict[int, int] = {}
"""The bytes of PTX in each module that is loaded, by the id of its handle."""


def discover(context: Context) -> list[Device]:
    from plait.devices.gpu.device import present

    return list(present())


def absent() -> Device:
    """A GPU that can show code, and do nothing else."""
    from plait.devices.gpu.device import Gpu

    return Gpu(0)

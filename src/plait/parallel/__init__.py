"""A device that runs each op on all its members at once, and the collectives among them."""

from plait.parallel.collectives import all_gather, all_reduce, broadcast_from
from plait.parallel.device import ParallelDevice

__all__ = ["ParallelDevice", "all_gather", "all_reduce", "broadcast_from"]

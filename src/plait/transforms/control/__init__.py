"""Branches and loops that can be traced."""

from plait.transforms.control import ops
from plait.transforms.control.public import cond, scan, while_loop

__all__ = ["cond", "ops", "scan", "while_loop"]

"""Record the Python state that a trace reads, and check before each call that it has not changed."""

from plait.transforms.guards.guard import Guard
from plait.transforms.guards.keys import snapshot_key
from plait.transforms.guards.recorder import Recorder

__all__ = ["Guard", "Recorder", "snapshot_key"]

"""Devices of other processes and machines."""

import plait.array  # noqa: F401 (registers the devices and primitives)
from plait.cluster.cluster import Cluster, connect
from plait.cluster.keys import keygen
from plait.cluster.launch.kubernetes import from_kubernetes
from plait.cluster.launch.local import local
from plait.cluster.launch.ray import on_ray

__all__ = ["Cluster", "connect", "from_kubernetes", "keygen", "local", "on_ray"]

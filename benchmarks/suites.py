"""Every workload, by name."""

from benchmarks.wide import WIDE
from benchmarks.workloads import WORKLOADS

ALL = WORKLOADS | WIDE

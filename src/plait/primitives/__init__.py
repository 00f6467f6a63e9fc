"""The primitives, a file to a family. Importing this package registers them all."""

from plait.primitives import (
    arithmetic,
    assembly,
    casts,
    checks,
    creation,
    division,
    dot,
    indexing,
    logic,
    reductions,
    transcendental,
    views,
)

__all__ = [
    "arithmetic",
    "assembly",
    "casts",
    "checks",
    "creation",
    "division",
    "dot",
    "indexing",
    "logic",
    "reductions",
    "transcendental",
    "views",
]

"""The primitives, a file to a family.

Importing this package registers all but the library calls, which `sorting`, `fourier` and `decompositions` add.
"""

from plait.primitives import (
    arithmetic,
    assembly,
    casts,
    checks,
    complex_parts,
    creation,
    division,
    dot,
    indexing,
    logic,
    reductions,
    ties,
    transcendental,
    views,
)

__all__ = [
    "arithmetic",
    "assembly",
    "casts",
    "checks",
    "complex_parts",
    "creation",
    "division",
    "dot",
    "indexing",
    "logic",
    "reductions",
    "ties",
    "transcendental",
    "views",
]

"""Tells whether anything else can see an object, which is what makes it safe to overwrite."""

from sys import getrefcount as references


def _count_for_one_variable() -> int:
    held = object()
    return references(held)


ALONE = _count_for_one_variable()
"""What `references(name)` gives when that local variable is the only reference. It differs between Pythons."""

__all__ = ["ALONE", "references"]

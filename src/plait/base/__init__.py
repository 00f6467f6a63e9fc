"""Dtypes, errors, dimensions, device names and loop expressions: what every other layer speaks in."""

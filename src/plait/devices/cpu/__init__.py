"""The CPU device: NumPy for small work, and our own compiler for the rest."""

"""Functions that take functions: gradients and compilation."""

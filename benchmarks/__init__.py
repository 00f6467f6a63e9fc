"""Plait beside PyTorch, JAX and TensorFlow. Run `python -m benchmarks --help`."""

"""Every public op, run eagerly beside PyTorch."""

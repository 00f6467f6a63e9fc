"""The schedule for NVIDIA GPUs: from stages to PTX kernels and cuBLAS calls. It needs neither a GPU nor CuPy."""

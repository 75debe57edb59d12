"""The compiled module, our kernels, and what reaches the GPU."""

"""Triton kernels. Import them only where Triton can run."""

"""Our CUDA kernels, compiled by NVRTC on first use, and their twins in plain PyTorch."""

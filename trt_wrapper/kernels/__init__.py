"""CUDA kernels for 3D convolutional networks, compiled on first use, and a reference implementation of each."""

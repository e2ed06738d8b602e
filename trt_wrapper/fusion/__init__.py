"""A compiler for 3D convolutional networks: from a graph to fused steps, their autotuning, and their executor."""

"""TensorRT engines for any PyTorch module."""

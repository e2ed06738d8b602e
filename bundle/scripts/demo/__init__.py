"""The first run: a phantom, a small model fitted to phantoms, and the report of their result."""

"""Calls and their results, taken apart into tensors and everything else."""

"""Benchmarks. Run them from the repository's root."""

"""Errors, logs, atomic writes, file identity, permissions and typed values: what every other folder may use."""

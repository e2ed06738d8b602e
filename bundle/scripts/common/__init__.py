"""Errors, atomic writes, file identity and typed values: what every other folder may use."""

"""A result, the files that are written from it, and labels that are read back. Needs no torch."""

"""Read labels that were stored by us or by other tools, with their names."""

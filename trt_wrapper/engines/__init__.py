"""Getting a checked engine: from the cache, by a refit or by a build."""

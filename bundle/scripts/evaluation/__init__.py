"""Compare results with a reference: metrics for each structure, a table and a page."""

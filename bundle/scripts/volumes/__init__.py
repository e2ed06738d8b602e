"""Reading scans, their geometry, and writing label maps."""

"""Reading scans and writing label maps, with NumPy alone."""

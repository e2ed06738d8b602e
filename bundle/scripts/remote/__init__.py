"""A model on a running `vista3d serve`. Scans are read and results written here; only voxels and labels travel."""

"""The bundle's code. It loads as `scripts` and as `vista3d_trt.scripts`, so imports never rise above it."""

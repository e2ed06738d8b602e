"""The interface of VISTA3D's research scripts: `InferClass`, the click state that it keeps, and its command line."""

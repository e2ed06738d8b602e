"""VISTA3D CT segmentation."""

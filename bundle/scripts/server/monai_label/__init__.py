"""MONAI Label's protocol, as its 3D Slicer plugin speaks it. All its clients share one datastore, as they do there."""

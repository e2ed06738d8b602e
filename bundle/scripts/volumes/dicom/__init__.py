"""DICOM: from the headers of a folder to its stacks of slices, and from a stack to a volume."""

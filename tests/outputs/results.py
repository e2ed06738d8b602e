"""Results that no network made."""

from vista3d_trt.scripts.outputs.given import named_result
from vista3d_trt.scripts.outputs.label_files.grid import Grid
from vista3d_trt.scripts.outputs.label_files.read import NamedLabels


def with_segments(result, segments):
    """A result of the same scan that holds each of these segments whole."""
    return named_result(result.volume, result.origin, NamedLabels.of_segments(segments, Grid.of(result.volume)), ())

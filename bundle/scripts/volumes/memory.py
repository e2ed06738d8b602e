"""Make a volume of an image in memory. The image gets the checks of a file, and is copied, never changed."""

from pathlib import Path
from typing import Any

import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.nifti1 import Nifti1Header
from nibabel.spatialimages import SpatialImage
from numpy.typing import NDArray

from ..common.errors import InputError
from . import nifti
from .geometry import LPS_TO_RAS, RawVolume, check_affine, checked_shape, header_for
from .read import stem_of, to_volume
from .volume import Source, Volume

_IMAGE = Path("The image")  # What the readers' messages call it.
_FORMS = "a path, a nibabel or SimpleITK image, a MONAI MetaTensor, or an array or tensor with affine="


def volume_from(
    image: Any, affine: Any = None, expect_hu: bool = True, *, hu_offset: float = 0, check_hu: bool = True
) -> Volume:
    """Copy a nibabel or SimpleITK image, a MetaTensor, or an (X, Y, Z) array or tensor into a volume.

    An array or tensor needs `affine`: 4x4, from indices to RAS millimetres. The rest is as for `read_volume`.
    """
    is_itk = hasattr(image, "GetDirection") and hasattr(image, "GetPixelID")
    has_affine = hasattr(image, "affine")
    if not (is_itk or has_affine or hasattr(image, "__array__")):
        raise InputError(f"Cannot segment a {type(image).__name__}. Give {_FORMS}.")
    if affine is not None and (is_itk or has_affine):
        raise InputError(f"A {type(image).__name__} has its own geometry. Leave out affine, or give the bare array.")
    name = "image"
    if isinstance(image, SpatialImage):
        raw = _from_nibabel(image)
        name = stem_of(Path(image.get_filename() or name))
    elif is_itk:
        raw = _from_itk(image)
    elif hasattr(image, "meta") and has_affine:
        to_ras = LPS_TO_RAS if image.meta.get("space") == "LPS" else np.eye(4)
        raw = _from_array(image.as_tensor(), to_ras @ _matrix(image.affine), may_be_default=True)
    else:
        raw = _from_array(image, _matrix(affine))
    return to_volume(raw, name, Source(None, raw.header), expect_hu=expect_hu, hu_offset=hu_offset, check_hu=check_hu)


def _from_nibabel(image: Any) -> RawVolume:
    """Copy a nibabel image. Its header counts only if it agrees with its affine."""
    shape = checked_shape(_IMAGE, image.shape)
    affine = _matrix(image.affine)
    header = image.header
    warnings: tuple[str, ...] = ()
    if isinstance(header, Nifti1Header) and np.allclose(header.get_best_affine(), affine):
        affine, warnings = nifti.choose_affine(_IMAGE, header, shape)
        header = nifti.geometry_only(header, shape)
    else:
        check_affine(_IMAGE, affine)
        header = header_for(shape, affine)
    proxy = image.dataobj
    if not isinstance(proxy, ArrayProxy):
        return RawVolume(_copy(np.asarray(proxy), shape), affine, warnings, header=header)
    if image.in_memory:
        # What get_fdata gave stays with the image, along with the caller's changes to it.
        return RawVolume(_copy(image.get_fdata(caching="unchanged"), shape), affine, warnings, header=header)
    try:
        values = proxy.get_unscaled()
    except (OSError, EOFError) as error:
        raise InputError(f"Cannot read the voxels of {image.get_filename()}: {error}. Copy it again.") from error
    return RawVolume(_copy(values, shape), affine, warnings, float(proxy.slope), float(proxy.inter), header)


def _from_itk(image: Any) -> RawVolume:
    import SimpleITK

    channels = image.GetNumberOfComponentsPerPixel()
    dimensions = image.GetDimension()
    has_channel_axis = channels > 1 and dimensions > 2
    checked_shape(_IMAGE, (*image.GetSize(), channels) if has_channel_axis else image.GetSize())
    lps = np.eye(4)
    lps[:3, :3] = (np.reshape(image.GetDirection(), (dimensions, dimensions)) * image.GetSpacing())[:3, :3]
    lps[:3, 3] = image.GetOrigin()[:3]
    return _from_array(SimpleITK.GetArrayViewFromImage(image).T, LPS_TO_RAS @ lps, may_be_default=True)


def _from_array(array: Any, affine: NDArray[np.float64], may_be_default: bool = False) -> RawVolume:
    """Copy an array or tensor. `may_be_default` says that its library makes up an affine where it is given none."""
    sizes = tuple(np.shape(array))
    while len(sizes) > 3 and sizes[0] == 1:  # MONAI puts the batch and the channel first.
        sizes = sizes[1:]
    shape = checked_shape(_IMAGE, sizes)
    check_affine(_IMAGE, affine)
    warnings = []
    if may_be_default and np.array_equal(np.abs(affine), np.eye(4)):
        warnings.append(
            "The image has its library's default geometry: 1 mm voxels at the origin. "
            "Unless that is true of the scan, the labels are wrong."
        )
    return RawVolume(_copy(_array(array), shape), affine, tuple(warnings))


def _array(array: Any) -> NDArray[Any]:
    if hasattr(array, "detach"):  # A tensor, whose type NumPy may lack.
        array = array.detach().cpu()
        array = array.float() if array.is_floating_point() and array.element_size() < 4 else array
    return np.asarray(array)


def _copy(values: NDArray[Any], shape: tuple[int, int, int]) -> NDArray[Any]:
    if values.dtype.kind not in "iuf":
        raise InputError(f"{_IMAGE} holds {values.dtype} values, not one real number per voxel. Give the scan in HU.")
    return np.array(values.reshape(shape), order="F")


def _matrix(affine: Any) -> NDArray[np.float64]:
    """The caller's affine as a checked 4x4 array."""
    if affine is None:
        raise InputError(
            "The image has no geometry, so its voxel size and its left and right are unknown. Give an array with "
            "affine=, the 4x4 matrix from voxel indices to RAS millimetres, such as nibabel's image.affine."
        )
    try:
        matrix = _array(affine).astype(np.float64).reshape(4, 4)
    except (TypeError, ValueError):
        matrix = np.zeros((4, 4))
    if not np.allclose(matrix[3], [0, 0, 0, 1]):
        raise InputError("affine must be 4x4 with a last row of 0, 0, 0, 1: from voxel indices to RAS millimetres.")
    return matrix

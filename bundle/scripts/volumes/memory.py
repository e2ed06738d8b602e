"""An image that the caller holds in memory, as a volume. It gets the checks of a file, and is copied, never changed."""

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


def volume_from(image: Any, affine: Any = None, expect_hu: bool = True) -> Volume:
    """`affine` is for an array or a tensor, which has no geometry of its own: 4x4, from indices to RAS millimetres."""
    is_itk, has_geometry = hasattr(image, "GetDirection") and hasattr(image, "GetPixelID"), hasattr(image, "affine")
    if not (is_itk or has_geometry or hasattr(image, "__array__")):
        raise InputError(f"Cannot segment a {type(image).__name__}. Give {_FORMS}.")
    if affine is not None and (is_itk or has_geometry):
        raise InputError(f"A {type(image).__name__} has its own geometry. Leave out affine, or give the bare array.")
    name = "image"
    if isinstance(image, SpatialImage):
        stored = _from_nibabel(image)
        name = stem_of(Path(image.get_filename() or name))
    elif is_itk:
        stored = _from_itk(image)
    elif hasattr(image, "meta") and has_geometry:
        space = LPS_TO_RAS if image.meta.get("space") == "LPS" else np.eye(4)
        stored = _stored(image.as_tensor(), space @ _matrix(image.affine), implied=True)
    else:
        stored = _stored(image, _matrix(affine))
    return to_volume(stored, name, Source(None, stored.header), expect_hu)


def _from_nibabel(image: Any) -> RawVolume:
    shape, affine, header = checked_shape(_IMAGE, image.shape), _matrix(image.affine), image.header
    warnings: tuple[str, ...] = ()
    if isinstance(header, Nifti1Header) and np.allclose(header.get_best_affine(), affine):
        affine, warnings = nifti.choose_affine(_IMAGE, header, shape)
        header = nifti.geometry_only(header, shape)
    else:
        check_affine(_IMAGE, affine)
        header = header_for(shape, affine)
    if image.in_memory or not isinstance(proxy := image.dataobj, ArrayProxy):
        # What get_fdata gave stays with the image, along with the caller's changes to it.
        values = image.get_fdata(caching="unchanged") if isinstance(image.dataobj, ArrayProxy) else image.dataobj
        return RawVolume(_copy(np.asarray(values), shape), affine, warnings, header=header)
    try:
        values = proxy.get_unscaled()
    except (OSError, EOFError) as error:
        raise InputError(f"Cannot read the voxels of {image.get_filename()}: {error}. Copy it again.") from error
    return RawVolume(_copy(values, shape), affine, warnings, float(proxy.slope), float(proxy.inter), header)


def _from_itk(image: Any) -> RawVolume:
    import SimpleITK

    channels = image.GetNumberOfComponentsPerPixel()
    checked_shape(_IMAGE, (*image.GetSize(), *[channels] * (channels > 1 and image.GetDimension() > 2)))
    lps, size = np.eye(4), image.GetDimension()
    lps[:3, :3] = (np.reshape(image.GetDirection(), (size, size)) * image.GetSpacing())[:3, :3]
    lps[:3, 3] = image.GetOrigin()[:3]
    return _stored(SimpleITK.GetArrayViewFromImage(image).T, LPS_TO_RAS @ lps, implied=True)


def _stored(array: Any, affine: NDArray[np.float64], implied: bool = False) -> RawVolume:
    """`implied` says that the library would have made up a geometry for an image that was given none."""
    sizes = tuple(np.shape(array))
    while len(sizes) > 3 and sizes[0] == 1:  # MONAI puts the batch and the channel first.
        sizes = sizes[1:]
    shape = checked_shape(_IMAGE, sizes)
    check_affine(_IMAGE, affine)
    warnings = []
    if implied and np.array_equal(np.abs(affine), np.eye(4)):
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

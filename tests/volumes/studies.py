"""DICOM as scanners and exports vary it."""

import zipfile

import numpy as np
from pydicom import Dataset, uid

from .scans import AFFINE, HU, LPS, decimals, dicom_slices


def assert_clean(volume, notes=0):
    assert np.array_equal(volume.voxels, HU)
    assert np.allclose(volume.affine, AFFINE)
    assert len(volume.warnings) == notes, volume.warnings


def file_of(folder, image, prefix="IM"):
    """Where `save_dicom` has put the image."""
    return folder / f"{prefix}{image.InstanceNumber}"


def slices_at(heights, values=None, affine=AFFINE, **tags):
    """Slices that lie so many millimetres above the first."""
    values = HU[..., np.arange(len(heights)) % HU.shape[2]] if values is None else values
    images = dicom_slices(values, affine, **tags)
    step = np.linalg.norm(affine[:3, 2])
    for image, height in zip(images, heights, strict=True):
        image.ImagePositionPatient = decimals((LPS @ affine @ [0, 0, height / step, 1])[:3])
    return images


def retagged(images, **tags):
    for image in images:
        image.update(tags)
    return images


def new_series(images, **tags):
    return retagged(images, SeriesInstanceUID=uid.generate_uid(), **tags)


def scouts():
    return dicom_slices(HU[:9, :9, :2], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], SeriesNumber=1)


def enhanced(images):
    """The slices as the frames of one file. Uses them up."""

    def groups(source, **keywords):
        item = Dataset()
        for sequence, names in keywords.items():
            setattr(item, sequence, [Dataset({source[name].tag: source.pop(name) for name in names})])
        return item

    whole = images[0]
    whole.SOPClassUID = uid.EnhancedCTImageStorage
    whole.set_pixel_data(np.stack([image.pixel_array for image in images]), "MONOCHROME2", 16)
    whole.PerFrameFunctionalGroupsSequence = [
        groups(image, PlanePositionSequence=["ImagePositionPatient"]) for image in images
    ]
    shared = groups(
        whole,
        PlaneOrientationSequence=["ImageOrientationPatient"],
        PixelMeasuresSequence=["PixelSpacing"],
        PixelValueTransformationSequence=["RescaleSlope", "RescaleIntercept"],
    )
    whole.SharedFunctionalGroupsSequence = [shared]
    return whole


def zipped(folder, path, rename=str, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for file in sorted(filter(type(folder).is_file, folder.rglob("*"))):
            archive.writestr(rename(file.relative_to(folder).as_posix()), file.read_bytes())
    return path

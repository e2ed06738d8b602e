"""One small asymmetric anatomy, ways to store it, and ways to look at the result."""

import itertools
from functools import cache

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from vista3d_trt.scripts.common.errors import Vista3dError
from vista3d_trt.scripts.common.paths import DEMO_CHECKPOINT
from vista3d_trt.scripts.config.settings import ModelSettings
from vista3d_trt.scripts.demo.phantom import ORGANS, make_phantom
from vista3d_trt.scripts.network.weights import load_network
from vista3d_trt.scripts.segment.segmenter import Segmenter
from vista3d_trt.scripts.volumes.read import read_volume
from vista3d_trt.scripts.volumes.volume import Source, Volume

# No size or index on the working grid falls on a half, where a header's last bit would decide the rounding.
HU, TRUTH, AFFINE = make_phantom(7, (28, 24, 18), (1.609375, 1.8125, 2.5))
AFFINE[:3, 3] += (11, -23, 140)
LPS = np.diag([-1.0, -1, 1, 1])
ORIENTATIONS = [
    np.column_stack([order, signs])
    for order in itertools.permutations(range(3))
    for signs in itertools.product((1, -1), repeat=3)
]
PATIENT = {"PatientName": "Quixote^Alonso", "PatientID": "MRN4471902", "PatientBirthDate": "19470929"}


def volume_of(path, voxels=HU, affine=AFFINE):
    return Volume(np.array(voxels, order="F"), affine, "scan", Source(path))


@cache
def _segmenter(spacing):
    settings = ModelSettings(trt=False, device="cpu", patch_size=(32, 32, 32), overlap=0.25, spacing=spacing)
    return Segmenter(settings, load_network("vista3d_demo", DEMO_CHECKPOINT))


def labels_of(volume, spacing=(1.5, 1.5, 1.5)):
    segmenter = _segmenter(spacing)
    return segmenter.label(segmenter.prepare(volume), list(ORGANS)).labels.numpy()


@cache
def clean_labels():
    labels = labels_of(volume_of(None))
    assert len(np.unique(labels)) > 4
    assert not any(np.array_equal(labels, np.flip(labels, axis)) for axis in range(3))
    return labels


def refusal(path, **options):
    with pytest.raises(Vista3dError) as caught:
        read_volume(path, **options)
    assert str(path) in str(caught.value)
    return str(caught.value).replace(str(path), "")


def reoriented(array, orientation, affine=AFFINE):
    """The same anatomy at the same place, stored along other axes."""
    return nib.apply_orientation(array, orientation), affine @ nib.orientations.inv_ornt_aff(orientation, array.shape)


def turned(affine, *angles):
    return nib.affines.from_matvec(nib.eulerangles.euler2mat(*angles)) @ affine


def save_nifti(path, values=HU, affine=AFFINE, kind=nib.Nifti1Image, byte_order="<", **fields):
    """`fields` go into the header exactly as given, which nibabel's own saving would not allow."""
    header = kind.header_class(endianness=byte_order)
    header.set_data_shape(values.shape)
    header.set_data_dtype(values.dtype)
    header.set_qform(affine, 1)
    header.set_sform(affine, 1)
    for field, value in fields.items():
        header[field] = value
    with nib.openers.Opener(path, "wb") as file:
        header.write_to(file)
        file.write(values.astype(header.get_data_dtype()).tobytes("F"))
    return path


def save_nrrd(path, values=HU, affine=AFFINE, compress=True):
    image, lps = sitk.GetImageFromArray(values.T), LPS @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    image.SetSpacing(spacing)
    image.SetDirection((lps[:3, :3] / spacing).ravel())
    image.SetOrigin(lps[:3, 3])
    sitk.WriteImage(image, path, compress)
    return path


def decimals(values):
    return [f"{value:.10g}" for value in values]


def dicom_slices(values=HU, affine=AFFINE, **tags):
    """One CT image for each index of the last axis, stored unsigned with an intercept."""
    lps, series = LPS @ affine, uid.generate_uid()
    spacing = np.linalg.norm(lps[:3, :2], axis=0)
    images = []
    for z, plane in enumerate(values.T):
        image = Dataset()
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        image.SOPClassUID, image.SeriesInstanceUID = uid.CTImageStorage, series
        image.Modality, image.SeriesNumber, image.SliceThickness = "CT", 2, 5
        image.ImageOrientationPatient = decimals((lps[:3, :2] / spacing).T.ravel())
        image.ImagePositionPatient = decimals((lps @ [0, 0, z, 1])[:3])
        image.PixelSpacing = decimals(spacing[::-1])
        image.RescaleSlope, image.RescaleIntercept = 1, -2000
        image.set_pixel_data((plane + 2000).astype(np.uint16), "MONOCHROME2", 16)
        image.update(PATIENT | tags)
        images.append(image)
    return images


def save_dicom(folder, images=None, prefix="IM"):
    """With no extensions, and with names and instance numbers in no useful order."""
    images = dicom_slices() if images is None else images
    folder.mkdir(parents=True, exist_ok=True)
    for number, image in zip(np.random.default_rng(0).permutation(len(images)), images, strict=True):
        image.InstanceNumber = int(number)
        image.save_as(folder / f"{prefix}{number}", enforce_file_format=True)
    return folder


def itk_read(path):
    if path.is_dir():
        return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)))
    return sitk.ReadImage(path)


def itk_points(image, select):
    """The LPS millimetres that SimpleITK gives to the voxels whose values `select` picks, in (X, Y, Z) order."""
    indices = np.argwhere(select(sitk.GetArrayFromImage(image).T))
    return np.array([image.TransformIndexToPhysicalPoint(index) for index in indices.tolist()])

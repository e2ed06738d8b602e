import sys
from importlib.resources import files

import imagecodecs
import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import Dataset, dcmread, uid
from pydicom.encaps import encapsulate
from vista3d_trt.scripts.volumes.read import read_volume

from .scans import HU, dicom_slices, refusal, save_dicom
from .studies import assert_clean, enhanced

OUTSIDE = np.hypot(*np.ogrid[-14:14, -12:12])[..., None] > np.full(HU.shape, 13)


def packed(images, syntax, encode):
    for image in images:
        frames = image.pixel_array.reshape(-1, image.Rows, image.Columns)
        image.PixelData = encapsulate([encode(frame) for frame in frames])
        image["PixelData"].VR, image.file_meta.TransferSyntaxUID = "OB", syntax
    return images


def jpeg_12(plane):
    return imagecodecs.jpeg8_encode(plane, level=100, bitspersample=12)


@pytest.mark.parametrize("syntax", ["RLELossless", "JPEG2000Lossless", "JPEGLosslessProcess14_1", "JPEGLSLossless"])
def test_compressed_slices_read_alike(tmp_path, syntax):
    import gdcm

    for file in save_dicom(tmp_path).iterdir():
        reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
        reader.SetFileName(str(file))
        assert reader.Read()
        change.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
        change.SetInput(reader.GetImage())
        assert change.Change()
        image = dcmread(file)  # Only the pixels are taken over: GDCM's writer also rewrites the geometry.
        writer.SetFileName(str(file))
        writer.SetFile(reader.GetFile())
        writer.SetImage(change.GetOutput())
        assert writer.Write()
        packed = dcmread(file)
        assert packed.file_meta.TransferSyntaxUID.is_compressed
        image.file_meta, image["PixelData"] = packed.file_meta, packed["PixelData"]
        image.save_as(file)
    assert_clean(read_volume(tmp_path))


def test_each_slice_is_rescaled_by_its_own_tags(tmp_path):
    images, expected = dicom_slices(), HU.astype(np.float32)
    images[4].set_pixel_data(HU[..., 4].T.copy(), "MONOCHROME2", 16)
    del images[4].RescaleSlope, images[4].RescaleIntercept
    images[9].RescaleSlope, images[9].RescaleIntercept = 0.5, -1000
    expected[..., 9] /= 2
    assert np.array_equal(read_volume(save_dicom(tmp_path, images)).voxels, expected)


def test_high_padding_becomes_air(tmp_path):
    images = dicom_slices(np.where(HU < -900, 61536, HU.astype(int)))
    for image in images:
        image.add_new("PixelPaddingValue", "US", 63536)
    assert np.array_equal(read_volume(save_dicom(tmp_path, images)).voxels, np.where(HU < -900, -1024, HU))


@pytest.mark.parametrize("syntax", [uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K])
def test_htj2k_reads_alike(tmp_path, syntax):
    images = packed([enhanced(dicom_slices())], syntax, lambda plane: imagecodecs.htj2k_encode(plane, reversible=True))
    assert_clean(read_volume(save_dicom(tmp_path, images)))


def test_12_bit_jpeg_reads_within_its_loss(tmp_path):
    images = packed(dicom_slices(BitsStored=12, HighBit=11), uid.JPEGExtended12Bit, jpeg_12)
    assert np.abs(read_volume(save_dicom(tmp_path, images)).voxels - HU).max() <= 2


def test_a_jpeg_that_stops_halfway_is_refused(tmp_path):
    images = packed(dicom_slices(), uid.JPEGExtended12Bit, lambda plane: jpeg_12(plane)[:-200])
    assert "is truncated" in refusal(save_dicom(tmp_path, images))


def test_a_missing_decoder_prints_its_install_command(tmp_path, monkeypatch):
    save_dicom(tmp_path, packed(dicom_slices(), uid.JPEGExtended12Bit, jpeg_12))
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    assert "pip install imagecodecs" in refusal(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        *("pydicom/data/test_files/" + name for name in ("CT_small", "JPGExtended", "J2K_pixelrep_mismatch")),
        *("pydicom/data/test_files/MR_small_" + name for name in ("bigendian", "implicit", "jpeg_ls_lossless")),
        *("data_store/data/" + name for name in ("693_J2KR", "JPEG-LL", "explicit_VR-UN")),
    ],
)
def test_the_pixels_of_real_files_are_those_of_simpleitk(tmp_path, name):
    package, _, rest = name.partition("/")
    image = dcmread(files(package) / f"{rest}.dcm")
    image.update({"ImageOrientationPatient": [1, 0, 0, 0, 1, 0], "PixelSpacing": [1, 1], "Modality": "MR"})
    image.update({"SOPClassUID": uid.CTImageStorage, "ImageType": ["DERIVED", "PRIMARY"]})
    image.file_meta.MediaStorageSOPClassUID = image.SOPClassUID
    for z in range(2):
        image.ImagePositionPatient = [0, 0, z]
        image.save_as(tmp_path / f"{z}.dcm")
    # GDCM leaves this file's signed pixels unsigned. pydicom mends them.
    mismatched = "mismatch" in name
    theirs = image.pixel_array if mismatched else sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "0.dcm"))[0]
    difference = read_volume(tmp_path, expect_hu=False).voxels[..., 0].T - theirs.astype(int)
    assert np.abs(difference).max() <= ("Extended" in name)


@pytest.mark.parametrize(
    ("value", "limit", "kind"),
    [(4000, 4095, "US"), (5095, 5000, "US"), (63000, 65535, "US"), (-2000, None, "SS"), (2500, None, "US")],
)
def test_padding_in_any_range_becomes_air(tmp_path, value, limit, kind):
    fill = np.random.default_rng(0).integers(*sorted((value, limit or value)), HU.shape, endpoint=True)
    images = dicom_slices(np.where(OUTSIDE, fill % 2**16 - 2000, HU))
    for image in images:
        image.add_new("PixelPaddingValue", kind, value)
        if limit:
            image.add_new("PixelPaddingRangeLimit", kind, limit)
    assert np.array_equal(read_volume(save_dicom(tmp_path, images)).voxels, np.where(OUTSIDE, -1024, HU))


def test_tissue_that_has_the_padding_value_stays_tissue(tmp_path):
    values = np.where(OUTSIDE, 0, np.where(HU == 0, 1, HU))
    values[12:16, 10:14] = 0
    images = dicom_slices(values)
    for image in images:
        image.add_new("PixelPaddingValue", "US", 2000)
    assert np.array_equal(read_volume(save_dicom(tmp_path, images)).voxels, np.where(OUTSIDE, -1024, values))


def test_a_lookup_table_takes_the_place_of_the_slope(tmp_path):
    table = Dataset()
    table.add_new("LUTDescriptor", "US", [5000, 0, 16])
    table.add_new("LUTData", "OW", (np.arange(5000, dtype="<u2") * 2).tobytes())
    volume = read_volume(save_dicom(tmp_path, dicom_slices(ModalityLUTSequence=[table])), check_hu=False)
    assert np.array_equal(volume.voxels, (HU + 2000) * 2)
    assert "does not look like Hounsfield units" in volume.warnings[0]


@pytest.mark.parametrize(
    "tags",
    [
        {"RescaleType": "Z_EFF"},
        {"RescaleType": "MGML"},
        {"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "EFF_ATOMIC_NUM"]},
    ],
)
def test_a_ct_in_other_units_is_taken_only_by_number_and_with_a_warning(tmp_path, tags):
    save_dicom(tmp_path, dicom_slices(HU + 5, SeriesNumber=7, SeriesDescription="venous map", **tags), "Z")
    assert "no CT volumes in HU" in refusal(tmp_path)
    assert "the model expects CT in HU" in read_volume(tmp_path, series="7").warnings[0]
    save_dicom(tmp_path, dicom_slices(SeriesDescription="venous"))
    assert_clean(read_volume(tmp_path), notes=1)
    assert_clean(read_volume(tmp_path, series="venous"))


@pytest.mark.parametrize("units", ["HU", "US", "Hounsfield Unit", ""])
def test_the_spellings_of_hu_are_hu(tmp_path, units):
    assert_clean(read_volume(save_dicom(tmp_path, dicom_slices(RescaleType=units))))

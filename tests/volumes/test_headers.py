"""NRRD and MetaImage headers as people and other programs write them. ITK is the reference."""

import bz2
import gzip
import tracemalloc
import zlib

import numpy as np
import pytest
import SimpleITK as sitk
from vista3d_trt.scripts.common.errors import InputError
from vista3d_trt.scripts.volumes.read import data_files, read_volume

from .scans import AFFINE, HU, LPS, refusal, save_nifti, save_nrrd, turned

RAW = HU.astype("<i2").tobytes("F")
TEXT = " ".join(map(str, HU.ravel("F"))).encode()
SLICES = {f"s{z:02}.raw": plane.astype("<i2").tobytes() for z, plane in enumerate(HU.T)}
NRRD = {
    **{"type": "short", "dimension": 3, "space": "left-posterior-superior", "sizes": "28 24 18"},
    **{"space directions": "(0,2,0) (-1.5,0,0) (0,0,3)", "space origin": "(4,5,6)", "endian": "little"},
    "encoding": "raw",
}
META = {
    **{"ObjectType": "Image", "NDims": 3, "TransformMatrix": "0 1 0 -1 0 0 0 0 1", "Offset": "4 5 6"},
    **{"ElementSpacing": "2 1.5 3", "DimSize": "28 24 18", "ElementType": "MET_SHORT"},
}


def save(folder, suffix, fields, data=RAW, newline="\n"):
    """`data` follows the header, or maps the names of other files to their content. A field of None is left out."""
    if suffix == "nrrd":
        lines = ["NRRD0005", *(f"{name}: {value}" for name, value in (NRRD | fields).items() if value is not None), ""]
    else:
        fields = META | fields | {"ElementDataFile": fields.get("ElementDataFile", "LOCAL")}
        lines = [f"{name} = {value}" for name, value in fields.items() if value is not None]
    for name, content in data.items() if isinstance(data, dict) else ():
        (folder / name).write_bytes(content)
    path = folder / f"ct.{suffix}"
    header = "\n".join(lines).removesuffix("\n" * isinstance(data, dict)) + "\n"
    path.write_bytes(header.replace("\n", newline).encode() + (b"" if isinstance(data, dict) else data))
    return path


READABLE = {
    "spaces in vectors": ("nrrd", {"space directions": "( 0, 2, 0 )  (-1.5, 0, 0) (0, 0, 3e0)"}),
    "hex": ("nrrd", {"encoding": "hex"}, RAW.hex("\n", 35).upper().encode()),
    "text": ("nrrd", {"encoding": "ASCII", "endian": None}, TEXT),
    "gzip in members": ("nrrd", {"encoding": "gz"}, gzip.compress(RAW[:999]) + gzip.compress(RAW[999:])),
    "big-endian": ("nrrd", {"endian": "big", "type": "signed short int"}, HU.astype(">i2").tobytes("F")),
    "CRLF": ("nrrd", {}, RAW, "\r\n"),
    "capitals": ("nrrd", {"type": None, "Type": "SHORT", "space": "LPS"}),
    "free text": ("nrrd", {"# sizes": "1", "sizes:=1 and a note": "Müller", "content": "a:=b"}),
    "a last newline": ("nrrd", {}, RAW + b"\n"),
    "skips": ("nrrd", {"lineskip": 2, "byte skip": 3}, b"a\nb\nccc" + RAW),
    "skip in gzip": ("nrrd", {"encoding": "gzip", "byteskip": 3}, gzip.compress(b"ccc" + RAW)),
    "at the end": ("nrrd", {"byte skip": -1}, b"other header" + RAW),
    "at the end of gzip": ("nrrd", {"encoding": "gzip", "byte skip": -1}, gzip.compress(b"other header" + RAW)),
    "a name in Chinese": ("nrrd", {"data file": "ct动脉期.raw"}, {"ct动脉期.raw": RAW, "ct.raw": RAW[::-1]}),
    "a name with spaces": ("nrrd", {"datafile": "./my ct.raw"}, {"my ct.raw": RAW}),
    "numbered files": (
        "nrrd",
        {"data file": "s%02d.raw 17 0 -1"},
        dict(zip(SLICES, [*SLICES.values()][::-1], strict=True)),
    ),
    "listed files": ("nrrd", {"data file": "\n".join(["LIST", *SLICES])}, SLICES),
    "mha": ("mha", {}),
    "mha CRLF": ("mha", {}, RAW, "\r\n"),
    "mha synonyms": (
        "mha",
        {"Offset": None, "Position": "1 2 3", "TransformMatrix": None, "Rotation": "0 0 1 1 0 0 0 1 0"},
    ),
    "mha big-endian": ("mha", {"ElementByteOrderMSB": True}, HU.astype(">i2").tobytes("F")),
    "mha text": ("mha", {"BinaryData": False}, TEXT + b"\n"),
    "mhd zlib": ("mhd", {"CompressedData": True, "ElementDataFile": "a.zraw"}, {"a.zraw": zlib.compress(RAW)}),
    "mhd gzip": ("mhd", {"CompressedData": True, "ElementDataFile": "a.gz"}, {"a.gz": gzip.compress(RAW)}),
    "mhd at the end": ("mhd", {"HeaderSize": -1, "ElementDataFile": "动脉期 1.raw"}, {"动脉期 1.raw": b"abc" + RAW}),
    "mhd numbered": ("mhd", {"ElementDataFile": "s%02d.raw 0 17 1"}, SLICES),
    "mhd listed": ("mhd", {"ElementDataFile": "\n".join(["LIST 2D", *SLICES])}, SLICES),
}


@pytest.mark.parametrize("case", READABLE.values(), ids=READABLE)
def test_what_itk_reads_is_read_alike(tmp_path, case):
    path = save(tmp_path, *case)
    volume, image = read_volume(path), sitk.ReadImage(path)
    assert np.array_equal(volume.voxels, HU) and np.array_equal(sitk.GetArrayFromImage(image).T, HU)
    for index in ((0, 0, 0), (27, 5, 11)):
        assert np.allclose((LPS @ volume.affine @ [*index, 1])[:3], image.TransformIndexToPhysicalPoint(index))
    assert volume.warnings == ()
    assert set(data_files(path)) == set(tmp_path.iterdir()) - {path, tmp_path / "ct.raw"}


@pytest.mark.parametrize("more", [{}, {"axis mins": "4, 5, 6"}, {"axis mins": "4 5 6", "centers": "node node node"}])
def test_a_nrrd_without_a_space_lies_where_itk_puts_it(tmp_path, more):
    path = save(
        tmp_path, "nrrd", dict.fromkeys(("space", "space directions", "space origin")) | {"spacings": "1 2 3"} | more
    )
    place = sitk.ReadImage(path).TransformIndexToPhysicalPoint((1, 1, 1))
    assert np.allclose((LPS @ read_volume(path).affine @ np.ones(4))[:3], place)


def test_bzip2_is_read(tmp_path):
    assert np.array_equal(read_volume(save(tmp_path, "nrrd", {"encoding": "bz2"}, bz2.compress(RAW))).voxels, HU)


@pytest.mark.parametrize("compress", [True, False])
@pytest.mark.parametrize("suffix", ["mha", "mhd"])
def test_an_oblique_metaimage_from_itk_reads_alike(tmp_path, suffix, compress):
    affine = turned(AFFINE, 0.2, 0.4, 2)
    volume = read_volume(save_nrrd(tmp_path / f"1.3.6.{suffix}", affine=affine, compress=compress))
    assert np.array_equal(volume.voxels, HU) and np.allclose(volume.affine, affine)
    assert (volume.name, volume.warnings) == ("1.3.6", ())


@pytest.mark.parametrize(("field", "said"), [("TransformMatrix", "LPS"), ("ElementSpacing", "no voxel size")])
def test_a_metaimage_without_its_geometry_gets_a_warning(tmp_path, field, said):
    (warning,) = read_volume(save(tmp_path, "mha", {field: None})).warnings
    assert said in warning


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (("nrrd", {"line skip": 200_000_000}), "ends within the 200,000,000 lines"),
        (("nrrd", {"byte skip": 10**12}), "truncated"),
        (("nrrd", {"byte skip": -5}), "out of range"),
        (("nrrd", {"encoding": "zrl"}), "encoding 'zrl'"),
        (("nrrd", {"encoding": "hex"}), "not hex"),
        (("nrrd", {"encoding": "text"}, TEXT.replace(b"7", b"x")), "not text"),
        (("nrrd", {"encoding": "gzip"}), "not gzip"),
        (("nrrd", {"endian": None}), "lacks the field 'endian'"),
        (("nrrd", {"type": "block"}), "block values"),
        (("nrrd", {"Sizes": "24 28 18"}), "Duplicate header field: sizes"),
        (("nrrd", {"sizes": "28 20 18"}), "cover only 83%"),
        (("nrrd", {}, bytes(352) + RAW), "cover only 98%"),
        (("nrrd", {"type": "uchar"}), "cover only 50%"),
        (("nrrd", {"data file": "s%d.raw 1 2000000000 1"}, {}), "100,000 data files"),
        (("nrrd", {"space directions": "(1e30,0,0) (0,1,0) (0,0,1)"}), "spacing of 1e+30 x 1 x 1"),
        (("nrrd", {"space origin": "(1e300,0,0)"}), "origin at (-1e+300"),
        (("mha", {"ElementSpacing": "1e300 1e300 1e300"}), "spacing of 1e+300"),
        (("mha", {"ElementSpacing": "1 1 1e-30"}), "which no scan has"),
        (("mha", {"DimSize": "28 24 15"}), "cover only 83%"),
        (("mha", {"DimSize": "9000 9000 9000"}), "limit of 4,000 million"),
        (("mha", {"ElementNumberOfChannels": 3}), "3 time points or channels"),
        (("mha", {"NDims": 2, "DimSize": "28 432"}), "2D"),
        (("mha", {"CompressedData": True}, zlib.compress(RAW)[:-99]), "truncated"),
        (("mha", {}, RAW[:-2]), "truncated"),
    ],
)
def test_a_refusal_has_its_true_cause(tmp_path, case, cause):
    assert cause in refusal(save(tmp_path, *case))


@pytest.mark.parametrize("kind", ["nrrd", "mha", "nii.gz"])
def test_data_that_inflates_far_past_the_header_is_refused_in_little_memory(tmp_path, kind):
    bomb = gzip.compress(RAW + bytes(40_000_000), 1)
    if kind == "nii.gz":
        path = save_nifti(tmp_path / "ct.nii.gz")
        path.write_bytes(path.read_bytes() + bomb)
    else:
        path = save(tmp_path, kind, {"encoding": "gzip"} if kind == "nrrd" else {"CompressedData": True}, bomb)
    tracemalloc.start()
    try:
        assert "more data than its header declares" in refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("suffix", ["nrrd", "mha"])
def test_any_change_to_a_header_gives_a_scan_or_a_message(tmp_path, suffix):
    path, rng = save(tmp_path, suffix, {}), np.random.default_rng(0)
    content, outcomes = path.read_bytes(), set()
    for place in rng.integers(len(content) - len(RAW), size=300):
        path.write_bytes(
            content[:place] + rng.choice([b"", b"-", b"9", b" ", b"\n", b"e99", b"\xff"]) + content[place + 1 :]
        )
        try:
            outcomes.add(read_volume(path).voxels.size)
        except InputError:
            outcomes.add("refused")
    assert outcomes == {HU.size, "refused"}

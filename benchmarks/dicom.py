"""The DICOM outputs on a large series, and the reading of a real one.

python -m benchmarks.dicom [--series FOLDER]
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

SHAPE = (512, 512, 300)
SPACING = (0.8, 0.8, 1.5)
STRUCTURES = 100
READS = 7


def make_labels() -> NDArray[np.uint8]:
    """Lumpy bodies that cut into each other. Every tenth is hollow, and every fifth runs through most slices."""
    rng = np.random.default_rng(0)
    labels = np.zeros(SHAPE, np.uint8, order="F")
    for class_id in range(1, STRUCTURES + 1):
        radii = rng.uniform([15, 15, 8], [70, 70, 35]) * ([0.4, 0.4, 4] if class_id % 5 == 1 else 1)
        centre = rng.uniform(radii + 1, SHAPE - radii - 1)
        box = tuple(slice(int(low), int(high)) for low, high in zip(centre - radii, centre + radii, strict=True))
        x, y, z = ((axis - middle) / radius for axis, middle, radius in zip(np.ogrid[box], centre, radii, strict=True))
        reach = x**2 + y**2 + z**2 + 0.1 * (1 + np.sin(9 * x + 5 * z) * np.cos(11 * y))
        labels[box][(reach < 1) & (reach > (0.4 if class_id % 10 == 0 else 0))] = class_id
    return labels


def save_series(folder: Path) -> None:
    from pydicom import uid
    from pydicom.dataset import FileMetaDataset
    from vista3d_trt.scripts.outputs.dicom_parts import dataset
    from vista3d_trt.scripts.outputs.dicom_source import REQUIRED_IDENTITY

    uids = {f"{name}UID": uid.generate_uid() for name in ("StudyInstance", "SeriesInstance", "FrameOfReference")}
    image = dataset(**dict.fromkeys(REQUIRED_IDENTITY), **uids, SOPClassUID=uid.CTImageStorage, Modality="CT")
    image.file_meta = FileMetaDataset()
    image.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
    image.PixelSpacing = list(SPACING[:2])
    image.SliceThickness = SPACING[2]
    pixels = np.random.default_rng(0).integers(-1000, 1000, SHAPE[:2], np.int16)
    folder.mkdir()
    for z in range(SHAPE[2]):
        image.ImagePositionPatient = [-204.4, -204.4, z * SPACING[2]]
        image.set_pixel_data(pixels, "MONOCHROME2", 16)
        image.save_as(folder / f"{z:03}.dcm", enforce_file_format=True)


def plain_highdicom(labels: NDArray[Any], volume: Any, structures: Any, path: Path) -> None:
    """The same Segmentation, with all left to highdicom."""
    import highdicom as hd
    from pydicom import dcmread, uid
    from vista3d_trt.scripts.outputs.dicom_parts import EQUIPMENT
    from vista3d_trt.scripts.outputs.dicom_seg import _segment

    images = [dcmread(file, stop_before_pixels=True) for file in volume.series.files]
    segments = [_segment(number, structure) for number, structure in enumerate(structures, start=1)]
    seg = hd.seg.Segmentation(
        images, labels.T, "BINARY", segments, uid.generate_uid(), 1, uid.generate_uid(), 1, **EQUIPMENT
    )
    seg.save_as(path)


def time_writer(kind: str, work: Path) -> None:
    """Time one writer, in a fresh process. The time includes its imports, and the peak memory the scan and labels."""
    from vista3d_trt.scripts.anatomy.classes import class_names
    from vista3d_trt.scripts.outputs.structures import Labelled
    from vista3d_trt.scripts.volumes.read import read_volume

    volume = read_volume(work / "ct")
    labels = np.load(work / "labels.npy")
    wall, cpu = time.perf_counter(), time.process_time()
    structures = Labelled.of(volume, labels, class_names()).structures
    assert len(structures) == STRUCTURES
    from vista3d_trt.scripts.outputs.dicom_seg import write_dicom_seg
    from vista3d_trt.scripts.outputs.rtstruct import write_rtstruct

    writers: dict[str, Callable[..., None]] = {"dicom_seg": write_dicom_seg, "rtstruct": write_rtstruct}
    writers["highdicom"] = lambda *arguments: plain_highdicom(labels, *arguments)
    writers[kind](volume, structures, work / f"{kind}.dcm")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(json.dumps([time.perf_counter() - wall, time.process_time() - cpu, peak]))


def seg_labels(path: Path) -> tuple[NDArray[np.uint8], str]:
    from pydicom import dcmread

    seg = dcmread(path)
    labels = np.zeros(SHAPE, np.uint8, order="F")
    frames = np.frombuffer(seg.PixelData, np.uint8).reshape(seg.NumberOfFrames, -1)
    for groups, bits in zip(seg.PerFrameFunctionalGroupsSequence, frames, strict=True):
        z = round(groups.PlanePositionSequence[0].ImagePositionPatient[2] / SPACING[2])
        mask = np.unpackbits(bits, bitorder="little").reshape(SHAPE[:2])
        labels.T[z] += mask * np.uint8(groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber)
    return labels, f"{len(frames):,} frames"


def rtstruct_labels(path: Path) -> tuple[NDArray[np.uint8], str]:
    """Read an RT Structure Set back into labels, with plastimatch filling the contours."""
    from pydicom import dcmread
    from vista3d_trt.scripts.volumes.read import read_volume

    filled = path.with_suffix(".mha")
    grid = "--origin", "-204.4 -204.4 0", "--spacing", " ".join(map(str, SPACING)), "--dim", " ".join(map(str, SHAPE))
    command = ["plastimatch", "convert", "--input", str(path), *grid, "--output-labelmap", str(filled)]
    subprocess.run(command, check=True, capture_output=True)
    contours = sum(len(region.ContourSequence) for region in dcmread(path).ROIContourSequence)
    return read_volume(filled, expect_hu=False).voxels, f"{contours:,} contours"


def _child(*arguments: object, folder: Path | None = None) -> Any:
    return json.loads(subprocess.check_output([sys.executable, *map(str, arguments)], cwd=folder))


def report_writers(repeats: int) -> None:
    print("| Writer | Wall s | CPU s | Peak GiB | File | Read back |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        labels = make_labels()
        np.save(work / "labels.npy", labels)
        save_series(work / "ct")
        kinds: dict[str, Callable[[Path], tuple[NDArray[Any], str]]] = {
            "dicom_seg": seg_labels,
            "highdicom": seg_labels,
            "rtstruct": rtstruct_labels,
        }
        runs = {kind: [_child("-m", __spec__.name, "--time", kind, work) for _ in range(repeats)] for kind in kinds}
        for kind, read in kinds.items():
            (wall, cpu, peak) = map(median, zip(*runs[kind], strict=True))
            path = work / f"{kind}.dcm"
            found, count = read(path)
            size = path.stat().st_size / 1e6
            wrong = np.count_nonzero(found != labels)
            print(f"| {kind} | {wall:.1f} | {cpu:.1f} | {peak:.2f} | {size:.0f} MB, {count} | {wrong} voxels differ |")


def report_reading(series: Path) -> None:
    """Print how long SimpleITK and our reader take for a series, and whether their voxels agree."""
    import SimpleITK
    from vista3d_trt.scripts.volumes.read import read_volume

    itk: Any = SimpleITK

    def read_with_itk() -> Any:
        return itk.GetArrayFromImage(itk.ReadImage(itk.ImageSeriesReader.GetGDCMSeriesFileNames(str(series)))).T

    readers: dict[str, Callable[[], Any]] = {"SimpleITK": read_with_itk, "ours": lambda: read_volume(series).voxels}
    voxels = {name: read() for name, read in readers.items()}  # The first read also pays for imports.
    seconds: dict[str, list[tuple[float, float]]] = {name: [] for name in readers}
    for _ in range(READS):
        for name, read in readers.items():
            wall_start = time.perf_counter()
            cpu_start = time.process_time()
            read()
            seconds[name].append((time.perf_counter() - wall_start, time.process_time() - cpu_start))
    print("| Reader | Wall s | CPU s | Speed against SimpleITK |\n|---|---|---|---|")
    baseline = median(wall for wall, _ in seconds["SimpleITK"])
    for name, runs in seconds.items():
        wall, cpu = map(median, zip(*runs, strict=True))
        print(f"| {name} | {wall:.2f} | {cpu:.2f} | {baseline / wall:.2f}x |")
    print("Voxels that differ:", np.count_nonzero(voxels["ours"] != voxels["SimpleITK"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", type=Path, help="time the reading of this folder, in place of the writers")
    parser.add_argument("--repeats", type=int, default=3, help="of each writer")
    parser.add_argument("--time", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.time:
        time_writer(options.time[0], Path(options.time[1]))
    elif options.series:
        report_reading(options.series)
    else:
        report_writers(options.repeats)


if __name__ == "__main__":
    main()

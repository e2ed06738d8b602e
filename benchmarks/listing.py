"""How listing and resuming a finished cohort grows with its size: `python -m benchmarks.listing`.

The NIfTI scans lie in one folder. The DICOM ones have two slices each, and lie in a folder each or all in one.
Each run has a new process, and a resume must skip every scan.
"""

import argparse
import io
import json
import logging
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import nibabel as nib
import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from vista3d_trt import InferClass
from vista3d_trt.scripts.cohort.listing import list_paths
from vista3d_trt.scripts.cohort.resume import listed_identity
from vista3d_trt.scripts.common.paths import DEMO_CHECKPOINT
from vista3d_trt.scripts.config.load import load_settings
from vista3d_trt.scripts.outputs.destination import record_path
from vista3d_trt.scripts.outputs.record_file import format_record, stamp_files

_Result = TypeVar("_Result")
Step = Callable[[Path, int], float]
"""Takes a cohort's folder and its number of scans, and returns the CPU seconds that count."""

KINDS = ("NIfTI", "DICOM", "flat DICOM")
SETTINGS: dict[str, Any] = {"model": "vista3d_demo", "trt": False, "device": "cpu", "patch_size": 32}
SETTINGS |= {"infer#ckpt_name": DEMO_CHECKPOINT, "infer#log_output_file": None}
PLACEHOLDER = "987654321"
"""Stands for the scan's number in the UIDs and the patient's ID."""


def tiny_ct() -> Any:
    """A block of tissue in air, 8 x 8 x 2 voxels."""
    hu = np.full((8, 8, 2), -1000, np.int16)
    hu[2:6, 2:6] = 40
    return hu


def dicom_slice(z: int) -> bytes:
    image = Dataset()
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    image.SOPClassUID = uid.CTImageStorage
    image.Modality = "CT"
    image.PatientID = PLACEHOLDER
    image.StudyInstanceUID = f"1.2.{PLACEHOLDER}"
    image.SeriesInstanceUID = f"1.2.{PLACEHOLDER}.2"
    image.SeriesNumber = 2
    image.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
    image.ImagePositionPatient = [0, 0, 3 * z]
    image.PixelSpacing = [3, 3]
    image.RescaleSlope = 1
    image.RescaleIntercept = 0
    image.set_pixel_data(tiny_ct()[:, :, z].copy(), "MONOCHROME2", 16)
    image.SOPInstanceUID = uid.UID(f"1.2.{PLACEHOLDER}.2.{z}")
    stream = io.BytesIO()
    image.save_as(stream, enforce_file_format=True)
    return stream.getvalue()


def write_scans(folder: Path, kind: str, count: int) -> None:
    nifti = nib.Nifti1Image(tiny_ct(), np.diag([3, 3, 3, 1])).to_bytes()
    slices = [dicom_slice(z) for z in range(2)]
    folder.mkdir(parents=True)
    for number in range(count):
        if kind == "NIfTI":
            (folder / f"P{number}.nii").write_bytes(nifti)
            continue
        home = folder / f"P{number}" if kind == "DICOM" else folder
        home.mkdir(exist_ok=True)
        for z, content in enumerate(slices):
            own = content.replace(PLACEHOLDER.encode(), str(10**8 + number).encode())
            (home / f"P{number}_{z}.dcm").write_bytes(own)


def segment_sample(folder: Path) -> Path:
    """Segment one tiny scan, and return its label map. Every scan of the cohorts gets a copy of this result."""
    write_scans(folder / "scans", "NIfTI", 1)
    model = InferClass(**SETTINGS, infer={"output_path": folder / "results"})
    return model.infer_everything(folder / "scans" / "P0.nii", "liver")


def finish_cohort(folder: Path, sample: Path) -> None:
    """Give each scan a copy of the sample's result, with a record of its own."""
    settings = load_settings(None, SETTINGS | {"infer#output_path": folder / "results"})
    listing = list_paths([folder / "scans"], settings)
    listing.index.save()

    labels = sample.read_bytes()
    template = json.loads(record_path(sample).read_text())
    for entry in listing.entries:
        name = entry.label_map.name
        entry.label_map.parent.mkdir(parents=True)
        entry.label_map.write_bytes(labels)
        record = template | {key: {name: template[key][sample.name]} for key in ("files", "xxh128")}
        record["input"] = listed_identity(entry.scan, record_path(entry.label_map)).describe()
        record["files_stamp"] = stamp_files(entry.label_map.parent, [name])
        record_path(entry.label_map).write_text(format_record(record))


def first_listing(folder: Path, count: int) -> float:
    """The CPU seconds that it takes to list the cohort for an empty output folder."""
    settings = load_settings(None, SETTINGS | {"infer#output_path": folder / "no results"})
    start = time.process_time()
    listing = list_paths([folder / "scans"], settings)
    seconds = time.process_time() - start
    if len(listing.entries) != count:
        raise SystemExit(f"Not exactly {count} scans were listed.")
    return seconds


def resume(folder: Path, count: int) -> float:
    """The CPU seconds from the call to the written summary."""
    model = InferClass(**SETTINGS, infer={"output_path": folder / "results"})
    start = time.process_time()
    summary = model.batch_infer_everything(input_dir=folder / "scans", label_prompt="liver")
    seconds = time.process_time() - start
    if [row["outcome"] for row in json.loads(summary.read_text())["scans"]] != ["skipped"] * count:
        raise SystemExit(f"Not exactly {count} scans were skipped.")
    return seconds


def measure(step: Step, folder: Path, count: int) -> tuple[float, float]:
    """A step's CPU seconds and this process's peak memory in MB, with the cohort's files in the page cache."""
    for parent, _, names in os.walk(folder):
        for name in names:
            Path(parent, name).read_bytes()
    seconds = step(folder, count)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def in_new_process(function: Callable[..., _Result], *arguments: object) -> _Result:
    with ProcessPoolExecutor(1, get_context("spawn"), logging.disable, (logging.WARNING,)) as pool:
        return pool.submit(function, *arguments).result()


def compare(step: Step, folders: dict[int, Path], rounds: int) -> list[str]:
    """A table's cells for a step: the median seconds of both cohorts, their ratio, and the peak memory.

    The small cohort runs before and after each run of the large one, so that both meet the same load on the machine.
    """
    small, large = folders
    runs: dict[int, list[tuple[float, float]]] = {small: [], large: []}
    for count in [small, large, small] * rounds:
        runs[count].append(in_new_process(measure, step, folders[count], count))
    few, many = (statistics.median(seconds for seconds, _ in runs[count]) for count in folders)
    peak = max(megabytes for _, megabytes in runs[large])
    return [f"{few:.2f}", f"{many:.1f}", f"{many / few:.1f}", f"{peak:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.listing", description=__doc__)
    parser.add_argument("--scans", type=int, default=50_000, help="the large cohort's size; the small one has a tenth")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    counts = (args.scans // 10, args.scans)

    print(f"| Format | Step | {counts[0]:,} scans, CPU s | {counts[1]:,} scans, CPU s | Ratio | Peak memory, MB |")
    print("|---|---|---|---|---|---|")
    for kind in args.kinds:
        with tempfile.TemporaryDirectory() as scratch:
            sample = in_new_process(segment_sample, Path(scratch, "sample"))
            folders = {count: Path(scratch, str(count)) for count in counts}
            for count, folder in folders.items():
                write_scans(folder / "scans", kind, count)
                in_new_process(finish_cohort, folder, sample)
            for title, step in (("First listing", first_listing), ("Resume", resume)):
                print(f"| {' | '.join([kind, title, *compare(step, folders, args.rounds)])} |", flush=True)


if __name__ == "__main__":
    main()

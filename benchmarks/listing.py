"""How listing and resuming a finished cohort grows with its size: `python -m benchmarks.listing`.

The NIfTI scans lie in one folder. The DICOM ones have two slices each, and lie in a folder each or all in one.
Each resume runs in a new process, and must skip every scan.
"""

import argparse
import io
import json
import logging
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


def finish_cohort(folder: Path, sample: Path) -> float:
    """Give each scan a copy of the sample's result, with a record of its own. Returns the listing's CPU seconds."""
    settings = load_settings(None, SETTINGS | {"infer#output_path": folder / "results"})
    start = time.process_time()
    listing = list_paths([folder / "scans"], settings)
    seconds = time.process_time() - start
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
    return seconds


def resume(folder: Path, count: int) -> tuple[float, float]:
    """The CPU seconds from the call to the written summary, and the process's peak memory in MB."""
    logging.disable(logging.WARNING)
    model = InferClass(**SETTINGS, infer={"output_path": folder / "results"})
    start = time.process_time()
    summary = model.batch_infer_everything(input_dir=folder / "scans", label_prompt="liver")
    seconds = time.process_time() - start
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    if [row["outcome"] for row in json.loads(summary.read_text())["scans"]] != ["skipped"] * count:
        raise SystemExit(f"Not exactly {count} scans were skipped.")
    return seconds, megabytes


def in_new_process(function: Callable[..., _Result], *arguments: object) -> _Result:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.listing", description=__doc__)
    parser.add_argument("--scans", type=int, nargs="+", default=[5000, 50000], help="the cohorts' sizes")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        sample = in_new_process(segment_sample, Path(scratch, "sample"))
        print("| Format | Scans | First listing, CPU s | Resume, CPU s | Resume / smallest resume | Peak MB |")
        print("|---|---|---|---|---|---|")
        for kind in args.kinds:
            smallest = None
            for count in args.scans:
                folder = Path(scratch, f"{kind} {count}")
                write_scans(folder / "scans", kind, count)
                first = in_new_process(finish_cohort, folder, sample)
                rounds = [in_new_process(resume, folder, count) for _ in range(args.rounds)]
                seconds = statistics.median(seconds for seconds, _ in rounds)
                peak = max(megabytes for _, megabytes in rounds)
                smallest = smallest or seconds
                cells = [
                    kind,
                    f"{count:,}",
                    f"{first:.1f}",
                    f"{seconds:.1f}",
                    f"{seconds / smallest:.1f}",
                    f"{peak:.0f}",
                ]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

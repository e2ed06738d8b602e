"""Check that a scan can have the DICOM outputs, and list the tags that they copy from it."""

import importlib.util

from ..common.errors import InputError, ResourceError
from ..volumes.volume import DicomSource, Volume

REQUIRED_IDENTITY = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyDate", "StudyTime", "StudyID"),
    *("AccessionNumber", "ReferringPhysicianName", "PositionReferenceIndicator"),
)
"""The tags of the patient and the study that DICOM requires in our files, even if they are empty."""
IDENTITY = (
    *REQUIRED_IDENTITY,
    *("IssuerOfPatientID", "IssuerOfPatientIDQualifiersSequence", "OtherPatientIDsSequence", "PatientAge"),
    *("PatientSize", "PatientWeight", "StudyDescription", "IssuerOfAccessionNumberSequence", "SpecificCharacterSet"),
    *("PatientIdentityRemoved", "DeidentificationMethod", "DeidentificationMethodCodeSequence"),
)
"""All the tags that our files copy from the scan, so that a PACS files them with it."""


def dicom_source(volume: Volume) -> DicomSource:
    """The scan's DICOM series. Raises if it came in another format."""
    if not isinstance(volume.source, DicomSource):
        raise InputError(
            f"{volume} is not DICOM, so dicom_seg and rtstruct have no slices to refer to. "
            "Give the DICOM series, or leave these out of the outputs."
        )
    return volume.source


def check_source(volume: Volume) -> list[str]:
    """Raise if `dicom_seg` and `rtstruct` cannot be written for this scan, or else return warnings about them."""
    source = dicom_source(volume)
    series = source.series
    if importlib.util.find_spec("highdicom") is None:
        raise ResourceError("dicom_seg and rtstruct need another package. Run: pip install highdicom")
    slices = [frame for frame, *_ in series.stack]
    if not all(frame.instance_uid and frame.tags.series_uid and frame.tags.sop_class for frame in slices):
        raise InputError(
            f"{volume} has slices without a series, class or instance UID, so dicom_seg and rtstruct cannot refer to "
            "them. Export the series again, or leave these out of the outputs."
        )
    for keyword in IDENTITY:
        try:
            source.tags.get(keyword)
        except Exception as error:  # pydicom parses values on use, and has no one error for a broken one
            raise InputError(f"{volume} has a damaged {keyword} ({error}). Export the series again.") from error
    uids = {"Study Instance UID": series.tags.study_uid, "Frame of Reference UID": series.tags.frame_of_reference}
    return [
        f"The series has no {name}. The DICOM outputs get a new one, so a PACS may not link them to the scan."
        for name, uid in uids.items()
        if not uid
    ]

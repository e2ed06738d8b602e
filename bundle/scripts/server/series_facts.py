"""What tells one DICOM series from another on the page: its number, description, patient and date."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..volumes.dicom.series import Series
from ..volumes.filesystem import open_filesystem

_LONGEST_TEXT = 64


def describe_choices(upload: Path, choices: Sequence[Series]) -> list[dict[str, Any]]:
    """The facts of each series in an upload. Patients are numbered, since two may lack an ID or share one."""
    from ..volumes.dicom.headers import read_dataset  # It needs pydicom, which is an extra.

    patients = list(dict.fromkeys(series.patient for series in choices))
    described = []
    with open_filesystem(upload) as files:
        for series in choices:
            with files.open(series.stack[0][0].path) as stream:
                facts = describe_series(series, read_dataset(stream, pixels=False))
            if len(patients) > 1:
                number = f"Patient {patients.index(series.patient) + 1}"
                facts["patient"] = ", ".join(filter(None, [number, facts["patient"]]))
            described.append(facts)
    return described


def describe_series(series: Series, tags: Any) -> dict[str, Any]:
    """The fields of `schemas.Series`. `tags` is the header of one of its slices."""
    patient_id = _text(tags, "PatientID")
    date = re.fullmatch(r"(\d{4})(\d\d)(\d\d)", _text(tags, "SeriesDate") or _text(tags, "StudyDate"))
    return {
        "number": series.number,
        "description": series.description,
        "summary": series.summary,
        "patient": f"ID {patient_id}" if patient_id else "",
        "date": "-".join(date.groups()) if date else "",
    }


def _text(tags: Any, keyword: str) -> str:
    try:
        return str(tags.get(keyword) or "").strip()[:_LONGEST_TEXT]
    except Exception:  # pydicom parses values on use, and has no one error for a broken one.
        return ""

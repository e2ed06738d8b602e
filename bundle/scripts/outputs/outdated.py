"""Recognise, from its record alone, a result that a fault of release 87bddeb or earlier may have made wrong.

A DICOM volume that is now made of other slices needs no rule here, since its record no longer matches it.
"""

from .record_file import Record

# Words from a warning of those releases, and what was wrong with the result that got it.
_FAULT_BY_WARNING = {
    "does not look like Hounsfield units": "took values that do not look like Hounsfield units",
    "The scan is blank": "took a blank scan",
    "The result is empty": "found nothing, as it did in scans with shifted values",
    "Following MONAI, pixdim is used": "passed over the scan's sform, which may have swapped left and right",
    "It is kept as a shear in the result's sform": "wrote a label map that ITK cannot open",
}


def is_outdated(record: Record) -> bool:
    """Whether release 87bddeb or an earlier one wrote the record. Those let most shifted and windowed CTs pass."""
    return "findings" not in record


def known_fault(record: Record) -> str | None:
    """Say why a result must be made again, or return None if nothing in its record calls for that."""
    if not is_outdated(record):
        return None
    # Whether the body was shorter than a window is in neither the record nor the header, so all of these are redone.
    if record["settings"].get("pipeline") in ("zoo", "ctmr"):
        return "an earlier release made its result, and padded a short body with zeros"
    for words, fault in _FAULT_BY_WARNING.items():
        if any(words in warning for warning in record.get("warnings", ())):
            return f"an earlier release made its result, and {fault}"
    return None

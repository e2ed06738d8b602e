"""The list of classes that the commands print."""

from . import classes


def class_line(class_id: int, name: str, ctmr: bool) -> str:
    """One class's line: its id, its name, and a note if it is not part of "everything"."""
    note = ""
    if class_id in classes.GROUPS:
        note = f"a group of {len(classes.GROUPS[class_id])} classes"
    elif not classes.is_trained(class_id, ctmr):
        note = "not trained"
    elif not any(class_id in ids for modality, ids in classes.EVERYTHING.items() if ctmr or modality == "CT_BODY"):
        note = "only on request"
    return f"{class_id:3}  {name:34} {note}".rstrip()

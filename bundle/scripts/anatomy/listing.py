"""A class as a line of the list that `vista3d classes` prints."""

from .classes import EVERYTHING
from .table import ClassTable


def class_line(class_id: int, table: ClassTable) -> str:
    """A class's id and name, with a note unless it is part of "everything"."""
    by_default = {*(table.everything or ())}
    if table.ctmr and table.path is None:
        by_default = by_default.union(*EVERYTHING.values())
    note = ""
    if class_id not in table.trained:
        members = table.members(class_id)
        note = f"a group of {len(members)} classes" if len(members) > 1 else "not trained"
    elif class_id not in by_default:
        note = "only on request"
    return f"{class_id:3}  {table.name(class_id):34} {note}".rstrip()

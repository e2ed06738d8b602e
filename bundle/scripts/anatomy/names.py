"""Read the names of label ids from the files that other tools keep them in."""

import csv
import io
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..common import values
from ..common.errors import InputError
from . import classes
from .levels import LEVELS_BY_WORD

LAST_ID = 65535
LONGEST_NAME = 64
_LARGEST_FILE = 32 << 20  # A dataset.json also lists its scans.
_FORMS = 'Give JSON such as {"spleen": 1}, a dataset.json, or a table with the columns id and name.'
_ITKSNAP_ROW = re.compile(r'^\s*(\d+)(?:\s+[\d.]+){6}\s+"(.*)"\s*$', re.MULTILINE)

# VISTA3D's id for each label of the task `total` of TotalSegmentator 2, from 1 to 117.
_TOTALSEGMENTATOR = (
    *(3, 5, 14, 10, 1, 12, 4, 8, 9, 28, 29, 30, 31, 32, 11, 57, 126, 19, 13, 62, 15, 118, 116, 117, 97, 127),
    *range(33, 57),  # Vertebrae.
    *(115, 6, 119, 109, 124, 123, 113, 112, 110, 111, 108, 125, 7, 17, 58, 59, 60, 61),
    *range(87, 97),  # Humerus to hip.
    121,
    *range(98, 108),  # Muscles.
    *(22, 120),
    *range(63, 87),  # Ribs.
    *(122, 114),
)

_Row = tuple[Any, Any, str]
"""An id, a name and a layer, as a file has them."""


def names_from(source: object, setting: str = "names") -> dict[int, str]:
    """Names by id from `vista3d`, `totalsegmentator`, a file, or a mapping between ids and names."""
    if isinstance(source, dict):
        return _checked(setting, _mapping_rows(setting, source.items()))[0]
    word = source.strip().lower() if isinstance(source, str) else None
    if word == "vista3d":
        return dict(classes.class_names())
    if word == "totalsegmentator":
        return {label: classes.class_name(class_id) for label, class_id in enumerate(_TOTALSEGMENTATOR, start=1)}
    path = values.path(setting, source)
    if not path.is_file():
        raise values.refusal(setting, "vista3d, totalsegmentator, or a file of names", str(source))
    return read_names(path)[0]


def read_names(path: Path) -> tuple[dict[int, str], dict[int, int]]:
    """The names by id in a JSON file, a table or an ITK-SNAP label file, and the levels of a table's column `layer`."""
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise InputError(f"{path} is too large for a file of names. {_FORMS}")
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".json" or text.lstrip().startswith(("{", "[")):
            rows = _json_rows(str(path), text)
        else:
            rows = [(label, name, "") for label, name in _ITKSNAP_ROW.findall(text)] or _table_rows(str(path), text)
    except OSError as error:
        raise InputError(f"Cannot read the names in {path}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, csv.Error, RecursionError) as error:
        raise InputError(f"Cannot read the names in {path}: {error}. {_FORMS}") from error
    return _checked(str(path), rows)


class _Pairs(list[tuple[str, Any]]):
    """A JSON object. Unlike a dictionary, it keeps a key that is given twice."""


def _json_rows(source: str, text: str) -> list[_Row]:
    """The rows of a JSON object of names and ids. `source` is what errors call it."""
    pairs = json.loads(text, object_pairs_hook=_Pairs)
    if not isinstance(pairs, _Pairs):
        raise InputError(f"{source} holds a list or a single value, which gives no ids. {_FORMS}")
    # A dataset.json has them under "labels", and our own record under "names".
    nested = [value for key, value in pairs if key in ("labels", "names") and isinstance(value, _Pairs)]
    return _mapping_rows(source, nested[0] if nested else pairs)


def _mapping_rows(source: str, pairs: Iterable[tuple[Any, Any]]) -> list[_Row]:
    """Rows from pairs of a name and an id, in either order."""
    rows = []
    for key, value in pairs:
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        if isinstance(value, list):
            raise InputError(f"{source} makes {key!r} a region of several ids. Give a file with one name for each id.")
        if _is_number(key) and not _is_number(value):
            rows.append((key, value, ""))
        else:
            rows.append((value, key, ""))
    return rows


def _table_rows(source: str, text: str) -> list[_Row]:
    """The rows below the line that has the headings `id` and `name`."""
    for delimiter in "\t,;|":
        lines = [[cell.strip() for cell in line] for line in csv.reader(io.StringIO(text), delimiter=delimiter)]
        for number, line in enumerate(lines):
            headings = [heading.lower() for heading in line]
            if "id" in headings and "name" in headings:
                rows = [dict(zip(headings, cells, strict=False)) for cells in lines[number + 1 :] if any(cells)]
                return [(row.get("id", ""), row.get("name", ""), row.get("layer", "")) for row in rows]
    raise InputError(f"{source} has no line with the headings id and name. {_FORMS}")


def _checked(source: str, rows: Iterable[_Row]) -> tuple[dict[int, str], dict[int, int]]:
    """Check the rows, and return their names and their levels by id. The background is left out."""
    names: dict[int, str] = {}
    levels: dict[int, int] = {}
    for label, given_name, layer in rows:
        class_id = values.integer(f"In {source}, the id of {given_name!r}", label)
        if class_id == 0:  # The background.
            continue
        if not 0 < class_id <= LAST_ID:
            raise values.refusal(f"In {source}, the id of {given_name!r}", f"from 0 to {LAST_ID}", label)
        name = " ".join(str(given_name).split())
        if len(name) > LONGEST_NAME or not name.isprintable() or not any(map(str.isalpha, name)):
            wanted = f"up to {LONGEST_NAME} printable characters with a letter among them"
            raise values.refusal(f"In {source}, the name of id {class_id}", wanted, name[:80])
        if names.setdefault(class_id, name) != name:
            raise InputError(f"{source} gives the id {class_id} to both {names[class_id]!r} and {name!r}. Remove one.")
        if layer:
            word = values.choice(f"In {source}, the layer of {name!r}", layer, LEVELS_BY_WORD)
            levels[class_id] = LEVELS_BY_WORD[word]
    if not names:
        raise InputError(f"{source} names no class. {_FORMS}")
    return dict(sorted(names.items())), levels


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) or str(value).strip().isdecimal()

"""Lists of scans: a JSON datalist, a CSV table, or text with a path on each line."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.errors import InputError
from ..config.files import parse_json
from ..volumes.formats import SCAN_SUFFIXES

LIST_SUFFIXES = (".json", ".csv", ".tsv", ".txt")
_SECTIONS = re.compile(r"train(ing)?|val(id(ation)?)?|test(ing)?", re.IGNORECASE)
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\{|\[\s*["{])')
_COLUMNS = ("image", "scan", "path", "file", "filename", "folder")


@dataclass(frozen=True)
class Listed:
    scan: Path
    series: str | None = None
    left_out: str | None = None
    """Why the entry does not count."""


def read_list(source: Path, root: Path, image_key: str) -> list[Listed]:
    """The entries of a list whose relative paths start from `root`. Any suffix but those of tables and text is JSON."""
    suffix = source.suffix.lower()
    try:
        content = source.read_bytes()
        if suffix not in LIST_SUFFIXES[1:] or _JSON_START.match(content):
            entries = _from_json(parse_json(content), root, image_key)
        else:
            text = content.decode("utf-8-sig")
            entries = _from_lines(text, root) if suffix == ".txt" else _from_table(text, root, image_key)
        if any(b"\0" in os.fsencode(entry.scan) for entry in entries):
            raise InputError("a path holds a NUL character. Save it as UTF-8.")
    except OSError as error:
        raise InputError(f"Cannot read the datalist {source}: {error.strerror}. Check the path.") from error
    except InputError as error:
        raise InputError(f"The datalist {source}: {error}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"The datalist {source} is not UTF-8 text. Save it as UTF-8.") from error
    except UnicodeEncodeError as error:
        raise InputError(
            f"The datalist {source} names {error.object!a}, which is no path in this system's encoding, "
            f"{error.encoding}. Correct it, or set PYTHONUTF8=1."
        ) from error
    except (ValueError, csv.Error) as error:
        raise InputError(
            f"The datalist {source} is not valid {'CSV' if isinstance(error, csv.Error) else 'JSON'}: {error}."
        ) from error
    if not entries:
        raise InputError(f"{source} lists no scan. Put the path of one on each line.")
    return entries


def _from_json(content: Any, root: Path, image_key: str) -> list[Listed]:
    entries = []
    for section, items in (content if isinstance(content, dict) else {"the list": content}).items():
        if items is None or (isinstance(content, dict) and not _SECTIONS.fullmatch(section.strip())):
            reason = f"it is listed under {section!r}, and only training, validation and testing count"
            entries += [Listed(scan, left_out=reason) for scan in _mentioned(items, root, image_key)]
            continue
        for number, item in enumerate(items if isinstance(items, list) else [items], start=1):
            image, series = (_image(item, image_key), item.get("series")) if isinstance(item, dict) else (item, None)
            image = image[0] if isinstance(image, list) and len(image) == 1 else image
            if not isinstance(image, str) or not image.strip() or not isinstance(series, str | int | float | None):
                raise InputError(
                    f'entry {number} of {section} must be like {{"image": "scan.nii.gz"}} or '
                    f'{{"image": "dicom", "series": "venous"}}, not {json.dumps(item)[:80]}.'
                )
            entries.append(Listed(_locate(image, root), _series(series)))
    if all(entry.left_out for entry in entries):
        raise InputError('it lists no scan. Write it as {"testing": [{"image": "scan.nii.gz"}]}.')
    return entries


def _image(item: dict[str, Any], image_key: str) -> Any:
    return item.get(image_key, item.get("image"))


def _mentioned(node: Any, root: Path, image_key: str) -> Iterator[Path]:
    """What looks like a scan in a section that does not count, at any depth."""
    if isinstance(node, dict) and isinstance(image := _image(node, image_key), str):
        yield _locate(image, root)
    elif isinstance(node, dict | list):
        for item in node.values() if isinstance(node, dict) else node:
            yield from _mentioned(item, root, image_key)
    elif isinstance(node, str) and node.strip():
        scan = _locate(node, root)
        if (scan.name.lower().endswith(SCAN_SUFFIXES) and scan.name[0] != ".") or os.path.isdir(scan):  # noqa: PTH112
            yield scan


def _from_lines(text: str, root: Path) -> list[Listed]:
    lines = [line.strip().strip('"') for line in text.splitlines()]
    scans = [(line, _locate(line, root)) for line in lines if line]
    return [Listed(scan) for line, scan in scans if not line.startswith("#") or os.path.lexists(scan)]


def _from_table(text: str, root: Path, image_key: str) -> list[Listed]:
    """The header is the first row that names a column of paths. It also shows which sign parts the cells."""
    tables = [
        [
            [cell.strip() for cell in row]
            for row in csv.reader(io.StringIO(text, None), delimiter=sign, skipinitialspace=True)
        ]
        for sign in ",;\t"
    ]
    headers = (
        (rows, start, header, column)
        for column in (image_key.lower(), *_COLUMNS)
        for rows in sorted(tables, key=lambda rows: -sum(map(len, rows)))
        for start, header in enumerate([cell.lower() for cell in row] for row in rows)
        if column in header
    )
    if (found := next(headers, None)) is None:
        if any(any(row[1:]) for rows in tables for row in rows):
            raise InputError("it has several columns. Head the one that holds the scans' paths with `image`.")
        return _from_lines(text, root)

    rows, start, header, column = found
    for name in (column, "series"):
        if header.count(name) > 1:
            raise InputError(f"it has two columns called {name}. Rename one.")
    if above := next(_mentioned([row[header.index(column) :][:1] for row in rows[:start]], root, image_key), None):
        raise InputError(f"{above} stands above the header, in row {start + 1}. Put the header first.")
    entries = []
    for number, row in enumerate(rows[start + 1 :], start=start + 2):
        cells = dict(zip(header, row, strict=False))
        if cells.get(column):
            entries.append(Listed(_locate(cells[column], root), _series(cells.get("series"))))
        elif any(row):
            raise InputError(f"row {number} has no {column}. Fill it in, or delete the row.")
    return entries


def _series(value: object) -> str | None:
    """pandas writes a column of numbers that has gaps as 3.0 and NaN."""
    text = "" if value is None else str(value).strip()
    return None if text.lower() in ("", "nan") else re.sub(r"^(\d+)\.0$", r"\1", text)


def _locate(image: str, root: Path) -> Path:
    """A listed path, which may come from Windows or have stray spaces."""
    spellings = [root / os.path.expanduser(text) for text in (image, image.strip().replace("\\", "/"))]  # noqa: PTH111
    path = next(filter(os.path.exists, spellings), spellings[0])
    return path.resolve() if ".." in path.parts else path

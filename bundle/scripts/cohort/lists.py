"""Read a list of scans: a JSON datalist, a CSV table, or text with a path on each line."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.errors import InputError
from ..common.urls import Url, is_url, parse_url
from ..config.files import parse_json
from ..volumes.formats import SCAN_SUFFIXES

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
LIST_SUFFIXES = (".json", *_TEXT_SUFFIXES)
_SECTIONS = re.compile(r"train(ing)?|val(id(ation)?)?|test(ing)?", re.IGNORECASE)
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\{|\[\s*["{])')
_PATH_COLUMNS = ("image", "scan", "path", "file", "filename", "folder")
_DELIMITERS = "\t;,"


@dataclass(frozen=True)
class Listed:
    """One entry of a list."""

    scan: Path
    series: str | None = None
    left_out: str | None = None
    """Why the entry does not count."""


def read_list(source: Path, root: Path, image_key: str) -> list[Listed]:
    """The entries of a list whose relative paths start from `root`. Any suffix but those of tables and text is JSON."""
    try:
        entries = _parse(source.read_bytes(), source.suffix.lower(), root, image_key)
        if any(b"\0" in os.fsencode(str(entry.scan)) for entry in entries):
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
    except csv.Error as error:
        raise InputError(f"The datalist {source} is not valid CSV: {error}.") from error
    except ValueError as error:
        raise InputError(f"The datalist {source} is not valid JSON: {error}.") from error
    if not entries:
        raise InputError(f"{source} lists no scan. Put the path of one on each line.")
    return entries


def _parse(content: bytes, suffix: str, root: Path, image_key: str) -> list[Listed]:
    if suffix not in _TEXT_SUFFIXES or _JSON_START.match(content):
        return _from_json(parse_json(content), root, image_key)
    text = content.decode("utf-8-sig")
    if suffix == ".txt":
        return _from_lines(text, root)
    return _from_table(text, root, image_key)


def _from_json(content: Any, root: Path, image_key: str) -> list[Listed]:
    has_sections = isinstance(content, dict)
    sections = content if has_sections else {"the list": content}
    entries = []
    for section, items in sections.items():
        if items is None or (has_sections and not _SECTIONS.fullmatch(section.strip())):
            reason = f"it is listed under {section!r}, and only training, validation and testing count"
            entries += [Listed(scan, left_out=reason) for scan in _mentioned_scans(items, root, image_key)]
            continue
        for number, item in enumerate(items if isinstance(items, list) else [items], start=1):
            entries.append(_from_item(item, f"entry {number} of {section}", root, image_key))
    if all(entry.left_out for entry in entries):
        raise InputError('it lists no scan. Write it as {"testing": [{"image": "scan.nii.gz"}]}.')
    return entries


def _from_item(item: Any, position: str, root: Path, image_key: str) -> Listed:
    """Read one item of a JSON list: a path, or an object that has one. `position` names it in a message."""
    image = item
    series = None
    if isinstance(item, dict):
        image = _image(item, image_key)
        series = item.get("series")
    if isinstance(image, list) and len(image) == 1:
        image = image[0]
    if not isinstance(image, str) or not image.strip() or not isinstance(series, str | int | float | None):
        raise InputError(
            f'{position} must be like {{"image": "scan.nii.gz"}} or '
            f'{{"image": "dicom", "series": "venous"}}, not {json.dumps(item)[:80]}.'
        )
    return Listed(_locate(image, root), _series(series))


def _image(item: dict[str, Any], image_key: str) -> Any:
    return item.get(image_key, item.get("image"))


def _mentioned_scans(node: Any, root: Path, image_key: str) -> Iterator[Path]:
    """Yield what looks like the path of a scan, at any depth of a JSON value."""
    if isinstance(node, dict) and isinstance(_image(node, image_key), str):
        yield _locate(_image(node, image_key), root)
    elif isinstance(node, dict | list):
        for item in node.values() if isinstance(node, dict) else node:
            yield from _mentioned_scans(item, root, image_key)
    elif isinstance(node, str) and node.strip():
        has_suffix = node.strip().lower().endswith(SCAN_SUFFIXES) and not Path(node.strip()).name.startswith(".")
        is_local = not is_url(node) and not isinstance(root, Url)
        if has_suffix or (is_local and os.path.isdir(_locate(node, root))):  # noqa: PTH112 - Path's raises
            yield _locate(node, root)


def _from_lines(text: str, root: Path) -> list[Listed]:
    lines = [line.strip().strip('"') for line in text.splitlines()]
    return [Listed(_locate(line, root)) for line in lines if line and not _is_comment(line, root)]


def _is_comment(line: str, root: Path) -> bool:
    """A line that starts with `#` is a comment, unless a file has that name."""
    if not line.startswith("#"):
        return False
    path = _locate(line, root)
    return not (path.exists() if isinstance(path, Url) else os.path.lexists(path))


def _from_table(text: str, root: Path, image_key: str) -> list[Listed]:
    """Read a table, whose header is the first row that names a column of paths."""
    lines = io.StringIO(text, newline=None).readlines()
    heading = _find_heading(lines, [image_key.lower(), *_PATH_COLUMNS])
    if heading is None:
        if any(any(row[1:]) for delimiter in _DELIMITERS for row in _rows(lines, delimiter)):
            raise InputError("it has several columns. Head the one that holds the scans' paths with `image`.")
        return _from_lines(text, root)

    column, start, delimiter = heading
    header, *rows = _rows(lines[start:], delimiter)
    header = [cell.lower() for cell in header]
    if column not in header:
        raise InputError(f"its header, in row {start + 1}, mixes commas, semicolons or tabs. Use only one of them.")
    for name in (column, "series"):
        if header.count(name) > 1:
            raise InputError(f"it has two columns called {name}. Rename one.")
    above = [dict(zip(header, row, strict=False)).get(column) for row in _rows(lines[:start], delimiter)]
    for scan in _mentioned_scans(above, root, image_key):
        raise InputError(f"{scan} stands above the header, in row {start + 1}. Put the header first.")

    entries = []
    for number, row in enumerate(rows, start=start + 2):
        cells = dict(zip(header, row, strict=False))
        if cells.get(column):
            entries.append(Listed(_locate(cells[column], root), _series(cells.get("series"))))
        elif any(row):
            raise InputError(f"row {number} has no {column}. Fill it in, or delete the row.")
    return entries


def _find_heading(lines: Sequence[str], columns: Sequence[str]) -> tuple[str, int, str] | None:
    """The first of `columns` that fills a cell, the index of the first line on which it does, and the delimiter.

    Only that cell and its borders are sniffed: titles, ragged rows and headings such as `dose, mGy` would mislead.
    """
    for column in columns:
        cell = re.compile(rf'(^|[{_DELIMITERS}])[^\S\t]*"?\s*{re.escape(column)}\s*"?\s*($|[{_DELIMITERS}])', re.I)
        for index, line in enumerate(lines):
            if match := cell.search(line):
                sample = match[0].replace('"', "")
                is_only_column = not set(sample) & set(_DELIMITERS)
                return column, index, "," if is_only_column else csv.Sniffer().sniff(sample, _DELIMITERS).delimiter
    return None


def _rows(lines: Sequence[str], delimiter: str) -> list[list[str]]:
    return [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]


def _series(value: object) -> str | None:
    """The text of a `series` cell. pandas writes a column of numbers that has gaps as 3.0 and NaN."""
    text = "" if value is None else str(value).strip()
    if text.lower() in ("", "nan"):
        return None
    return re.sub(r"^(\d+)\.0$", r"\1", text)


def _locate(image: str, root: Path) -> Path:
    """The path or URL of a listed scan. The text may come from Windows, or have stray spaces."""
    cleaned = image.strip().replace("\\", "/")
    if is_url(cleaned):
        return parse_url(cleaned)
    if isinstance(root, Url):
        return Path(cleaned) if cleaned.startswith("/") else parse_url(f"{root}/{cleaned}")
    spellings = [root / os.path.expanduser(text) for text in (image, cleaned)]  # noqa: PTH111
    path = next(filter(os.path.exists, spellings), spellings[0])
    return path.resolve() if ".." in path.parts else path

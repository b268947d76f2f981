"""Class names from a list, a table or JSON, as editors and spreadsheets save them."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.file_kinds import check_file, file_kind, parsing, unreadable
from normfold.runtime.base.files import StrPath
from normfold.runtime.base.limits import MAX_TEXT_BYTES, check_limit

_WANTED = ("a text file of class names", "text")
_NAME_HEADING = re.compile(
    r"(?i)((class|label|category|display)[ _]?)?names?|class(es)?|labels?|categor(y|ies)"
)
_NUMBER = re.compile(r"\d{1,9}(\.0+)?")
_NUMBERED_LINE = re.compile(r"(\d{1,9})[ :.,;|]\s*(\D.*)")
_TITLE_ROWS = 5

Table = list[list[str]]


def read_class_names(path: StrPath) -> list[str]:
    """The names in the order of their classes. Names may hold commas, as ImageNet's do."""
    path = Path(path)
    check_file(path)
    check_limit(f"'{path}'", path.stat().st_size, "bytes", MAX_TEXT_BYTES)
    if file_kind(path) in ("zip", "xls"):
        raise NormfoldError(f"'{path}' is a workbook or an archive; save the names as CSV or text.")
    text = _text(path)
    with parsing(path, *_WANTED):
        names = (_from_json if path.suffix.lower() == ".json" else _from_text)(text, path)
    if not names:
        raise NormfoldError(f"'{path}' holds no class names.")
    if any("\0" in name for name in names):
        raise unreadable(path, *_WANTED)
    if "" in names:
        raise NormfoldError(f"Class {names.index('')} of '{path}' has no name.")
    return [plain_name(name) for name in names]


def plain_name(name: str) -> str:
    """One spelling for look-alikes: macOS parts accents, and web pages bring hard spaces."""
    return unicodedata.normalize("NFC", " ".join(name.split()) or name)


def _text(path: Path) -> str:
    """Unicode only: nothing in a short list tells one of Windows' code pages from another."""
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        if file_kind(path) not in (None, "text"):
            raise unreadable(path, *_WANTED) from error
        line = error.object.count(b"\n", 0, error.start) + 1
        raise NormfoldError(
            f"Line {line} of '{path}' is not Unicode text (byte {error.object[error.start]:#x}); "
            'save the file as UTF-8, which Excel calls "CSV UTF-8".'
        ) from error


def _from_json(text: str, path: Path) -> list[str]:
    """A list, number to name, name to number, or a Hugging Face configuration."""
    try:
        content = json.loads(text)
    except ValueError as error:
        raise NormfoldError(f"'{path}' is not valid JSON: {error}.") from error
    if isinstance(content, dict):
        content = content.get("id2label", content)
    if isinstance(content, dict):
        if all(isinstance(item, int) for item in content.values()):
            content = _in_order([str(n) for n in content.values()], list(content), path)
        elif all(map(_NUMBER.fullmatch, content)):
            content = _in_order(list(content), list(content.values()), path)
    if isinstance(content, list):
        # Keras pairs each name with its WordNet id.
        names = [item[-1] if isinstance(item, list) and item else item for item in content]
        if all(isinstance(name, str | int) for name in names):
            return [str(name) for name in names]
    raise NormfoldError(f"'{path}' is neither a list of names nor a mapping from numbers to names.")


def _from_text(text: str, path: Path) -> list[str]:
    lines = [line for line in re.split(r"[\r\n]+", text) if line.strip()]
    usual = [mark for mark in "\t;," if sum(mark in line for line in lines) * 2 > len(lines)]
    if path.suffix.lower() in (".csv", ".tsv") or "\t" in usual:
        rows = [line for line in lines if not re.fullmatch("sep=.", line)]  # Excel's hint.
        # With no usual mark there is one column, and any comma in it is part of a name.
        return _from_table(_cells(rows, usual[0] if usual else "\t", path), path)
    lines = [line.strip() for line in lines]
    if len(lines) == 1:
        return _from_table(_cells(lines, ",", path), path)
    pairs = [match.groups() for line in lines if (match := _NUMBERED_LINE.fullmatch(line))]
    if [int(number) for number, _ in pairs] == list(range(len(lines))):
        lines = [name for _, name in pairs]
    return [_unquoted(line) for line in lines]


def _unquoted(name: str) -> str:
    """A spreadsheet quotes a name that has a comma, even when it saves plain text."""
    quoted = re.fullmatch(r'"((?:[^"]|"")+)"', name)
    return quoted[1].replace('""', '"') if quoted else name


def _cells(lines: Sequence[str], delimiter: str, path: Path) -> Table:
    """The rows that have anything in them, all as wide as the widest."""
    reader = csv.reader(io.StringIO("\n".join(lines)), delimiter=delimiter, skipinitialspace=True)
    rows = [cells for row in reader if any(cells := [cell.strip() for cell in row])]
    width = max(map(len, rows), default=0)
    check_limit(f"'{path}'", width * len(rows), "cells", MAX_TEXT_BYTES)
    return [row + [""] * (width - len(row)) for row in rows]


def _from_table(rows: Table, path: Path) -> list[str]:
    headings, rows = _without_heading(rows)
    if len(rows) == 1 and not headings:
        return [cell for cell in rows[0] if cell]
    columns = {at: list(cells) for at, cells in enumerate(zip(*rows, strict=True)) if any(cells)}
    numbers = [at for at, cells in columns.items() if all(map(_NUMBER.fullmatch, cells))]
    headed = [at for at, heading in enumerate(headings) if _NAME_HEADING.fullmatch(heading)]
    if not columns or (headed and columns.keys().isdisjoint(headed)):
        return []
    texts = [at for at in columns if at not in numbers] or list(columns)
    named = [at for at in texts if at in headed]
    named = [at for at in named if headings[at].lower() == "name"] or named or texts
    # Where a spreadsheet parts cells with ";", it does not quote a comma.
    overflows = not any(headings[named[0] + 1 :]) and not all(columns[texts[-1]])
    if overflows:
        names = [", ".join(filter(None, row[named[0] :])) for row in rows]
    elif len(named) == 1:
        names = columns[named[0]]
    else:
        raise NormfoldError(
            f"Cannot tell which column of '{path}' has the class names; head that one 'name'."
        )
    order = [at for at in numbers if at not in named]
    return _in_order(columns[order[0]], names, path) if order else names


def _without_heading(rows: Table) -> tuple[list[str], Table]:
    """The headings, if there are any, and the rows below them. A title may stand above."""
    for place, row in enumerate(rows[:_TITLE_ROWS]):
        if any(map(_NUMBER.fullmatch, row)):
            numbered = all(any(map(_NUMBER.fullmatch, below)) for below in rows[place:])
            if place and numbered and all(sum(map(bool, r)) > 1 for r in rows[place:]):
                return rows[place - 1], rows[place:]
            break
        # Below the first row, a lone "label" or "name" could be a class.
        if any(map(_NAME_HEADING.fullmatch, row)) and (not place or sum(map(bool, row)) > 1):
            return row, rows[place + 1 :]
    return [], rows


def _in_order(numbers: Sequence[str], names: Sequence[Any], path: Path) -> list[Any]:
    ranked = sorted(zip((int(float(n)) for n in numbers), range(len(names)), strict=True))
    first = int(bool(ranked) and ranked[0][0] > 0)
    for expected, (number, _) in enumerate(ranked, start=first):
        if number != expected:
            raise NormfoldError(
                f"'{path}' numbers its classes, but has {number} where {expected} should be; "
                "give every class one name."
            )
    return [names[place] for _, place in ranked]

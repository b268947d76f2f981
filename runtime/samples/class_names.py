"""Class names from a list, a table or JSON, as editors and spreadsheets save them."""

import csv
import io
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from normfold.runtime.errors import NormfoldError
from normfold.runtime.file_kinds import check_file, file_kind, parsing, unreadable
from normfold.runtime.limits import MAX_TEXT_BYTES, check_limit

_WANTED = ("a text file of class names", "text")
_TABLES = (".csv", ".tsv")
_NAME_HEADING = re.compile(
    r"(?i)((class|label|category|display)[ _]?)?names?|class(es)?|labels?|categor(y|ies)"
)
_NUMBER = re.compile(r"\d{1,9}(\.0+)?")

Table = list[list[str]]


def read_class_names(path: str | os.PathLike[str]) -> list[str]:
    """The names in the order of their classes. Names may hold commas, as ImageNet's do."""
    path = Path(path)
    check_file(path)
    check_limit(f"'{path}'", path.stat().st_size, "bytes", MAX_TEXT_BYTES)
    if file_kind(path) == "zip":
        raise NormfoldError(f"'{path}' is a workbook or an archive; save the names as CSV or text.")
    # Few encodings and no limit on oddness: a list of names is too short to judge as prose.
    encodings = ["utf_8", "utf_16", "cp1252"]
    decoded = from_bytes(path.read_bytes(), cp_isolation=encodings, threshold=100).best()
    text = str(decoded).removeprefix("\ufeff").replace("\N{NO-BREAK SPACE}", " ")
    if decoded is None or "\0" in text:
        raise unreadable(path, *_WANTED)
    if path.suffix.lower() == ".json":
        try:
            names = _from_json(json.loads(text), path)
        except (ValueError, RecursionError) as error:
            raise NormfoldError(f"'{path}' is not valid JSON: {error}.") from error
    else:
        with parsing(path, *_WANTED):
            names = _from_text(text, path)
    if not names:
        raise NormfoldError(f"'{path}' holds no class names.")
    return names


def _from_json(content: Any, path: Path) -> list[str]:
    """A list, number to name, name to number, or a Hugging Face configuration."""
    if isinstance(content, dict):
        content = content.get("id2label", content)
    if isinstance(content, dict):
        if all(isinstance(item, int) for item in content.values()):
            content = {str(number): name for name, number in content.items()}
        if all(map(_NUMBER.fullmatch, content)):
            content = _in_order(list(content), list(content.values()), path)
    if isinstance(content, list):
        # Keras pairs each name with its WordNet id.
        names = [item[-1] if isinstance(item, list) and item else item for item in content]
        if all(isinstance(name, str | int) for name in names):
            return [str(name) for name in names]
    raise NormfoldError(f"'{path}' is neither a list of names nor a mapping from numbers to names.")


def _from_text(text: str, path: Path) -> list[str]:
    lines = [line for line in re.split(r"[\r\n]+", text.rstrip("\x1a")) if line.strip()]
    if lines and re.fullmatch(r"sep=.", lines[0]):  # Excel's hint.
        del lines[0]
    is_table = path.suffix.lower() in _TABLES
    for delimiter in "\t;,|":
        if sum(delimiter in line for line in lines) * 2 <= len(lines):
            continue
        if (names := _from_table(_cells(lines, delimiter), path, is_table)) is not None:
            return names
    numbered = [re.fullmatch(r"\s*(\d{1,9})[\s:.]\s*(\D.*?)\s*", line) for line in lines]
    pairs = [match.groups() for match in numbered if match]
    if len(pairs) == len(lines) > 1 and [int(n) for n, _ in pairs] == list(range(len(pairs))):
        return [name for _, name in pairs]
    names = [name for line in lines if (name := _unquoted(line.strip()))]
    return names[1:] if is_table and names and _NAME_HEADING.fullmatch(names[0]) else names


def _unquoted(name: str) -> str:
    """A spreadsheet quotes a name that has a comma, even when it saves plain text."""
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', name)
    return quoted[1].replace('""', '"').strip() if quoted else name


def _cells(lines: Sequence[str], delimiter: str) -> Table:
    """The rows that have anything in them, all as wide as the widest."""
    reader = csv.reader(io.StringIO("\n".join(lines)), delimiter=delimiter, skipinitialspace=True)
    rows = [cells for row in reader if any(cells := [cell.strip() for cell in row])]
    width = max(map(len, rows), default=0)
    check_limit("The table of class names", width * len(rows), "cells", MAX_TEXT_BYTES)
    return [row + [""] * (width - len(row)) for row in rows]


def _from_table(rows: Table, path: Path, is_table: bool) -> list[str] | None:
    """The names, or None if the delimiter is only part of them."""
    if len(rows) == 1:
        return [cell for cell in rows[0] if cell]
    headings: list[str] = []
    for place, row in enumerate(rows[:10]):  # A title may stand above the headings.
        if (is_table or sum(map(bool, row)) > 1) and any(map(_NAME_HEADING.fullmatch, row)):
            if not any(map(_NUMBER.fullmatch, row)):
                headings, rows = row, rows[place + 1 :]
            break
    columns = {at: cells for at, cells in enumerate(zip(*rows, strict=True)) if any(cells)}
    numbers = [at for at, cells in columns.items() if all(map(_NUMBER.fullmatch, cells))]
    texts = [at for at in columns if at not in numbers]
    headed = [at for at in texts if headings and _NAME_HEADING.fullmatch(headings[at])]
    if len(columns) == 1:
        return list(*columns.values())
    if len(named := headed or texts) == 1:
        names = columns[named[0]]
        if not all(names):
            raise NormfoldError(f"Class {names.index('')} of '{path}' has no name.")
        return _in_order(columns[numbers[0]], names, path) if numbers else list(names)
    if numbers == [0] and not headings:  # Commas in names that nobody quoted.
        return _in_order(columns[0], [", ".join(filter(None, row[1:])) for row in rows], path)
    if is_table and (headings or all(all(cells) for cells in columns.values())):
        raise NormfoldError(
            f"Cannot tell which column of '{path}' has the class names; head that one 'name'."
        )
    return None


def _in_order(numbers: Sequence[str], names: Sequence[Any], path: Path) -> list[Any]:
    ranked = sorted(zip((int(float(n)) for n in numbers), range(len(names)), strict=True))
    first = min(ranked[0][0], 1) if ranked else 0
    for expected, (number, _) in enumerate(ranked, start=first):
        if number != expected:
            raise NormfoldError(
                f"'{path}' numbers its classes, but has {number} where {expected} should be; "
                "give every class one name."
            )
    return [names[place] for _, place in ranked]

"""Class names from a list, a table or a mapping. Numbers in the file decide their order."""

import ast
import csv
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
_LITERAL = re.compile(r"""\s*(?:\w+ *= *)?(?=[\[{]\s*["'\d])""")
_SYNSET = re.compile(r"^n\d{8}[ \t,;:]+(?=\S)")
_NUMBER = re.compile(r"\d{1,9}(\.0+)?")
_NUMBER_FIRST = re.compile(r"(?P<number>\d{1,9})(?:[:.,;|)]?\s+|[:.](?!\d)|[,;|])(?P<name>.+)")
_NUMBER_LAST = re.compile(r"(?P<name>.*?[^\s:,;])[\s:,;]+(?P<number>\d{1,9})")
_CLASS = "(?:class(?:es)?|labels?|categor(?:y|ies))"
_NAME_HEADING = re.compile(rf"(?i)(({_CLASS}|display)[ _]?)?names?|{_CLASS}")
_ID_HEADING = re.compile(rf"(?i)id|{_CLASS}([ _]?(id|idx|index|no|number))?")
_TITLE_ROWS = 5


def read_class_names(path: StrPath) -> list[str]:
    """The names in the order of their classes. Names may hold commas, as ImageNet's do."""
    check_file(path := Path(path))
    check_limit(f"'{path}'", path.stat().st_size, "bytes", MAX_TEXT_BYTES)
    if file_kind(path) in ("zip", "xls"):
        raise NormfoldError(f"'{path}' is a workbook or an archive; save the names as CSV or text.")
    data, suffix = path.read_bytes(), path.suffix.lower()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        fault = f"Line {line} of '{path}' is not Unicode text"
        raise NormfoldError(f'{fault}; save the file as UTF-8 ("CSV UTF-8" in Excel).') from error
    if "\0" in text:
        raise unreadable(path, *_WANTED)
    lines = [_SYNSET.sub("", line) for line in re.split("[\r\n]", text) if line.strip()]
    marks = [mark for mark in "\t;," if 2 * sum(mark in line for line in lines) > len(lines)]
    with parsing(path, *_WANTED):
        if (literal := _LITERAL.match(text)) or suffix == ".json":
            names = _from_literal(text[literal.end() if literal else 0 :], path)
        elif suffix in (".csv", ".tsv") or "\t" in marks or len(lines) == 1:
            names = _from_table(lines, marks[0] if marks else "\t", path)
        else:
            names = _from_lines([line.strip() for line in lines], path)
    if not any(names):
        raise NormfoldError(f"'{path}' holds no class names.")
    if "" in names:
        raise NormfoldError(f"Class {names.index('')} of '{path}' has no name.")
    return [plain_name(name) for name in names]


def plain_name(name: str) -> str:
    """One spelling for look-alikes: macOS parts accents, and web pages bring hard spaces."""
    return unicodedata.normalize("NFC", " ".join(name.split()) or name)


def _from_literal(text: str, path: Path) -> list[str]:
    """A list, number to name, name to number, or a Hugging Face configuration."""
    try:
        content = (json.loads if path.suffix.lower() == ".json" else ast.literal_eval)(text)
    except (SyntaxError, ValueError) as error:
        raise NormfoldError(f"'{path}' is not valid JSON or Python: {error}.") from error
    if isinstance(content, dict):
        content = content.get("id2label", content)
        if all(isinstance(item, int) for item in content.values()):
            content = _in_order(list(content.values()), list(content), path)
        elif all(_NUMBER.fullmatch(str(key)) for key in content):
            content = _in_order(list(content), list(content.values()), path)
    if isinstance(content, list):  # Keras pairs each name with its synset.
        names = [i[1] if re.match(r"\['n\d+', ", repr(i)) else i for i in content]
        if all(isinstance(name, str | int) for name in names):
            return [str(name) for name in names]
    raise NormfoldError(f"'{path}' is neither a list of names nor a mapping from numbers to names.")


def _from_lines(lines: list[str], path: Path) -> list[str]:
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST):
        found = [match for line in lines if (match := pattern.fullmatch(line))]
        numbers, names = [int(m["number"]) for m in found], [m["name"] for m in found]
        # The numbers belong to the names in "20 mph", and where little else tells them apart.
        if 2 * len(found) > len(lines) and min(numbers) < 2 and len(set(names)) > 0.7 * len(names):
            if odd := [line for line in lines if not pattern.fullmatch(line)]:
                raise _unclear(path, f"most lines are numbered, but not '{odd[0]}'")
            lines = _in_order(numbers, names, path)
            break
    # A spreadsheet quotes a name that has a comma, even when it saves plain text.
    return [next(csv.reader([n]))[0] if re.fullmatch('"([^"]|"")+"', n) else n for n in lines]


def _from_table(lines: list[str], delimiter: str, path: Path) -> list[str]:
    lines = [f"{line}\n" for line in lines if not re.fullmatch("sep=.", line)]  # Excel's hint.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    headings, rows = _without_heading(
        [[c.strip() for c in r] for r in reader if "".join(r).strip()]
    )
    if len(rows) == 1 and not headings:
        return [cell for cell in rows[0] if cell]
    width = max(map(len, [headings, *rows]))
    check_limit(f"'{path}'", width * len(rows), "cells", MAX_TEXT_BYTES)
    heads, *rows = (row + [""] * (width - len(row)) for row in (headings, *rows))
    columns = {at: list(cells) for at, cells in enumerate(zip(*rows, strict=True)) if any(cells)}
    numbers = [at for at, cells in columns.items() if 2 * _count_numbers(cells) > len(cells)]
    if not numbers and len(headings) < 2 and not re.search(r"[\t;]|,\S", "".join(lines)):
        return [", ".join(filter(None, row)) for row in rows]  # One column, with commas in names.
    named = [at for at in range(width) if heads[at].lower() == "name"]
    texts = [at for at in columns if at not in numbers] or list(columns)
    named = named or [at for at in texts if _NAME_HEADING.fullmatch(heads[at])] or texts
    if len(named) != 1 or any(headings and at > named[0] and not heads[at] for at in columns):
        raise _unclear(path, "which column has the names (head it 'name', and quote commas)")
    names, numbers = columns.get(named[0], []), [at for at in numbers if at not in named]
    row_index = bool(headings) and re.fullmatch("(Unnamed: 0)?", heads[0]) and 0 in numbers
    ids = [at for at in numbers if _ID_HEADING.fullmatch(heads[at])]
    ids = ids or [at for at in numbers if not (row_index and at == 0)]
    ids = [at for at in ids if {"0", "1"} & set(columns[at])] or ids  # Not a count of samples.
    orders = [_in_order(columns[at], names, path) for at in ids or numbers] if names else []
    if any(order != (orders[0] if ids else names) for order in orders):
        raise _unclear(path, "it gives two orders (head the class numbers 'id')")
    return orders[0] if orders else names


def _without_heading(rows: list[list[str]]) -> tuple[list[str], list[list[str]]]:
    """The headings, if there are any, and the rows below them. A title may stand above."""
    for place, row in enumerate(rows[:_TITLE_ROWS]):
        wide = sum(map(bool, row)) > 1
        if _count_numbers(row) and (place or row[0]):  # pandas heads unnamed columns ",0".
            title = rows[place - 1] if sum(map(bool, rows[place - 1][1:])) else []
            return (title, rows[place:]) if place and wide else ([], rows)
        if any(map(_NAME_HEADING.fullmatch, row)) and (wide or not place):
            return row, rows[place + 1 :]
    return [], rows


def _count_numbers(cells: Sequence[str]) -> int:
    return sum(_NUMBER.fullmatch(cell) is not None for cell in cells)


def _in_order(numbers: Sequence[Any], names: Sequence[Any], path: Path) -> list[Any]:
    places = {int(float(n)): at for at, n in enumerate(numbers) if _NUMBER.fullmatch(str(n))}
    wanted = range(len(names)) if 0 in places else range(1, len(names) + 1)
    if missing := [number for number in wanted if number not in places]:
        raise _unclear(path, f"it numbers its classes, but has no class {missing[0]}")
    return [names[places[number]] for number in wanted]


def _unclear(path: Path, why: str) -> NormfoldError:
    return NormfoldError(f"'{path}' is unclear: {why}. Mend it, or give a JSON list of names.")

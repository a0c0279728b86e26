"""Class names, from the kinds of file that people keep them in.

A name in the wrong place makes every answer wrong, so whatever is ambiguous is refused.
"""

import ast
import csv
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pixrelay.errors import StartupError, quoted

_NUMBERED_LINE = re.compile(r"(\d+)\s*[\s:,;]\s*(\S.*)")
_WORDNET_ID = re.compile(r"n\d{8}\b")
_LITERAL = re.compile(r"""\s*(\[\s*["'{\[]|\{\s*["'\d])""")
# A table's headings, the likeliest first.
_NAME_HEADINGS = ("displayname", "classname", "labelname", "name", "label", "class", "category")
_INDEX_HEADINGS = ("index", "idx", "classindex", "classid", "labelid", "id", "label", "class")


def read_text(path: Path) -> str:
    """The file's text, whichever Unicode encoding an editor saved it in."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise StartupError(f"{path}: byte {error.start} is not UTF-8; save it as UTF-8") from None
    except OSError as error:
        raise StartupError(f"{path}: {error.strerror}") from None


def read_labels(path: Path) -> tuple[str, ...]:
    text = re.sub(r"\r\n?", "\n", read_text(path)).rstrip("\x1a")
    try:
        if not text.strip():
            raise ValueError("the file is empty")
        if path.suffix.lower() == ".json" or _LITERAL.match(text):
            return labels_from(_parse(text))
        if path.suffix.lower() in (".csv", ".tsv"):
            return _from_table(text)
        return _from_lines(text.rstrip().split("\n"))
    except (ValueError, csv.Error) as error:
        raise StartupError(f"{path}: {error}") from None


def _parse(text: str) -> Any:
    """JSON, or what Python prints, as in the ImageNet list that tutorials pass around."""
    try:
        return json.loads(text, object_pairs_hook=_once_each)
    except json.JSONDecodeError as error:
        try:
            return ast.literal_eval(text.strip())
        except (SyntaxError, ValueError, TypeError):
            raise ValueError(f"not valid JSON: {error}") from None


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{quoted(key)} is there twice")
        mapping[key] = value
    return mapping


def labels_from(value: Any) -> tuple[str, ...]:
    """A list of names, a map of index to name or of name to index, or a config with `id2label`."""
    if isinstance(value, dict):
        value = value.get("id2label", value)
    if isinstance(value, dict):
        # Names can be numbers too: ImageFolder's {"10": 0, "2": 1} has its indexes on the right.
        by_value = all(type(index) is int for index in value.values())
        if not by_value and all(map(_is_index, value)):
            value = _by_index(list(value.items()))
        elif all(map(_is_index, value.values())):
            value = _by_index([(index, name) for name, index in value.items()])
    if not isinstance(value, list) or not value:
        raise ValueError(f"expected a list of names or a map of index to name, got {quoted(value)}")
    return tuple(_name(index, name) for index, name in enumerate(value))


def _name(index: int, name: Any) -> str:
    match name:
        case [str(), str() as paired]:  # TorchServe's index_to_name.json has an id before it
            return paired
        case str() | int() if type(name) is not bool and str(name).strip():
            return str(name)
    raise ValueError(f"label {index}: expected a name, got {quoted(name)}")


def _is_index(value: Any) -> bool:
    return re.fullmatch(r"[0-9]{1,9}(\.0+)?", str(value).strip()) is not None


def _by_index(pairs: Sequence[tuple[Any, Any]]) -> list[Any]:
    names = {int(float(index)): name for index, name in pairs}
    for index in range(len(pairs)):
        if index not in names:
            raise ValueError(f"there is no label {index}; number the classes from 0, once each")
    return [names[index] for index in range(len(pairs))]


def _from_lines(lines: list[str]) -> tuple[str, ...]:
    lines = [line.strip() for line in lines]
    numbered = [match for line in lines if (match := _NUMBERED_LINE.fullmatch(line))]
    indexes = sorted(int(match[1]) for match in numbered)
    # Names may begin with numbers ("20 km/h"), but not with these.
    if len(numbered) == len(list(filter(None, lines))) and indexes[:2] in ([0, 1], [1, 2]):
        lines = _by_index([(match[1], match[2]) for match in numbered])
    if "" in lines:  # skipping it or keeping it would shift every later class for someone
        raise ValueError(f"line {lines.index('') + 1} is empty; write one name a line")
    return tuple(
        line[match.end() :].strip(" \t,:") or line if (match := _WORDNET_ID.match(line)) else line
        for line in lines
    )


def _from_table(text: str) -> tuple[str, ...]:
    text = re.sub(r"\Asep=.\n", "", text).rstrip()  # Excel's hint
    readings = [_rows(text, delimiter) for delimiter in "\t;|,"]
    # A delimiter is in every row; a name may hold one of the others.
    rows = max(readings, key=lambda rows: sum(len(row) > 1 for row in rows))
    for number, row in enumerate(rows):
        headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in row]
        if set(headings) & {*_NAME_HEADINGS, *_INDEX_HEADINGS} and not any(map(_is_index, row)):
            if number and len(row) == 1:  # in a wider table, the rows above are a title
                raise ValueError(f"row {number + 1} may be a header; put the header in row 1")
            return _from_columns(rows[number + 1 :], headings)
    return _from_columns(rows, [])


def _rows(text: str, delimiter: str) -> list[list[str]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in reader]


def _from_columns(rows: list[list[str]], headings: list[str]) -> tuple[str, ...]:
    filled = [row for row in rows if any(row)]
    width = max(map(len, filled), default=0)
    columns = [[row[at] if at < len(row) else "" for row in filled] for at in range(width)]
    used = [at for at, cells in enumerate(columns) if any(cells)]
    if headings and any(at >= len(headings) for at in used):
        raise ValueError("a row has more cells than the header; put quotes around its name")
    numbers = [at for at in used if all(map(_is_index, columns[at]))]
    words = [at for at in used if at not in numbers and not _WORDNET_ID.fullmatch(columns[at][0])]

    def headed(among: list[int], wanted: Sequence[str]) -> list[int]:
        found = [at for heading in wanted for at in among if headings[at : at + 1] == [heading]]
        return found[:1] or among

    indexes = headed(numbers, _INDEX_HEADINGS)
    names = headed(words or [at for at in used if at not in indexes], _NAME_HEADINGS)
    match indexes, names:
        case [index], [name]:
            return labels_from(_by_index(list(zip(columns[index], columns[name], strict=True))))
        case [index], [] if headings and headings[index] not in _NAME_HEADINGS:
            raise ValueError("there is no column of names")
        case ([], [name]) | ([name], []) if len(used) == 1 or not _has_numbers(columns):
            if len(filled) < len(rows):
                raise ValueError("a row is empty; remove it, or add a column of indexes")
            return labels_from(columns[name])
    raise ValueError(
        "can't tell which columns hold the indexes and the names; "
        "head them index and name, and leave no other rows among the classes"
    )


def _has_numbers(columns: list[list[str]]) -> bool:
    """Then a column of indexes has a stray row, which would be taken for a class."""
    return any(_is_index(cell) for cells in columns for cell in cells)

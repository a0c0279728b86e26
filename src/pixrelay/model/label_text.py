"""Class names from lines and tables, where only the content tells an index from a name."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from itertools import dropwhile
from typing import Any

# A comment needs a space and a word, since "#", "#1" and "#ff0000" can be class names.
COMMENT = re.compile(r"^[ \t]*(?:#+|//)[ \t].*[^\W\d].*(?:\s*\n|\Z)", re.MULTILINE)
_TITLE = re.compile(r"(?i)labels|classes|categories|(class|label)[ _]?names?|.*\w\w:")
_BULLET = re.compile(r"[-*•]\s+")
_QUOTED = re.compile(r"""(["'])(.*\w.*)\1""")
_SEPARATOR = r"(?:\s*(?:[-=]>|[:,;=|])\s*|\s+-\s+|\s+)"
_INDEX = r"""(?:(?i:class|label|category|index|idx|id)[ _=]?)?["'(\[#]?(?P<index>\d+)["')\]]?"""
_INDEX_FIRST = re.compile(rf"{_INDEX}(?:\.\s+|{_SEPARATOR})(?P<name>\S.*)")
_INDEX_LAST = re.compile(rf"(?P<name>.+?){_SEPARATOR}[(\[#]?(?P<index>\d+)[)\]]?")
_FIRST_NUMBER = re.compile(r"(\D*)(\d{1,9})(.*)")
_WITH_LATIN_NAME = re.compile(r"[a-z][^,;]*(, [^,;]+)*, [A-Z][a-z]+ [a-z ]+")
_NUMBER_AND_WORD = re.compile(r"\D*\d+ +\w")
_WORDNET_ID = re.compile(r"n\d{8}\b")
# A table's headings, the likeliest first.
_NAME_HEADINGS = ("displayname", "classname", "labelname", "name", "label", "class", "category")
_INDEX_HEADINGS = ("index", "idx", "classindex", "classid", "labelid", "id", "label", "class")


def is_index(value: Any) -> bool:
    return re.fullmatch(r"[0-9]{1,9}(\.0+)?", str(value).strip()) is not None


def counts_from_0(cells: Sequence[Any]) -> bool:
    """Whether these are the numbers 0 to N - 1, in any order."""
    return all(map(is_index, cells)) and sorted(map(float, cells)) == list(range(len(cells)))


def check_direction(pairs: Sequence[tuple[Any, Any]]) -> None:
    """Raises if either side could be the indexes, as when classes are named 0, 1, 10, 2."""
    if all(map(counts_from_0, zip(*pairs, strict=True))):
        numbers = {(float(left), float(right)) for left, right in pairs}
        if numbers != {(right, left) for left, right in numbers}:
            raise ValueError(
                "either side could hold the indexes; list only the names, in the model's order"
            )


def by_index(pairs: Sequence[tuple[Any, Any]]) -> list[Any]:
    names = {int(float(index)): name for index, name in pairs}
    for index in range(len(pairs)):
        if index not in names:
            raise ValueError(f"there is no label {index}; number the classes from 0, once each")
    return [names[index] for index in range(len(pairs))]


def from_lines(text: str) -> list[str]:
    lines = [line.strip() for line in COMMENT.sub("", text).rstrip().split("\n")]
    if not any(lines):
        raise ValueError("the file has only comments")
    if len(lines) > 1 and _TITLE.fullmatch(lines[0]) and not lines[1].endswith(":"):
        del lines[0]
    lines = _without_list_marks(lines)
    if len(lines) == 1 and not _WORDNET_ID.match(lines[0]):
        lines = _one_row(lines[0])
    names = _numbered([line for line in lines if line]) or lines
    if "" in names:  # skipping it or keeping it would shift every later class for someone
        raise ValueError(
            f"line {_first_empty_line(text)} is empty; "
            "write one name a line, and start a title with '# '"
        )
    if names is lines:
        _check_order(names)
    return [_plain(name) for name in names]


def _check_order(names: list[str]) -> None:
    """Raises if the lines seem to hold out-of-order indexes in a form that we don't parse."""
    parts = [m for name in names if (m := _FIRST_NUMBER.fullmatch(name)) and int(m[2]) < len(names)]
    numbers = [int(match[2]) for match in parts]
    # Folders such as 0_cat, 10_eel and 1_dog get their indexes in the order of their names.
    if len(parts) <= len(names) / 2 or names == sorted(names) or numbers == sorted(numbers):
        return
    has_one_form = any(len({match[side] for match in parts}) == 1 for side in (1, 3))
    are_distinct = len({*numbers}) == len(numbers)
    if has_one_form and are_distinct and not _many_collide([m[1] + m[3] for m in parts]):
        raise ValueError(
            "the numbers in the lines may be indexes; write each line as '0: name' if they are, "
            "and otherwise write the names as a JSON list"
        )


def _without_list_marks(lines: list[str]) -> list[str]:
    """Strips a bullet or trailing comma if every line has one. Otherwise it is part of a name."""
    filled = [line for line in lines if line]
    if all(map(_BULLET.match, filled)):
        return [_BULLET.sub("", line, count=1) for line in lines]
    if all(line.endswith((",", ";")) for line in filled[:-1] or filled):
        return [line.rstrip(",; \t") or line for line in lines]
    return lines


def _one_row(line: str) -> list[str]:
    if _WITH_LATIN_NAME.fullmatch(line):
        raise ValueError("the line may be one name or several; put quotes around each name")
    cells = _rows(line, quote="'" if line.startswith("'") else '"')[0]
    if "" in cells:
        raise ValueError(f"name {cells.index('') + 1} of the line is empty")
    if len(cells) == 2 and "0" in cells and not all(map(is_index, cells)):
        cells.remove("0")  # the index of the only class
    return cells


def _numbered(lines: list[str]) -> list[str] | None:
    """The names in the order of their indexes, if the lines have indexes."""
    for pattern in (_INDEX_FIRST, _INDEX_LAST):
        matches = [pattern.fullmatch(line) for line in lines]
        below_title = list(dropwhile(lambda match: match is None, matches))
        pairs = [(int(match["index"]), match["name"]) for match in below_title if match]
        if len(pairs) < max(len(below_title), len(lines) / 2):
            continue
        # Names may hold numbers ("20 km/h", "Boeing 737"), but those don't count up from 0 or 1.
        indexes = sorted(index for index, _ in pairs)
        from_one = len(pairs) == len(lines) and indexes[:2] == [1, 2]
        counts_up = indexes[:2] == [0, 1] or from_one
        if pattern is _INDEX_LAST:
            counts_up &= not from_one or indexes == list(range(1, len(pairs) + 1))
        # In "2 fingers" and "grade 2" the number is part of the name. In "2: fingers" it is not.
        if pattern is _INDEX_LAST or any(map(_NUMBER_AND_WORD.match, lines)):
            counts_up &= not _many_collide([name for _, name in pairs])
        if counts_up:
            check_direction(pairs)
            return by_index(pairs)
    return None


def _many_collide(names: list[str]) -> bool:
    """Whether over a tenth are duplicates. A few are normal: ImageNet has two cranes."""
    counts = Counter(name for name in names if name != "N/A")
    return sum(count for count in counts.values() if count > 1) > len(names) / 10


def _first_empty_line(text: str) -> int:
    filled = COMMENT.sub(lambda comment: "#\n" * comment[0].count("\n"), text)
    return [line.strip() for line in filled.split("\n")].index("") + 1


def _plain(name: str) -> str:
    if in_quotes := _QUOTED.fullmatch(name):
        name = in_quotes[2].replace(in_quotes[1] * 2, in_quotes[1])
    if wordnet_id := _WORDNET_ID.match(name):
        return name[wordnet_id.end() :].strip(" \t,:") or name
    return name


def from_table(text: str) -> list[str]:
    text = re.sub(r"\Asep=.\n", "", text)  # Excel's hint
    rows = _rows(COMMENT.sub("", text).rstrip())
    for number, row in enumerate(rows):
        headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in row]
        if set(headings) & {*_NAME_HEADINGS, *_INDEX_HEADINGS} and not any(map(is_index, row)):
            if number and len(row) == 1:  # in a wider table, the rows above are a title
                raise ValueError(f"row {number + 1} may be a header; put the header in row 1")
            return _from_columns(rows[number + 1 :], headings)
    return from_lines(text) if len(rows) == 1 else _from_columns(rows, [])


def _rows(text: str, quote: str = '"') -> list[list[str]]:
    readings = [
        list(
            csv.reader(
                io.StringIO(text), delimiter=delimiter, quotechar=quote, skipinitialspace=True
            )
        )
        for delimiter in "\t;|,"
    ]
    # The real delimiter is in every row, while the others appear only inside names.
    rows = max(readings, key=lambda rows: sum(len(row) > 1 for row in rows))
    if sum(len(row) > 1 for row in rows) < sum(map(bool, rows)) / 2:
        rows = readings[-1]  # one column, with a semicolon in a name
    return [[cell.strip() for cell in row] for row in rows]


def _from_columns(rows: list[list[str]], headings: list[str]) -> list[str]:
    filled = [row for row in rows if any(row)]
    width = max(map(len, filled), default=0)
    columns = [[row[at] if at < len(row) else "" for row in filled] for at in range(width)]
    used = [at for at, cells in enumerate(columns) if any(cells)]
    if headings and any(at >= len(headings) for at in used):
        raise ValueError("a row has more cells than the header; put quotes around its name")
    numbers = [at for at in used if all(map(is_index, columns[at]))]
    words = [at for at in used if at not in numbers and not _WORDNET_ID.fullmatch(columns[at][0])]

    def headed(among: list[int], wanted: Sequence[str]) -> list[int]:
        found = [at for heading in wanted for at in among if headings[at : at + 1] == [heading]]
        return found[:1] or among

    indexes = headed(numbers, _INDEX_HEADINGS)
    names = headed(words or [at for at in used if at not in indexes], _NAME_HEADINGS)
    match indexes, names:
        case [index], [name]:
            # If this column only numbers the rows, another may hold the model's indexes.
            orders = [[*map(float, columns[at])] for at in numbers if at not in (index, name)]
            own = [*map(float, columns[index])]
            if own == sorted(own) and any(o != own and counts_from_0(o) for o in orders):
                raise ValueError("two columns could hold the indexes; keep only the model's")
            return by_index(list(zip(columns[index], columns[name], strict=True)))
        case [index], [] if headings and headings[index] not in _NAME_HEADINGS:
            raise ValueError("there is no column of names")
        case ([], [name]) | ([name], []) if len(used) == 1 or not _has_numbers(columns):
            if len(filled) < len(rows):
                raise ValueError("a row is empty; remove it, or add a column of indexes")
            return columns[name]
    raise ValueError(
        "can't tell which columns hold the indexes and the names; "
        "head them index and name, and leave no other rows among the classes"
    )


def _has_numbers(columns: list[list[str]]) -> bool:
    """If so, an index column may have a stray row, which would be mistaken for a class."""
    return any(is_index(cell) for cells in columns for cell in cells)

"""Class names, from the kinds of file that people keep them in."""

import csv
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pixrelay.errors import StartupError, first_line, quoted

_NUMBERED_LINE = re.compile(r"(\d+)\s*[\s:,;]\s*(\S.*)")
_WORDNET_ID = re.compile(r"n\d{8}\s+")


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
    text = read_text(path)
    try:
        if path.suffix.lower() == ".json" or re.match(r'\s*[\[{]\s*"', text):
            return labels_from(json.loads(text))
        return _from_lines(re.split(r"\r\n?|\n", text.rstrip()), path.suffix.lower() == ".csv")
    except ValueError as error:
        raise StartupError(f"{path}: {first_line(error).partition(': ')[2]}") from None


def labels_from(value: Any) -> tuple[str, ...]:
    """A list of names, a map of index to name or of name to index, or a config with `id2label`."""
    if isinstance(value, dict):
        value = value.get("id2label", value)
        if all(str(key).isdecimal() for key in value):
            value = _by_index([(int(key), name) for key, name in value.items()])
        elif all(isinstance(index, int) for index in value.values()):
            value = _by_index([(index, name) for name, index in value.items()])
    if not isinstance(value, list) or not value:
        raise ValueError(f"expected a list of names or a map of index to name, got {quoted(value)}")
    # TorchServe's index_to_name.json pairs a WordNet id with the name.
    names = [name[-1] if isinstance(name, list) and name else name for name in value]
    for index, name in enumerate(names):
        if not isinstance(name, str | int):
            raise ValueError(f"label {index}: expected a name, got {quoted(name)}")
    return tuple(map(str, names))


def _by_index(pairs: Sequence[tuple[int, Any]]) -> list[Any]:
    names = dict(pairs)
    for index in range(len(pairs)):
        if index not in names:
            raise ValueError(f"there is no label {index}; number the classes from 0, once each")
    return [names[index] for index in range(len(pairs))]


def _from_lines(lines: list[str], is_csv: bool) -> tuple[str, ...]:
    lines = [line.strip() for line in lines]
    if "" in lines:  # skipping it or keeping it would shift every later class for someone
        raise ValueError(f"line {lines.index('') + 1} is empty; write one name a line")
    numbered = [match for line in lines if (match := _NUMBERED_LINE.fullmatch(line))]
    indexes = sorted(int(match[1]) for match in numbered)
    if indexes in (list(range(len(lines))), list(range(1, len(lines) + 1))):
        lines = _by_index([(int(match[1]), match[2]) for match in numbered])
    if is_csv:
        lines = [", ".join(filter(None, cells)) for cells in csv.reader(lines)]
    return tuple(_WORDNET_ID.sub("", line, count=1) for line in lines)

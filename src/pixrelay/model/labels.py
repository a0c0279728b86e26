"""Class names, from the kinds of file that people keep them in.

A name in the wrong place makes every answer wrong, so whatever is ambiguous is refused.
"""

import ast
import csv
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pixrelay.errors import StartupError, quoted
from pixrelay.model.label_text import (
    COMMENT,
    by_index,
    check_direction,
    counts_from_0,
    from_lines,
    from_table,
    is_index,
)
from pixrelay.model.text_files import check_unique, parse_yaml, read_text

_LITERAL = re.compile(r"""\s*(?:\w+\s*=\s*)?(?=\[\s*["'{\[]|\{\s*["'\d]|\(\s*["'])""")
# The keys under which Hugging Face, YOLO and others keep the names in a larger document. Maps come
# first, since a list beside a map may be in another order.
_BY_INDEX, _BY_NAME = ("id2label", "idx_to_class"), ("label2id", "class_to_idx")
_KEYS = (*_BY_INDEX, *_BY_NAME, "names", "labels", "classes", "class_names")
_YAML = re.compile(
    rf"\A---\n|\A\[.*,.*\]\s*\Z|^({'|'.join(_KEYS)}):\s+(\[|\{{|- |\d+:)", re.MULTILINE
)
_LABEL_MAP = re.compile(r"^\s*item\s*:?\s*\{", re.MULTILINE)


def read_labels(path: Path) -> tuple[str, ...]:
    text = re.sub(r"\r\n?", "\n", read_text(path)).rstrip("\x1a")
    try:
        if not text.strip():
            raise ValueError("the file is empty")
        return labels_from(_parse(text, path.suffix.lower()))
    except (ValueError, csv.Error) as error:
        raise StartupError(f"{path}: {error}") from None


def _parse(text: str, suffix: str) -> Any:
    content = COMMENT.sub("", text)
    if _LABEL_MAP.search(content):
        raise ValueError(
            "TensorFlow's label map is not supported; write one name a line, in the model's order"
        )
    literal = _LITERAL.match(content)
    if suffix in (".yaml", ".yml") or (not literal and suffix != ".json" and _YAML.search(content)):
        document = parse_yaml(text, nulls=False)
        # To YAML, plain lines are one long text.
        return from_lines(text) if isinstance(document, str) else document
    if literal or suffix == ".json":
        return _parse_literal(content[literal.end() :] if literal else content)
    return from_table(text) if suffix in (".csv", ".tsv") else from_lines(text)


def _parse_literal(text: str) -> Any:
    """JSON, or what Python prints, as in the ImageNet list that tutorials pass around."""
    try:
        return json.loads(text, object_pairs_hook=_once_each)
    except json.JSONDecodeError as error:
        try:
            return ast.literal_eval(text.strip())
        except (SyntaxError, ValueError, TypeError):
            raise ValueError(f"not valid JSON: {error}") from None


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    check_unique(key for key, _ in pairs)
    return dict(pairs)


def labels_from(value: Any) -> tuple[str, ...]:
    """A list of names, a map of index to name or of name to index, or a config that holds one."""
    key = ""
    if isinstance(value, dict):
        key = next((key for key in _KEYS if isinstance(value.get(key), list | dict)), "")
        value = value[key] if key else value
    if isinstance(value, list | tuple) and _are_numbered_pairs(value):
        value = _once_each(list(value))
    if isinstance(value, dict):
        value = _in_order(value, key) or value
    if not isinstance(value, list | tuple) or not value:
        raise ValueError(f"expected a list of names or a map of index to name, got {quoted(value)}")
    return tuple(_name(index, name) for index, name in enumerate(value))


def _in_order(pairs: dict[Any, Any], key: str) -> list[Any] | None:
    """A map's names in index order, or None if neither side holds indexes.

    `key` is the map's key in the document.
    """
    left, right = all(map(is_index, pairs)), all(map(is_index, pairs.values()))
    # Names can be numbers too: ImageFolder's {"10": 0, "2": 1} has its indexes on the right.
    if left and right:
        typed = [all(type(cell) is int for cell in side) for side in (pairs, pairs.values())]
        if key in (*_BY_INDEX, *_BY_NAME, "names"):
            left = key not in _BY_NAME
        elif typed[0] != typed[1]:
            left = typed[0]
        else:
            check_direction([*pairs.items()])
            left = counts_from_0([*pairs])
    if left:
        return by_index([*pairs.items()])
    return by_index([(index, name) for name, index in pairs.items()]) if right else None


def _are_numbered_pairs(items: Sequence[Any]) -> bool:
    """Whether these are pairs of index and name. TorchServe's pairs have ids, not indexes."""
    if not all(isinstance(item, list | tuple) and len(item) == 2 for item in items):
        return False
    cells = [cell for item in items for cell in item]
    sides = cells[::2], cells[1::2]
    return all(isinstance(cell, str | int) for cell in cells) and any(map(counts_from_0, sides))


def _name(index: int, name: Any) -> str:
    match name:
        case [str(), str() as paired]:  # TorchServe's index_to_name.json has an id before it
            return paired
        case str() | int() if type(name) is not bool and str(name).strip():
            return str(name)
    raise ValueError(f"label {index}: expected a name, got {quoted(name)}")


def labels_by_key(names: Mapping[Any, Any], classes: int) -> tuple[str, ...]:
    """A model's own map of index to name. It may have gaps, or count from 1."""
    known = {int(index): str(name) for index, name in names.items()}
    return tuple(known.get(index, f"LABEL_{index}") for index in range(classes))

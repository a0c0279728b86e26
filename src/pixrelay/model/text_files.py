"""Reads the text files that users write: labels, configs and a model's JSON."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pixrelay.errors import StartupError, first_line, quoted


def read_text(path: Path) -> str:
    try:
        return text_of(path.read_bytes(), path)
    except OSError as error:
        raise StartupError(f"{path}: {error.strerror}") from None


def text_of(data: bytes, file: object) -> str:
    """A file's text, whichever Unicode encoding an editor saved it in."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise StartupError(f"{file}: byte {error.start} is not UTF-8; save it as UTF-8") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"can't read {path}: {first_line(error)}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content


def parse_yaml(text: str, *, nulls: bool = True) -> Any:
    """Scalars stay text, so that the label `no` or `007` is kept as it was written."""
    import yaml  # most starts read no YAML

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
            check_unique(str(key.value) for key, _ in node.value)
            return super().construct_mapping(node, deep)

    for tag in ("bool", "int", "float", "timestamp", "value", *([] if nulls else ["null"])):
        Loader.add_constructor(f"tag:yaml.org,2002:{tag}", lambda _, node: node.value)
    try:
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise ValueError(f"not valid YAML: {cause}") from None


def check_unique(keys: Iterable[Any]) -> None:
    """A parser would silently keep the last value of a repeated key."""
    for key, count in Counter(keys).items():
        if count > 1:
            raise ValueError(f"{quoted(key)} is set twice")

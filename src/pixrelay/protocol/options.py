"""A request's options. Each value is a string, whether from the query or from `parameters`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pixrelay.errors import BadInputError, quoted
from pixrelay.protocol import jsontext

Options = Mapping[str, str]

CANDIDATE_LABELS = "candidate_labels"  # a list, so its text is a JSON array
_ON, _OFF = ("true", "1", "yes", "on"), ("false", "0", "no", "off")


def from_parameters(parameters: Mapping[str, Any]) -> Options:
    """Converts without validating, since an option may be meant for a hook."""
    given = ((k, v) for k, v in parameters.items() if k != "binary_data_output")  # that is v2's own
    return {name: _as_text(value) for name, value in given if value is not None}


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    try:
        text = jsontext.dumps(value).decode()
    except TypeError:  # an integer beyond 64 bits, or a string that is not Unicode
        return str(value)
    return text.removesuffix(".0")  # some JSON writers send 5 as 5.0


def from_envelope(document: Any, key: str = "instances") -> Options:
    """The options in parsed v1 JSON. A document without `key` is a plain payload, and has none."""
    is_envelope = isinstance(document, dict) and key in document
    parameters = document.get("parameters") if is_envelope else None
    return from_parameters(parameters) if isinstance(parameters, dict) else {}


def from_unread(body: bytes) -> Options:
    """As `from_envelope`, for a body that is only relayed. It is parsed only if it may have any."""
    if jsontext.looks_like_json(body) and b'"parameters"' in jsontext.as_utf8(body):
        with suppress(BadInputError):
            return from_envelope(jsontext.loads(body))
    return {}


def share_of(options: Options, name: str, *, default: float) -> float:
    if name not in options:
        return default
    with suppress(ValueError):
        if 0 <= (share := float(options[name])) <= 1:
            return share
    raise BadInputError(f"{name}: expected a number from 0 to 1, got {quoted(options[name])}")


def texts_of(options: Options, name: str) -> list[str]:
    """Of an option that is a list."""
    text = options.get(name, "")
    with suppress(BadInputError):
        texts = jsontext.loads(text.encode(), arrays=False)
        if texts and isinstance(texts, list) and all(isinstance(each, str) for each in texts):
            return texts
    raise BadInputError(f"{name}: expected a list of one or more strings, got {quoted(text)}")


def switch_of(options: Options, name: str, *, default: bool = False) -> bool:
    if not (text := options.get(name, "").lower()):
        return default
    if text not in _OFF and text not in _ON:
        raise BadInputError(f"{name}: expected true or false, got {quoted(options[name])}")
    return text in _ON

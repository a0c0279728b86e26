"""A text is a payload like an image file, so one request may hold both, on any protocol.

The payload is the JSON object `{"text": "..."}`. No image format begins with a brace.
"""

import re

import orjson

from pixrelay.errors import BadInputError, first_line, quoted
from pixrelay.model.info import ModelInfo
from pixrelay.tensors import JsonText

_OPENS_AS_TEXT = re.compile(rb'\s*\{\s*"text"\s*:')
_MOST_BYTES = 1 << 20  # far over any token limit, so a longer text isn't parsed


def text_payload(text: str) -> JsonText:
    try:
        return JsonText(orjson.dumps({"text": text}))
    except TypeError:  # it holds half of a surrogate pair
        raise BadInputError(f"the text {quoted(text)} is not valid Unicode") from None


def is_text(payload: bytes) -> bool:
    return _OPENS_AS_TEXT.match(payload) is not None


def text_in(payload: bytes, max_tokens: int) -> str:
    if len(payload) > _MOST_BYTES:
        raise too_long(f"{len(payload)} bytes", max_tokens)
    try:
        document = orjson.loads(bytes(payload))
    except ValueError as error:
        raise BadInputError(f"the text is not valid JSON: {first_line(error)}") from None
    if len(document) > 1 or not isinstance(document["text"], str):
        raise BadInputError(f'expected {{"text": STRING}}, got {quoted(payload.decode())}')
    return document["text"]


def too_long(length: str, max_tokens: int) -> BadInputError:
    return BadInputError(
        f"the text is too long: it has {length}, and the limit is {max_tokens} tokens"
    )


def no_text_tower(info: ModelInfo) -> BadInputError:
    if info.pipeline:
        return BadInputError(
            f"{info.name} is a pipeline, which takes no texts; for zero-shot classes of its boxes, "
            "give its two-tower model labels in the config file"
        )
    if info.has_built_in_labels:
        return BadInputError(
            f"{info.name} takes no texts, as it was loaded with --labels; leave that out"
        )
    return BadInputError(
        f"{info.name} takes no texts, as it has no text tower. Models such as SigLIP and CLIP have "
        "one; if this is their folder from an earlier release, run pixrelay optimize again"
    )

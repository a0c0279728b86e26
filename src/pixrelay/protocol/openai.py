"""OpenAI's embeddings API, with Infinity's `modality` and vLLM's `messages` for images."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pybase64

from pixrelay.errors import BadInputError, PixrelayError, quoted
from pixrelay.imaging.payload import decode_base64
from pixrelay.protocol import jsontext, options
from pixrelay.protocol.jsontext import shown
from pixrelay.protocol.request import Reply
from pixrelay.protocol.schema import Json
from pixrelay.protocol.texts import text_payload
from pixrelay.protocol.vectors import as_inputs, dimensions_of, vector_in
from pixrelay.tensors import Tensors

ENCODINGS = ("float", "base64")
MODALITIES = ("text", "image")

_IMAGE_URI = re.compile(r"data:image/", re.IGNORECASE)
_FIELDS = ("model", "input", "messages", "modality", "encoding_format", "dimensions", "normalize")
_CALLERS_NOTES = ("user", "request_id")
# They shape a chat template, and a two-tower model has none. vLLM's examples send them.
_TEMPLATE_FIELDS = ("add_special_tokens", "add_generation_prompt", "continue_final_message")
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ERROR_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}


class Embeddings(NamedTuple):
    """A request's fields."""

    model: str  # empty if it names none
    version: str
    strings: list[str]
    are_images: bool  # otherwise only a data URI is one
    list_name: str | None  # the field that errors point into, if it is a list
    as_base64: bool
    dimensions: int | None
    options: options.Options

    def inputs(self) -> Tensors:
        return as_inputs(self.strings, self._payload)

    def _payload(self, string: str) -> bytes:
        is_image = self.are_images or _IMAGE_URI.match(string)
        return decode_base64(string.encode()) if is_image else text_payload(string)


def decode_request(body: bytes) -> Embeddings:
    if not isinstance(document := jsontext.loads(body), dict):
        raise BadInputError(f'expected {{"model": NAME, "input": ...}}, got {shown(document)}')
    fields = {name: value for name, value in document.items() if value is not None}
    known = _FIELDS + _CALLERS_NOTES + (_TEMPLATE_FIELDS if "messages" in fields else ())
    for name in fields:
        if name not in known:
            raise BadInputError(f"{quoted(name)} is not supported; send only {', '.join(_FIELDS)}")
    if not isinstance(model := fields.get("model", ""), str):
        raise BadInputError(f"model: expected a name, got {shown(model)}")
    versioned = re.fullmatch(r"(.+)/([0-9]+)", model)
    given = fields.get("input")
    if "messages" not in fields:
        strings, are_images = _strings(given), _choice(fields, "modality", MODALITIES) == "image"
    # OpenAI's client always sends `input`.
    elif given is None or (isinstance(given, str | list) and not given):
        strings, are_images = _only_part(fields["messages"])
    else:
        raise BadInputError("send either input or messages, and not both")
    return Embeddings(
        versioned[1] if versioned else model,
        versioned[2] if versioned else "",
        strings,
        are_images,
        list_name="input" if isinstance(given, list) and given else None,
        as_base64=_choice(fields, "encoding_format", ENCODINGS) == "base64",
        dimensions=dimensions_of(fields.get("dimensions")),
        options=options.from_parameters({"normalize": fields.get("normalize")}),
    )


def _choice(fields: Json, name: str, choices: Sequence[str]) -> str:
    """The first is the default."""
    if not (isinstance(value := fields.get(name, choices[0]), str) and value in choices):
        raise BadInputError(f"{name}: expected {' or '.join(choices)}, got {shown(value)}")
    return value


def _strings(given: Any) -> list[str]:
    items = given if isinstance(given, list) and given else [given]
    if any(isinstance(item, np.ndarray) for item in items):
        raise BadInputError(
            "input: token arrays are not supported, since each model has a tokenizer of its own; "
            "send the texts (in LangChain, set check_embedding_ctx_length=False)"
        )
    if not all(isinstance(item, str) for item in items):
        raise BadInputError(f"input: expected a string or a list of strings, got {shown(given)}")
    return items


def _only_part(messages: Any) -> tuple[list[str], bool]:
    """vLLM makes one vector of a whole conversation, and a tower takes one image or one text."""
    if not isinstance(messages, list):
        raise BadInputError(f"messages: expected a list, got {shown(messages)}")
    parts = [_read_part(part) for message in messages for part in _parts_of(message)]
    match [(string, is_image) for string, is_image in parts if string or is_image]:
        case [(string, is_image)]:
            return [string], is_image
        case others:
            raise BadInputError(
                f"messages: expected one image or one text, got {len(others)}; a model embeds "
                "each on its own, so send several as input"
            )


def _parts_of(message: Any) -> list[Any]:
    match message:
        case {"content": list(parts)}:
            return parts
        case {"content": str(text)}:
            return [{"type": "text", "text": text}]
    raise BadInputError(f"messages: expected an object with content, got {shown(message)}")


def _read_part(part: Any) -> tuple[str, bool]:
    """Its string, and whether that is an image."""
    match part:
        case {"image_url": {"url": str(url)} | str(url)}:
            return url, True
        case {"text": str(text)}:
            return text, False
    raise BadInputError(f"messages: expected a text or an image_url part, got {shown(part)}")


def encode_response(asked: Embeddings, reply: Reply) -> bytes:
    vectors = (vector_in(answer, asked.dimensions) for answer in reply.answers)
    values = (pybase64.b64encode_as_string(v.tobytes()) if asked.as_base64 else v for v in vectors)
    data = [{"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(values)]
    usage = {"prompt_tokens": reply.tokens, "total_tokens": reply.tokens}
    return jsontext.dumps(
        {"object": "list", "data": data, "model": reply.info.name, "usage": usage}
    )


def error_object(error: PixrelayError) -> Json:
    status = error.http_status
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = _ERROR_CODES.get(status, error.code)
    return {"message": str(error), "type": kind, "param": None, "code": code}


def model_list(names: Sequence[str]) -> Json:
    data = [{"id": name, "object": "model", "created": 0, "owned_by": "pixrelay"} for name in names]
    return {"object": "list", "data": data}

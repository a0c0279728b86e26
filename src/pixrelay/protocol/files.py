"""An answer that is a file. It travels as JSON, so that any hop carries it."""

import re
from dataclasses import dataclass

import orjson
import pybase64

from pixrelay.tensors import JsonText

_CONTENT_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+(?: *;[ -~]*[!-~])?", re.ASCII)
# No other answer's JSON starts with a space, so a caller can't forge a file through a hook that
# echoes its input.
_OF_A_FILE = b' {"content_type":'
_OF_A_MASK = b'{"mask":"'


@dataclass(frozen=True)
class Response:
    """What a hook returns to answer with these bytes, and not with JSON."""

    body: bytes
    content_type: str = "application/octet-stream"

    def __post_init__(self) -> None:
        if not isinstance(self.body, bytes | bytearray | memoryview):
            raise TypeError(f"body: expected bytes, got {type(self.body).__name__}")
        if not _CONTENT_TYPE.fullmatch(self.content_type):
            raise ValueError(f"content_type: expected TYPE/SUBTYPE, got {self.content_type!r}")


def as_answer(file: Response) -> JsonText:
    entry = {"content_type": file.content_type, "b64": pybase64.b64encode_as_string(file.body)}
    return JsonText(b" " + orjson.dumps(entry))


def is_file(answer: object) -> bool:
    return isinstance(answer, JsonText) and answer.startswith(_OF_A_FILE)


def is_mask(answer: object) -> bool:
    return isinstance(answer, JsonText) and answer.startswith(_OF_A_MASK)


def file_in(answer: JsonText) -> Response | None:
    """A hook's file, or a segmenter's mask."""
    match orjson.loads(bytes(answer)):
        case {"content_type": kind, "b64": text} if is_file(answer):
            return Response(pybase64.b64decode(text), kind)
        case {"mask": text, "classes": _} if text.startswith("iVBORw0KGg"):
            return Response(pybase64.b64decode(text), "image/png")
    return None

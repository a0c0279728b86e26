"""What waits in the recorder's queue, and the files that are made of it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

import orjson

from pixrelay.errors import BadInputError
from pixrelay.imaging.payload import image_file, media_type
from pixrelay.protocol import jsontext
from pixrelay.protocol.texts import is_text
from pixrelay.stores import recordings

_OVERHEAD = 2048  # bytes of Python objects for a photo, and of its line without the answer
_BASE64_STRING = re.compile(rb'"(?:data:|[A-Za-z0-9+/_\\-]{32})')


class Sample(NamedTuple):
    """It shares its payloads with the request, so taking a sample copies no photo."""

    payloads: list[bytes]
    model_folder: str
    time: datetime
    about: dict[str, Any]  # the other keys of its line
    answer: bytes
    replayed: str = ""  # the path of a recorded photo, if the caller named one

    @property
    def memory(self) -> int:
        """Base64 is decoded into a copy. Each photo's line has the answer, and goes into a file."""
        payloads = sum(len(each) * (1 if media_type(each) else 3) for each in self.payloads)
        return payloads + sum(map(_most_photos, self.payloads)) * (_OVERHEAD + 3 * len(self.answer))


class File(NamedTuple):
    path: str
    content: bytes
    media_type: str


class Photo(NamedTuple):
    file: File
    line: bytes  # for the file of answers in the same folder


def may_hold_a_photo(payload: bytes) -> bool:
    """A quick look at the first bytes. Any text but a model's input may be base64, or JSON."""
    is_other_text = payload[:1].isascii() and b"\0" not in payload[:64] and not is_text(payload)
    return bool(media_type(payload)) or (is_other_text and len(payload) > 32)


def photos_of(samples: Iterable[Sample]) -> list[Photo]:
    """It blocks, since it decodes base64."""
    return [photo for sample in samples for photo in _photos_of(sample)]


def files_of_answers(photos: Iterable[Photo]) -> list[tuple[File, int]]:
    """One file for each folder, with the number of photos that it lists."""
    by_folder = defaultdict(list)
    for photo in photos:
        by_folder[photo.file.path.rpartition("/")[0]].append(photo.line)
    name = recordings.new_name(datetime.now(UTC), recordings.ANSWERS_SUFFIX)
    return [
        (File(f"{folder}/{name}", b"".join(lines), "application/jsonl"), len(lines))
        for folder, lines in by_folder.items()
    ]


def _photos_of(sample: Sample) -> Iterator[Photo]:
    found = [image for payload in sample.payloads for image in _images_in(payload)]
    folder = f"{sample.model_folder}/{sample.time:%Y-%m-%d}"
    # A handler's row may hold one file under two names.
    for content, kind in dict.fromkeys(found) if len(found) > 1 else found:
        suffix = kind.replace("image/", ".").replace("jpeg", "jpg")
        name = recordings.new_name(sample.time, suffix)
        line = {
            "format_version": recordings.FORMAT_VERSION,
            "file": name,
            "time": sample.time,
            **sample.about,
            "answer": orjson.Fragment(sample.answer),
        }
        text = orjson.dumps(line, option=orjson.OPT_UTC_Z | orjson.OPT_APPEND_NEWLINE)
        yield Photo(File(f"{folder}/{name}", content, kind), text)


def _most_photos(payload: bytes) -> int:
    """Any string of a hook's JSON may be one."""
    return max(jsontext.count(payload, '"') // 2, 1) if jsontext.looks_like_json(payload) else 1


def _images_in(payload: bytes) -> Iterator[tuple[bytes, str]]:
    """The payload itself, or else the images that a hook's JSON holds in base64."""
    for candidate in _long_strings(payload) if jsontext.looks_like_json(payload) else [payload]:
        with suppress(BadInputError):
            yield image_file(candidate)


def _long_strings(text: bytes) -> Iterator[bytes]:
    """Parsing all of the text could take many times its size, so only these strings are parsed."""
    end = 0
    while start := _BASE64_STRING.search(text, end):
        if not (end := text.find(b'"', start.end()) + 1):
            return
        with suppress(ValueError):
            yield orjson.loads(memoryview(text)[start.start() : end]).encode()

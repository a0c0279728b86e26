"""The parts and files of a multipart upload."""

import re
from dataclasses import dataclass

from pixrelay.errors import BadInputError, LimitError
from pixrelay.imaging.payload import is_base64_image, media_type

_MULTIPART_START = re.compile(rb"\s{0,4}--([ -~]{1,70}?)[ \t]*\r\ncontent-", re.IGNORECASE)
_PART_HEADER = re.compile(rb"\ncontent-disposition:", re.IGNORECASE)
_SPARE_FIELDS = 64  # beside the images of an upload


@dataclass
class Part:
    name: str = ""
    is_file: bool = False
    content_type: str = ""
    data: bytes = b""


def is_multipart(body: bytes, content_type: str) -> bool:
    if _MULTIPART_START.match(body):
        return True
    # Text may come before the first boundary.
    return content_type.lower().startswith("multipart/") and _PART_HEADER.search(body) is not None


def multipart_parts(body: bytes, content_type: str, max_images: int) -> list[Part]:
    """Prefers the boundary in the body to the header's, which clients often get wrong."""
    from python_multipart.exceptions import FormParserError
    from python_multipart.multipart import MultipartParser, parse_options_header

    opening = _MULTIPART_START.match(body)
    declared = parse_options_header(content_type.encode())[1].get(b"boundary", b"")
    boundary = opening[1] if opening else declared
    parts: list[Part] = []
    field, value, data, ended = bytearray(), bytearray(), bytearray(), []

    def begin_part() -> None:
        if len(parts) >= max_images + _SPARE_FIELDS:
            raise LimitError(f"an upload with over {max_images} images (--max-images)")
        parts.append(Part())

    def end_header() -> None:
        if field.lower() == b"content-disposition":
            options = parse_options_header(bytes(value))[1]
            parts[-1].name = options.get(b"name", b"").decode(errors="replace")
            parts[-1].is_file = b"filename" in options
        elif field.lower() == b"content-type":
            parts[-1].content_type = value.decode("latin-1")
        field.clear()
        value.clear()

    def end_part() -> None:
        parts[-1].data = bytes(data)
        data.clear()

    try:
        parser = MultipartParser(
            boundary,
            {
                "on_part_begin": begin_part,
                "on_header_field": lambda chunk, start, end: field.extend(chunk[start:end]),
                "on_header_value": lambda chunk, start, end: value.extend(chunk[start:end]),
                "on_header_end": end_header,
                "on_part_data": lambda chunk, start, end: data.extend(chunk[start:end]),
                "on_part_end": end_part,
                "on_end": lambda: ended.append(True),
            },
        )
        parser.write(body[max(0, body.find(b"--" + boundary)) :])
    except (FormParserError, ValueError, LookupError) as error:
        raise BadInputError(f"not a valid multipart body: {error}") from None
    if not ended or not parts:
        raise BadInputError("the multipart body has no part, or no closing boundary")
    return parts


def uploaded_files(parts: list[Part]) -> list[bytes]:
    """Other fields may stand beside the files; with no file, every field is a payload."""
    files = [
        part
        for part in parts
        # A browser sends an empty file for a field that was left alone.
        if (part.is_file and part.data) or media_type(part.data) or is_base64_image(part.data)
    ]
    return [part.data for part in files or parts]

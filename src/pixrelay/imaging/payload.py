"""Identifies a caller's bytes as an image file or base64 of one, or explains what is wrong.

Formats are told by content alone, and only the ones sniffed here ever reach a decoder.
"""

import binascii
import contextlib
import re

import pybase64

from pixrelay.errors import BadInputError, quoted

FORMATS = "JPEG, PNG, WebP, AVIF, HEIC, GIF, BMP or TIFF"

_SIGNATURES = re.compile(
    rb"(?P<jpeg>\xff\xd8\xff)"
    rb"|(?P<png>\x89PNG\r\n\x1a\n)"
    rb"|(?P<webp>RIFF....WEBP)"
    rb"|(?P<gif>GIF8[79]a)"
    rb"|(?P<bmp>BM.{12}[\x0c\x10\x28\x34\x38\x40\x6c\x7c]\0\0\0)"
    rb"|(?P<tiff>II[*+]\0|MM\0[*+])",
    re.DOTALL,
)
_MANGLED_SIGNATURES = (b"\x89PNG", b"RIFF", b"BM", b"II*", b"MM*")
_AVIF_BRANDS = {b"avif", b"avis"}
_HEIC_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs"}
_HEIF_BRANDS = {b"mif1", b"msf1"}

# WAV, AVI, FLAC, Ogg, MP3, MP4, Matroska, PDF, numpy and zip, which only a user's code can read.
_OTHER_FILES = re.compile(
    rb"RIFF|fLaC|OggS|ID3[\x02-\x04]|....ftyp|\x1aE\xdf\xa3|%PDF|\x93NUMPY|PK\x03\x04", re.DOTALL
)

_DATA_URI = re.compile(rb"\s{0,16}data:([^,]{0,256}),", re.IGNORECASE)
_URL = re.compile(rb"\s{0,16}[a-z][a-z0-9+.-]{0,15}://", re.IGNORECASE)
_BASE64_START = re.compile(rb"[A-Za-z0-9+/_=\s-]{1,64}")
_WHITESPACE = b" \t\r\n"
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def media_type(data: bytes) -> str | None:
    """The type of an image in one of the accepted formats, from its first bytes."""
    if signature := _SIGNATURES.match(data):
        return f"image/{signature.lastgroup}"
    if data[4:8] == b"ftyp":
        box = bytes(data[: min(int.from_bytes(data[:4], "big"), 256)])
        brands = {box[at : at + 4] for at in range(8, len(box), 4)}
        # The main brand decides. Where it is a generic one, the compatible brands do.
        if box[8:12] not in _HEIC_BRANDS and brands & _AVIF_BRANDS:
            return "image/avif"
        if brands & (_HEIC_BRANDS | _HEIF_BRANDS):
            return "image/heic"
    return None


def decode_base64(text: bytes) -> bytes:
    """Also takes line breaks, no padding, the URL-safe alphabet and a `data:` URI."""
    try:
        return pybase64.b64decode(text, validate=True)
    except binascii.Error:
        _refuse_url(text)
    digits = bytes(text)
    if uri := _DATA_URI.match(digits):
        if not uri[1].lower().endswith(b";base64"):
            raise BadInputError("a data: URI must hold base64, as in data:image/png;base64,...")
        digits = digits[uri.end() :]
    digits = digits.translate(_FROM_URL_SAFE, _WHITESPACE).removesuffix(b"=").removesuffix(b"=")
    try:
        return pybase64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except binascii.Error:
        raise BadInputError(f"not valid base64 ({_opening(text)})") from None


def image_file(data: bytes) -> tuple[bytes, str]:
    """The file in `data`, which may be base64 text of it, and the file's media type."""
    if kind := media_type(data):
        return bytes(data), kind
    _refuse_url(data)
    if _DATA_URI.match(data) or _BASE64_START.fullmatch(data[:64]):
        try:
            decoded = decode_base64(data)
        except BadInputError:
            if _DATA_URI.match(data) or _opens_like_an_encoded_image(data):
                raise
        else:
            if kind := media_type(decoded):
                return decoded, kind
            # Any short word is valid base64: show what was sent unless it was clearly encoded.
            if len(data) > 64 or decoded.isascii():
                data = decoded
    if not data:
        raise BadInputError(f"the image is empty; send {FORMATS}")
    hint = curl_hint(data) if data.startswith(_MANGLED_SIGNATURES) else ""
    raise BadInputError(f"not an image ({_opening(data)}); send {FORMATS}{hint}")


def is_base64_image(payload: bytes) -> bool:
    with contextlib.suppress(BadInputError):
        return payload.isascii() and media_type(decode_base64(payload)) is not None
    return False


def curl_hint(data: bytes) -> str:
    """`curl --data` strips line breaks and NULs, and almost every image has such bytes."""
    if any(byte in data for byte in b"\r\n\0"):
        return ""
    return "; if curl sent it, use --data-binary, because --data drops bytes"


def _opens_like_an_encoded_image(text: bytes) -> bool:
    try:
        return media_type(decode_base64(text[:32])) is not None
    except BadInputError:
        return False


def _refuse_url(text: bytes) -> None:
    if _URL.match(text):
        raise BadInputError("got a URL, and the server never fetches one; send the image itself")


def _opening(data: bytes) -> str:
    start = bytes(data[:16])
    return f"starts with {quoted(start.decode() if start.isascii() else start, 70)}"


def unwrap_base64(payload: bytes) -> bytes:
    """A `data:` URI or base64 of a known kind of file, decoded; anything else as it is."""
    # A word or a hash is valid base64 too, so only a file's signature can tell.
    with contextlib.suppress(BadInputError):
        if _DATA_URI.match(payload):
            return decode_base64(payload)
        if re.match(rb"[A-Za-z0-9+/_-]{32}", payload):
            opening = decode_base64(payload[:32])
            if media_type(opening) or _OTHER_FILES.match(opening):
                return decode_base64(payload)
    return payload

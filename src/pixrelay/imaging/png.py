"""PNG. Pillow refuses a valid image for large or damaged metadata, so it gets only the pixels."""

import io
import struct
import zlib
from collections.abc import Iterator

from PIL import Image

from pixrelay.imaging.colour import MAX_PROFILE_BYTES
from pixrelay.imaging.source import Source, from_pillow

_PIXEL_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT"}
_TEXT_CHUNKS = {b"tEXt", b"zTXt", b"iTXt"}
_END = b"\0\0\0\0IEND\xaeB`\x82"
_MAX_CHUNKS = 200_000
# The keywords of text that may hold an orientation.
_EXIF, _HEX_EXIF, _XMP = b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp"


def open_png(data: bytes) -> Source:
    from PIL.PngImagePlugin import PngImageFile

    kept: list[bytes | memoryview] = [data[:8]]
    # Only the last metadata chunk of each kind is decompressed, so a flood of them costs little.
    notes: dict[bytes, tuple[bytes, bytes]] = {}
    for name, chunk in _chunks(data):
        if name in _PIXEL_CHUNKS:
            if zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:], "big"):
                raise ValueError(f"its {name.decode()} chunk fails its checksum")
            if name == b"IHDR" and len(kept) > 1:
                raise ValueError("it has two headers")
            kept.append(chunk)
        elif name == b"eXIf":
            notes[_EXIF] = name, bytes(chunk[8:-4])
        elif name == b"iCCP" or name in _TEXT_CHUNKS:
            keyword, _, content = bytes(chunk[8:-4]).partition(b"\0")
            if name == b"iCCP":
                notes[name] = name, content
            elif keyword in (_EXIF, _HEX_EXIF, _XMP):
                notes[keyword] = name, content
    found = {kind: _unpacked(*note) for kind, note in notes.items()}
    image = PngImageFile(io.BytesIO(b"".join([*kept, _END])))
    image.info["exif"] = found.get(_EXIF) or _from_hex(found.get(_HEX_EXIF, b""))
    image.info["xmp"] = found.get(_XMP)
    image.info["icc_profile"] = found.get(b"iCCP")
    _narrow_colour_key(image, kept)
    return from_pillow(image)


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """The whole chunks before the end. If pixels are missing, decoding will say so."""
    at = 8
    for _ in range(_MAX_CHUNKS):
        if at + 12 > len(data):
            return
        length, name = struct.unpack_from(">I4s", data, at)
        end = at + 12 + length
        if end > len(data) and name in _PIXEL_CHUNKS:
            raise EOFError
        if end > len(data) or name == b"IEND":
            return
        yield name, memoryview(data)[at:end]
        at = end
    raise ValueError(f"it has more than {_MAX_CHUNKS:,} chunks")


def _unpacked(name: bytes, content: bytes) -> bytes:
    """A metadata chunk's value, from what follows its keyword. Empty if it is damaged."""
    if name == b"iTXt":  # a flag and a method, then a language and a translated keyword
        packed, content = content[:1] != b"\0", content[2:].split(b"\0", 2)[-1]
    elif packed := name in (b"zTXt", b"iCCP"):
        content = content[1:]
    try:
        return zlib.decompressobj().decompress(content, MAX_PROFILE_BYTES) if packed else content
    except zlib.error:
        return b""


def _from_hex(text: bytes) -> bytes:
    """ImageMagick's and GIMP's form: an empty line, a name, a length, and lines of digits."""
    try:
        return bytes.fromhex(text.split(b"\n", 3)[-1].replace(b"\n", b"").decode())
    except ValueError:
        return b""


def _narrow_colour_key(image: Image.Image, chunks: list[bytes | memoryview]) -> None:
    """Pillow brings samples to 8 bits, but leaves the transparent colour in the file's depth."""
    key = next((chunk[8:-4] for chunk in chunks if chunk[4:8] == b"tRNS"), None)
    if key is None:
        return
    bits = chunks[1][16]
    if image.mode == "RGB" and bits == 16:
        image.info["transparency"] = tuple(key[0:6:2])
    elif image.mode == "L":
        image.info["transparency"] = key[1] * 255 // (2**bits - 1)

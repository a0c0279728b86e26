"""The allow-list of decoders. Each is imported when its first file comes, to keep start-up short.

Decoders are called by name and never through `Image.open`, so a plugin that other code has
registered sees no request. Of several frames, the first counts.
"""

import io
import struct
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module

from PIL import Image, ImageFile

from pixrelay.imaging.colour import MAX_PROFILE_BYTES
from pixrelay.imaging.jpeg import open_jpeg
from pixrelay.imaging.payload import media_type
from pixrelay.imaging.pillow import load
from pixrelay.imaging.source import Source, exif_orientation

_PNG_PIXEL_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT"}
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_MAX_PNG_CHUNKS = 200_000
# Peak bytes a pixel from decoding to flat colour. Other modes pass through RGBA or floats.
_BYTES_PER_PIXEL = {"1": 2, "L": 1, "RGB": 4}


def _source(image: ImageFile.ImageFile, decoder_bytes: int = 0) -> Source:
    """`decoder_bytes` is what the format's library holds for each pixel, beside Pillow's copy."""
    profile = image.info.get("icc_profile")
    mode = "RGBA" if "transparency" in image.info else image.mode
    return Source(
        size=image.size,
        decode=lambda _: load(image),
        bytes_per_pixel=_BYTES_PER_PIXEL.get(mode, 13) + decoder_bytes,
        orientation=exif_orientation(image.info.get("exif")),
        profile=profile if isinstance(profile, bytes) else None,
    )


def _open_png(data: bytes) -> Source:
    """Pillow refuses a sound picture for a large or damaged note, so it sees only the pixels."""
    from PIL.PngImagePlugin import PngImageFile

    kept: list[bytes | memoryview] = [data[:8]]
    notes = {}
    for name, chunk in _png_chunks(data):
        if name in _PNG_PIXEL_CHUNKS:
            if zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:], "big"):
                raise ValueError(f"its {name.decode()} chunk fails its checksum")
            if name == b"IHDR" and len(kept) > 1:
                raise ValueError("it has two headers")
            kept.append(chunk)
        elif name in (b"eXIf", b"iCCP"):
            notes[name] = bytes(chunk[8:-4])
    image = PngImageFile(io.BytesIO(b"".join([*kept, _PNG_END])))
    image.info["exif"] = notes.get(b"eXIf")
    image.info["icc_profile"] = _png_profile(notes.get(b"iCCP", b""))
    _narrow_colour_key(image, kept)
    return _source(image)


def _png_chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """The whole chunks before the end. If pixels are missing, decoding will say so."""
    at = 8
    for _ in range(_MAX_PNG_CHUNKS):
        if at + 12 > len(data):
            return
        length, name = struct.unpack_from(">I4s", data, at)
        end = at + 12 + length
        if end > len(data) and name in _PNG_PIXEL_CHUNKS:
            raise EOFError
        if end > len(data) or name == b"IEND":
            return
        yield name, memoryview(data)[at:end]
        at = end
    raise ValueError(f"it has more than {_MAX_PNG_CHUNKS:,} chunks")


def _png_profile(chunk: bytes) -> bytes | None:
    try:
        return zlib.decompressobj().decompress(chunk.partition(b"\0")[2][1:], MAX_PROFILE_BYTES)
    except zlib.error:
        return None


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


def _open_gif(data: bytes) -> Source:
    from PIL.GifImagePlugin import GifImageFile

    class FirstFrame(GifImageFile):
        # To dispose of a frame, Pillow fills a canvas on opening, before any limit is checked.
        disposal_method = property(lambda self: 0, lambda self, value: None)

    return _source(FirstFrame(io.BytesIO(data)))


def _open_tiff(data: bytes) -> Source:
    from PIL import TiffImagePlugin as tiff

    image = tiff.TiffImageFile(io.BytesIO(data))
    tags = image.tag_v2
    image.info.pop("xmp", None)  # or Pillow would take an orientation from it
    image.info["bits"] = tags.get(tiff.BITSPERSAMPLE, (1,))[0]
    image.info["signed"] = tags.get(tiff.SAMPLEFORMAT, (1,))[0] == 2
    image.info["white_is_zero"] = tags.get(tiff.PHOTOMETRIC_INTERPRETATION) == 0
    # One strip may hold the whole image. Pillow applies the orientation, which makes a copy.
    return _source(image, decoder_bytes=8)


def _open_plain(name: str, decoder_bytes: int, data: bytes) -> Source:
    kind = getattr(import_module(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")
    return _source(kind(io.BytesIO(data)), decoder_bytes)


def _open_heic(data: bytes) -> Source:
    # pi-heif's public calls read all metadata, and crash the process on a name that isn't UTF-8.
    # Its last release is pinned, so the module beneath them stays as it is.
    import _pi_heif

    # The arguments: threads, to 8 bits, BGR, remove stride, to 16 bits, decoder, lift limits.
    loaded = _pi_heif.load_file(data, 4, True, False, False, True, "", False)
    picture = next((picture for picture in loaded if picture and picture.primary), None)
    if picture is None:
        raise ValueError("it has no primary picture")

    def decode(_: int) -> Image.Image:
        pixels = picture.data  # first, because decoding settles the size and the stride
        size, mode = picture.size_mode
        return Image.frombytes(mode, size, pixels, "raw", mode, picture.stride)

    colours = picture.color_profile or {}
    profile = colours["data"] if colours.get("type") in ("prof", "rICC") else None
    # libheif applies the container's rotation, of which the EXIF tag is only a copy.
    return Source(picture.size_mode[0], decode, bytes_per_pixel=16, profile=profile)


OPENERS: dict[str, tuple[str, Callable[[bytes], Source]]] = {
    "image/jpeg": ("JPEG", open_jpeg),
    "image/png": ("PNG", _open_png),
    "image/webp": ("WebP", partial(_open_plain, "WebP", 12)),
    "image/avif": ("AVIF", partial(_open_plain, "Avif", 12)),
    "image/heic": ("HEIC", _open_heic),
    "image/gif": ("GIF", _open_gif),
    "image/bmp": ("BMP", partial(_open_plain, "Bmp", 0)),
    "image/tiff": ("TIFF", _open_tiff),
}


def image_size(data: bytes) -> tuple[int, int]:
    """From its header. Zeros for anything but a sound image."""
    try:
        return OPENERS[kind][1](data).size if (kind := media_type(data)) else (0, 0)
    except Exception:  # decoders raise nearly every type for bad bytes
        return 0, 0

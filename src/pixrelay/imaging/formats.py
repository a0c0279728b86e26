"""The allow-list of decoders. Each is imported when its first file comes, to keep start-up short.

Decoders are called by name and never through `Image.open`, so a plugin that other code has
registered sees no request. Of several frames, the first counts.
"""

import io
from collections.abc import Callable
from functools import partial
from importlib import import_module

from PIL import Image

from pixrelay.imaging.jpeg import open_jpeg
from pixrelay.imaging.payload import media_type
from pixrelay.imaging.png import open_png
from pixrelay.imaging.source import Source, from_pillow


def _open_gif(data: bytes) -> Source:
    from PIL.GifImagePlugin import GifImageFile

    class FirstFrame(GifImageFile):
        # To dispose of a frame, Pillow fills a canvas on opening, before any limit is checked.
        disposal_method = property(lambda self: 0, lambda self, value: None)

    return from_pillow(FirstFrame(io.BytesIO(data)))


def _open_tiff(data: bytes) -> Source:
    from PIL import TiffImagePlugin as tiff

    image = tiff.TiffImageFile(io.BytesIO(data))
    tags = image.tag_v2
    xmp = image.info.pop("xmp", None)
    image.info["bits"] = tags.get(tiff.BITSPERSAMPLE, (1,))[0]
    image.info["signed"] = tags.get(tiff.SAMPLEFORMAT, (1,))[0] == 2
    image.info["white_is_zero"] = tags.get(tiff.PHOTOMETRIC_INTERPRETATION) == 0
    # One strip may hold the whole image. Pillow applies the orientation, which makes a copy.
    source = from_pillow(image, decoder_bytes=8)
    if isinstance(xmp, bytes):  # Pillow takes an orientation from it, and trips on other types
        image.info["xmp"] = xmp
    return source


def _open_plain(name: str, decoder_bytes: int, data: bytes) -> Source:
    kind = getattr(import_module(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")
    return from_pillow(kind(io.BytesIO(data)), decoder_bytes)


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
    "image/png": ("PNG", open_png),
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

"""The allow-list of decoders. None is imported with this module, to keep start-up short.

Decoders are called by name and never through `Image.open`, so a plugin that other code has
registered sees no request. Of several frames, the first counts.
"""

import io
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module

from PIL import Image, ImageFile

from pixrelay.imaging.avif import open_avif
from pixrelay.imaging.jpeg import open_jpeg
from pixrelay.imaging.payload import media_type
from pixrelay.imaging.pillow import load
from pixrelay.imaging.png import open_png
from pixrelay.imaging.source import Source, from_pillow
from pixrelay.imaging.tiff import open_tiff

Box = tuple[int, int, int, int]


def _open_gif(data: bytes) -> Source:
    from PIL.GifImagePlugin import GifImageFile

    class FirstFrame(GifImageFile):
        # To dispose of a frame, Pillow fills a canvas on opening, before any limit is checked.
        disposal_method = property(lambda self: 0, lambda self, value: None)

    image = FirstFrame(io.BytesIO(data))
    return _on_clear_canvas(image, image.tile[0].extents)


def _open_webp(data: bytes) -> Source:
    from PIL.WebPImagePlugin import WebPImageFile

    return _on_clear_canvas(WebPImageFile(io.BytesIO(data)), _first_webp_frame(data), 12)


def _first_webp_frame(data: bytes) -> Box | None:
    """Where an animation's first frame lies on its canvas."""
    at = 12
    for _ in range(4):  # only a header, a profile and the animation's settings come before it
        name, length = data[at : at + 4], int.from_bytes(data[at + 4 : at + 8], "little")
        if name == b"ANMF":
            x, y, width, height = (
                int.from_bytes(data[n : n + 3], "little") for n in range(at + 8, at + 20, 3)
            )
            return 2 * x, 2 * y, 2 * x + width + 1, 2 * y + height + 1
        at += 8 + length + length % 2
    return None


def _on_clear_canvas(
    image: ImageFile.ImageFile, frame: Box | None, decoder_bytes: int = 0
) -> Source:
    """Makes the area around a small frame transparent, as browsers do. Pillow would fill it."""
    source = from_pillow(image, decoder_bytes)
    if frame is None or frame == (0, 0, *image.size):
        return source

    def decode(_: int) -> Image.Image:
        canvas = Image.new("RGBA", image.size)
        canvas.paste(load(image).crop(frame).convert("RGBA"), frame)
        return canvas

    return replace(source, decode=decode, bytes_per_pixel=17 + decoder_bytes)


def _open_bmp(data: bytes) -> Source:
    from PIL.BmpImagePlugin import BmpImageFile

    return from_pillow(BmpImageFile(io.BytesIO(data)))


def _open_heic(data: bytes) -> Source:
    # So we call the private module beneath them, which is safe as its last release is pinned.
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
    "image/webp": ("WebP", _open_webp),
    "image/avif": ("AVIF", open_avif),
    "image/heic": ("HEIC", _open_heic),
    "image/gif": ("GIF", _open_gif),
    "image/bmp": ("BMP", _open_bmp),
    "image/tiff": ("TIFF", open_tiff),
}


def header_of(data: bytes) -> Source | None:
    """None for anything but an image with a valid header."""
    try:
        return OPENERS[kind][1](data) if (kind := media_type(data)) else None
    except Exception:  # decoders raise nearly every type for bad bytes
        return None


def import_decoders() -> None:
    """Imports the decoders up front. Later, no file descriptor may be free to import them."""
    for plugin in ("Avif", "Bmp", "Gif", "Jpeg", "Png", "Tiff", "WebP"):
        import_module(f"PIL.{plugin}ImagePlugin")
    for module in ("PIL.ImageCms", "_pi_heif"):
        import_module(module)

"""TIFF. Pillow reads only some of its layouts, so errors tell unsupported files from corrupt."""

import io
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from PIL import Image
from PIL.ExifTags import Base as Tag

from pixrelay.imaging.pillow import load
from pixrelay.imaging.source import Source, from_pillow

_COLOURS = {0: "grey", 1: "grey", 2: "RGB", 3: "palette", 5: "CMYK", 6: "YCbCr", 8: "Lab"}
_MOST_BYTES_A_PIXEL = 8
_NUMBERS = {1: "", 2: " signed", 3: " float"}
_COMPRESSIONS = {
    **dict.fromkeys([33003, 33005, 34712], "JPEG 2000"),
    **dict.fromkeys([50002, 52546], "JPEG XL"),
    34887: "LERC",
    50001: "WebP",
}


def open_tiff(data: bytes) -> Source:
    from PIL.TiffImagePlugin import TiffImageFile

    if data.startswith(b"MM\0+"):
        raise ValueError("big-endian BigTIFF is not supported")
    try:
        image = TiffImageFile(io.BytesIO(data))
    except SyntaxError:
        raise _why_refused(data) from None
    tags = image.tag_v2
    bits = tags.get(Tag.BitsPerSample, (1,))[0]
    raw = image.info["compression"] == "raw"
    # With separate planes, Pillow reads uncompressed samples as 8-bit, and loses the second of two.
    bands = len(image.getbands())
    if tags.get(Tag.PlanarConfiguration) == 2 and (bands == 2 or (raw and bands > 2 and bits != 8)):
        raise _unsupported_layout(tags)
    if not raw and isinstance(arguments := image.tile[0].args, tuple):
        # libtiff brings signed and float samples to native order, and Pillow would swap them back.
        packing, *rest = arguments
        image.tile = [image.tile[0]._replace(args=(re.sub("B(?=[SF]$)", "N", packing), *rest))]
    image.info["bits"] = bits
    image.info["signed"] = tags.get(Tag.SampleFormat, (1,))[0] == 2
    image.info["white_is_zero"] = tags.get(Tag.PhotometricInterpretation) == 0
    if not isinstance(image.info.get("xmp"), bytes):
        image.info.pop("xmp", None)  # Pillow would trip on it

    def decode(_: int) -> Image.Image:
        try:
            return load(image)
        except (OSError, ValueError) as error:
            if "unknown raw mode" in str(error):
                raise _unsupported_layout(tags) from None
            if "decoder error" in str(error):  # the same for damage and for a missing codec
                raise ValueError(
                    f"its pixels are damaged, or their compression ({_compression(tags)}) "
                    "is not supported"
                ) from None
            raise

    # One strip may hold the whole image. Pillow applies the orientation, which makes a copy.
    source = from_pillow(image, decoder_bytes=8)
    # A tile is decoded whole, and may be far larger than the image.
    tile = _MOST_BYTES_A_PIXEL * tags.get(Tag.TileWidth, 0) * tags.get(Tag.TileLength, 0)
    return replace(source, decode=decode, fixed_bytes=tile, orientation=1)


def _why_refused(data: bytes) -> Exception:
    """Pillow raises the same for a directory that is cut short and for one that it can't use."""
    from PIL.TiffImagePlugin import COMPRESSION_INFO, ImageFileDirectory_v2

    tags = ImageFileDirectory_v2(data[: 16 if data.startswith(b"II+") else 8])
    file = io.BytesIO(data)
    file.seek(first := tags.next)
    tags.load(file)
    cut_short = tags.next == first  # the link to the next directory is read last
    has_pixels = Tag.StripOffsets in tags or Tag.TileOffsets in tags
    if cut_short or not (has_pixels and tags.get(Tag.ImageWidth) and tags.get(Tag.ImageLength)):
        return EOFError()
    if tags.get(Tag.Compression, 1) not in COMPRESSION_INFO:
        return ValueError(f"its compression ({_compression(tags)}) is not supported")
    return _unsupported_layout(tags)


def _compression(tags: Mapping[int, Any]) -> str:
    from PIL.TiffImagePlugin import COMPRESSION_INFO

    code = tags.get(Tag.Compression, 1)
    return _COMPRESSIONS.get(code) or COMPRESSION_INFO.get(code, f"number {code}")


def _unsupported_layout(tags: Mapping[int, Any]) -> ValueError:
    space = tags.get(Tag.PhotometricInterpretation, 0)
    colours = _COLOURS.get(space, f"colour space {space}")
    alpha = " with alpha" if {1, 2} & set(tags.get(Tag.ExtraSamples, ())) else ""
    samples, bits = tags.get(Tag.SamplesPerPixel, 1), tags.get(Tag.BitsPerSample, (1,))[0]
    numbers = _NUMBERS.get(tags.get(Tag.SampleFormat, (1,))[0], " complex or untyped")
    planes = " in separate planes" if tags.get(Tag.PlanarConfiguration) == 2 else ""
    return ValueError(
        f"its layout is not supported: {colours}{alpha}, {samples} x {bits}-bit{numbers}{planes}"
    )

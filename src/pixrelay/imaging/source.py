"""An image whose header has been read, so that limits can be checked before it is decoded."""

import re
import struct
from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image, ImageFile

from pixrelay.errors import LimitError
from pixrelay.imaging.colour import bytes_to_flatten
from pixrelay.imaging.pillow import load

_ORIENTATION_TAG = 0x0112
_LONG = 4
_XMP_ORIENTATION = re.compile(rb"""tiff:Orientation(?:=["']|>)([0-9])""")


@dataclass(slots=True)
class Source:
    size: tuple[int, int]  # width and height as stored; `decode` may crop or turn it
    decode: Callable[[int], Image.Image]  # the pixels, shrunk by one of `shrinks`
    bytes_per_pixel: int  # at the peak of decoding and conversion, for each pixel that it returns
    fixed_bytes: int = 0  # held by the decoder whatever the shrink
    shrinks: tuple[int, ...] = (1,)
    orientation: int = 1  # the EXIF orientation that is still to be applied
    profile: bytes | None = None

    def memory(self, shrink: int) -> int:
        width, height = self.size
        return self.fixed_bytes + self.bytes_per_pixel * width * height // shrink**2


def from_pillow(image: ImageFile.ImageFile, decoder_bytes: int = 0) -> Source:
    """`decoder_bytes` is what the format's library holds for each pixel, beside Pillow's copy."""
    profile = image.info.get("icc_profile")
    profile = profile if isinstance(profile, bytes) else None
    return Source(
        size=image.size,
        decode=lambda _: load(image),
        bytes_per_pixel=bytes_to_flatten(image, profile) + decoder_bytes,
        orientation=orientation(image.info.get("exif"), image.info.get("xmp")),
        profile=profile,
    )


def check_pixels(width: int, height: int, limit: int) -> None:
    if width * height > limit:
        raise LimitError(
            f"the image has {width:,} x {height:,} pixels, "
            f"over the limit of {limit:,} (--max-pixels)"
        )


def orientation(exif: bytes | None, xmp: bytes | None) -> int:
    """1 to 8. As in Pillow, XMP counts only where EXIF has no orientation."""
    value = _exif_orientation(exif)
    if value is None and xmp and (found := _XMP_ORIENTATION.search(xmp)):
        value = int(found[1])
    return value if value and value <= 8 else 1


def _exif_orientation(exif: bytes | None) -> int | None:
    """Broken EXIF has none, as in a browser."""
    # Pillow's reader takes a tenth of a small photo's whole time, and warns about each flaw.
    tiff = (exif or b"").removeprefix(b"Exif\0\0")
    order = {b"II": "<", b"MM": ">"}.get(tiff[:2])
    if order is None:
        return None
    try:
        (directory,) = struct.unpack_from(f"{order}I", tiff, 4)
        (entries,) = struct.unpack_from(f"{order}H", tiff, directory)
        for at in range(directory + 2, directory + 2 + 12 * entries, 12):
            tag, kind = struct.unpack_from(f"{order}HH", tiff, at)
            if tag == _ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + "HI"[kind == _LONG], tiff, at + 8)
                return int(value)
    except struct.error:
        pass
    return None

"""An image whose header has been read, so that it can be judged before its pixels cost anything."""

import struct
from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image

from pixrelay.errors import LimitError

_ORIENTATION_TAG = 0x0112
_LONG = 4


@dataclass(slots=True)
class Source:
    size: tuple[int, int]  # width and height of what `decode(1)` returns
    decode: Callable[[int], Image.Image]  # the pixels, shrunk by one of `shrinks`
    bytes_per_pixel: int  # at the peak of decoding and conversion, for each pixel that it returns
    fixed_bytes: int = 0  # held by the decoder whatever the shrink
    shrinks: tuple[int, ...] = (1,)
    orientation: int = 1  # the EXIF orientation that is still to be applied
    profile: bytes | None = None

    def memory(self, shrink: int) -> int:
        width, height = self.size
        return self.fixed_bytes + self.bytes_per_pixel * width * height // shrink**2


def check_pixels(width: int, height: int, limit: int) -> None:
    if width * height > limit:
        raise LimitError(
            f"the image has {width:,} x {height:,} pixels, "
            f"over the limit of {limit:,} (--max-pixels)"
        )


def exif_orientation(exif: bytes | None) -> int:
    """1 to 8. Broken EXIF counts as upright, as it does in a browser."""
    # Pillow's reader takes a tenth of a small photo's whole time, and warns about each flaw.
    tiff = (exif or b"").removeprefix(b"Exif\0\0")
    order = {b"II": "<", b"MM": ">"}.get(tiff[:2])
    if order is None:
        return 1
    try:
        (directory,) = struct.unpack_from(f"{order}I", tiff, 4)
        (entries,) = struct.unpack_from(f"{order}H", tiff, directory)
        for at in range(directory + 2, directory + 2 + 12 * entries, 12):
            tag, kind = struct.unpack_from(f"{order}HH", tiff, at)
            if tag == _ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + "HI"[kind == _LONG], tiff, at + 8)
                return int(value) if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1

"""Photos whose objects are known: frames of one primary colour, filled with another."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from tests.imaging.pictures import encode, exif
from tests.support.colours import PRIMARIES

# Each undoes the EXIF orientation of its number.
_STORED = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}
# Dull enough that the detector ignores them, and strong enough to outweigh a frame.
_FILLS = {"red": (250, 130, 130), "green": (130, 250, 130), "blue": (130, 130, 250)}


def scene(size, *objects, orientation=1):
    """Each object is its frame's colour, its fill's (or None to be solid) and its rectangle."""
    image = Image.new("RGB", size, (90, 90, 90))
    for frame, fill, (left, top, right, bottom) in objects:
        outline, width = PRIMARIES[frame], max(1, min(right - left, bottom - top) // 16)
        inside = _FILLS[fill] if fill else outline
        ImageDraw.Draw(image).rectangle((left, top, right - 1, bottom - 1), inside, outline, width)
    return stored(image, orientation)


def stored(image, orientation):
    """A file that shows this image once it is turned upright."""
    turned = image.transpose(_STORED[orientation]) if orientation > 1 else image
    file = encode(turned, exif=exif(orientation), compress_level=1)
    assert upright(file).tobytes() == image.tobytes()
    return file


def upright(file):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(file)))


def edges(entry):
    return np.array([*entry["box"].values()])

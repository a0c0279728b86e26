"""Images and colour profiles made on the spot, and the tensor of a file as plain levels."""

import io
import itertools
import struct
import zlib
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from pixrelay.imaging.preprocess import Preprocessor, normalise
from pixrelay.imaging.recipe import Recipe

COFFEE = Path(__file__).parents[2] / "examples" / "coffee.jpg"
# Made from `quadrants()` with pillow-heif, since pi-heif has no encoder.
HEIC = Path(__file__).parent / "data"
PREPROCESSOR = Preprocessor(max_pixels=256_000_000)


def tensor(data, recipe, preprocessor=PREPROCESSOR):
    out = np.full(recipe.shape, np.nan, np.float32)
    normalise(preprocessor.prepare(data, recipe).pixels, recipe, out)
    return out


def levels(data, size=(48, 64), **fields):
    """Height x width x channels, from 0 to 255."""
    plain = {"mode": "squash", "layout": "HWC", "scale": 1, "mean": 0, "std": 1}
    return tensor(data, Recipe(size=size, **plain | fields))


def error(actual, expected):
    """The mean difference, in levels."""
    return np.abs(actual - np.asarray(expected, np.float32)).mean()


def encode(image, file_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


@cache
def photo(width=64, height=48):
    return Image.open(COFFEE).resize((width, height))


def quadrants():
    """64 x 48, and different after every turn and flip."""
    colours = [[(200, 40, 40), (40, 200, 40)], [(40, 40, 200), (220, 220, 220)]]
    return Image.fromarray(np.array(colours, np.uint8).repeat(24, 0).repeat(32, 1))


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def png_chunk(name, content):
    checksum = zlib.crc32(name + content)
    return struct.pack(">I", len(content)) + name + content + struct.pack(">I", checksum)


def png(width, height, bits, colour_type, rows, *chunks):
    """For what Pillow can't write."""
    header = png_chunk(b"IHDR", struct.pack(">IIBB3x", width, height, bits, colour_type))
    pixels = png_chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"".join([b"\x89PNG\r\n\x1a\n", header, *chunks, pixels, png_chunk(b"IEND", b"")])


def _fixed(*numbers):
    return b"".join(struct.pack(">i", round(number * 65536)) for number in numbers)


def _xyz(*numbers):
    return b"XYZ \0\0\0\0" + _fixed(*numbers)


def _curve(gamma):
    return b"curv" + struct.pack(">4xIH2x", 1, round(gamma * 256))


def _profile(kinds, tags):
    d50 = (0.9642, 1, 0.8249)
    tags = tags | {b"wtpt": _xyz(*d50)}
    at, table = 132 + 12 * len(tags), b""
    for name, content in tags.items():
        table += struct.pack(">4sII", name, at, len(content))
        at += len(content)
    header = struct.pack(">I4xI12s12x4s28x12s48x", at, 0x02100000, kinds, b"acsp", _fixed(*d50))
    return header + struct.pack(">I", len(tags)) + table + b"".join(tags.values())


def adobe_rgb_profile():
    primaries = {
        b"rXYZ": _xyz(0.60974, 0.31111, 0.01947),
        b"gXYZ": _xyz(0.20528, 0.62567, 0.06087),
        b"bXYZ": _xyz(0.14919, 0.06322, 0.74457),
    }
    curves = dict.fromkeys([b"rTRC", b"gTRC", b"bTRC"], _curve(2.2))
    return _profile(b"mntrRGB XYZ ", primaries | curves)


def grey_profile(gamma):
    return _profile(b"mntrGRAYXYZ ", {b"kTRC": _curve(gamma)})


def grey_ink_profile():
    """A press on which any full ink prints L* = 50, so that its effect can't be mistaken."""
    ramp = bytes(range(256))
    corners = itertools.product((0, 1), repeat=4)
    grid = b"".join(bytes([128 if any(inks) else 255, 128, 128]) for inks in corners)
    head = b"mft1\0\0\0\0\4\3\2\0" + _fixed(1, 0, 0, 0, 1, 0, 0, 0, 1)
    return _profile(b"prtrCMYKLab ", {b"A2B0": head + ramp * 4 + grid + ramp * 3})

"""A sound file is read rightly, or refused for what it is and never as damaged."""

import struct
import zlib

import numpy as np
import pytest

from pixrelay.errors import BadInputError
from tests.imaging.pictures import encode, error, levels, photo

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL.TiffImagePlugin")

GREY, RGB, CMYK = 1, 2, 5
DEFLATE = 8


def tiff(samples, colours, compression=1, alpha=False, planes=False):
    """By TIFF 6.0, from height x width x channels, in the array's byte order."""
    order = ">" if samples.dtype.byteorder == ">" else "<"
    height, width, channels = samples.shape
    strips = [part.tobytes() for part in (samples.transpose(2, 0, 1) if planes else [samples])]
    strips = [zlib.compress(strip) if compression == DEFLATE else strip for strip in strips]
    tags = {
        256: [width],
        257: [height],
        258: [8 * samples.itemsize] * channels,
        259: [compression],
        262: [colours],
        273: [8 + sum(map(len, strips[:n])) for n in range(len(strips))],
        277: [channels],
        279: [len(strip) for strip in strips],
        284: [1 + planes],
        **({338: [2]} if alpha else {}),
        339: ["uif".index(samples.dtype.kind) + 1] * channels,
    }
    body, entries = b"".join(strips), b""
    for tag, values in tags.items():
        value = struct.pack(f"{order}{len(values)}H", *values)
        if len(value) > 4:
            value, body = struct.pack(f"{order}I", 8 + len(body)), body + value
        entries += struct.pack(f"{order}HHI4s", tag, 3, len(values), value)
    header = struct.pack(f"{order}2sHI", b"MM" if order == ">" else b"II", 42, 8 + len(body))
    return header + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def blank(channels, dtype="u1"):
    return np.full((6, 8, channels), 10, dtype)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (tiff(blank(5), CMYK, alpha=True), "CMYK with alpha, 5 x 8-bit"),
        (tiff(blank(3, "f4"), RGB), "RGB, 3 x 32-bit float"),
        (tiff(blank(1, "f8"), GREY), "grey, 1 x 64-bit float"),
        (tiff(blank(2, "u2"), GREY, alpha=True), "grey with alpha, 2 x 16-bit"),
        (tiff(blank(13), GREY), "grey, 13 x 8-bit"),
        (tiff(blank(3, "u2"), RGB, planes=True), "RGB, 3 x 16-bit in separate planes"),
        (tiff(blank(2), GREY, DEFLATE, alpha=True, planes=True), "alpha, 2 x 8-bit in separate"),
        (tiff(blank(3), RGB, compression=34712), "JPEG 2000"),
        (tiff(blank(3), RGB, compression=50001), "WebP"),
        (b"MM\0+\0\x08\0\0" + struct.pack(">Q", 16) + bytes(16), "big-endian BigTIFF"),
        *[
            (encode(photo(), "JPEG").replace(b"\xff\xc0", marker), name)
            for marker, name in [(b"\xff\xf7", "JPEG-LS"), (b"\xff\xc5", "hierarchical")]
        ],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_refusal_names_the_kind(data, message):
    with pytest.raises(BadInputError, match=message) as refusal:
        levels(data)
    assert "not supported" in str(refusal.value)
    assert "corrupt" not in str(refusal.value)


def test_a_tiff_cut_in_its_directory_is_called_truncated():
    data = tiff(blank(5), CMYK, alpha=True)
    for length in range(8, len(data)):
        with pytest.raises(BadInputError, match="truncated"):
            levels(data[:length])


@pytest.mark.parametrize("compression", [1, DEFLATE])
@pytest.mark.parametrize("dtype", [">f4", ">i2", ">i4", "<f4", "<i2", "<i4"])
def test_either_byte_order(dtype, compression):
    grey = np.asarray(photo().convert("L"))[..., None]
    assert error(levels(tiff(grey.astype(dtype), GREY, compression)), grey) == 0


@pytest.mark.parametrize(("dtype", "compression"), [("u1", 1), ("u1", DEFLATE), ("u2", DEFLATE)])
def test_separate_planes(dtype, compression):
    samples = np.asarray(photo(), dtype) * (np.iinfo(dtype).max // 255)
    assert error(levels(tiff(samples, RGB, compression, planes=True)), photo()) == 0

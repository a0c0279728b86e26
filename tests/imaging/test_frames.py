"""Files whose picture is not simply their pixels: a crop, or a frame on a larger canvas."""

import io
import struct

import pytest
from PIL import Image

from pixrelay.errors import BadInputError, LimitError
from pixrelay.imaging.preprocess import Preprocessor
from pixrelay.imaging.recipe import Recipe
from tests.imaging.pictures import encode, error, levels, photo, tensor

BACKGROUND = (10, 120, 240)
AVIF = encode(photo(), "AVIF")


def box(name, content):
    return struct.pack(">I4s", 8 + len(content), name) + content


def clap(width, height, across, down):
    return box(b"clap", struct.pack(">4IiIiI", width, 1, height, 1, across, 1, down, 1))


def avif(*properties, linked=True):
    """`AVIF` with more properties, which libavif writes but Pillow has no option for."""
    meta, iprp, ipco, ipma, mdat, iloc = (
        AVIF.index(name) - 4 for name in (b"meta", b"iprp", b"ipco", b"ipma", b"mdat", b"iloc")
    )
    links = AVIF[ipma + 19 : mdat]  # of the only item, which has each property once
    if linked:
        links += bytes(0x81 + len(links) + n for n in range(len(properties)))
    table = box(b"ipma", AVIF[ipma + 8 : ipma + 18] + bytes([len(links)]) + links)
    group = box(b"iprp", box(b"ipco", AVIF[ipco + 8 : ipma] + b"".join(properties)) + table)
    data = bytearray(AVIF[:meta] + box(b"meta", AVIF[meta + 8 : iprp] + group))
    struct.pack_into(">I", data, iloc + 22, len(data) + 8)  # where the pixels now start
    return bytes(data) + AVIF[mdat:]


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("angle", range(4))
def test_an_avif_is_cropped_then_turned_then_mirrored(angle, axis):
    """The order is MIAF's. `irot` turns anticlockwise, and `imir` 0 swaps top and bottom."""
    properties = [clap(40, 20, -8, 6), box(b"irot", bytes([angle]))]
    expected = Image.open(io.BytesIO(AVIF)).crop((4, 20, 44, 40)).rotate(90 * angle, expand=True)
    if axis is not None:
        properties.append(box(b"imir", bytes([axis])))
        flips = Image.Transpose.FLIP_TOP_BOTTOM, Image.Transpose.FLIP_LEFT_RIGHT
        expected = expected.transpose(flips[axis])
    assert error(levels(avif(*properties), expected.size[::-1], mode="pad"), expected) == 0


def test_a_crop_that_is_not_the_primary_pictures_is_ignored():
    data = avif(clap(40, 20, 0, 0), linked=False)
    assert error(levels(data), Image.open(io.BytesIO(AVIF))) == 0


@pytest.mark.parametrize(
    ("properties", "message"),
    [
        ([clap(40, 20, 14, 0)], "outside the picture"),
        ([clap(0, 20, 0, 0)], "is empty"),
        ([box(b"irot", b"\1"), clap(40, 20, 0, 0)], "follows its rotation"),
    ],
)
def test_a_wrong_crop_is_refused(properties, message):
    with pytest.raises(BadInputError, match=message):
        levels(avif(*properties))


def test_the_pixel_limit_counts_what_is_decoded():
    with pytest.raises(LimitError, match="64 x 48"):
        tensor(avif(clap(2, 2, 0, 0)), Recipe(), Preprocessor(100))


@pytest.mark.parametrize("options", [{}, {"transparency": 3}], ids=["opaque", "transparent"])
@pytest.mark.parametrize("mode", ["P", "L"])
def test_a_small_gif_frame_lies_on_the_background(mode, options):
    data = bytearray(encode(photo(30, 20).convert(mode), "GIF", **options))
    frame = Image.open(io.BytesIO(data)).convert("RGBA")
    expected = Image.new("RGB", (64, 48), BACKGROUND)
    expected.paste(frame, (5, 9), frame)
    struct.pack_into("<HH", data, data.index(b",\0\0\0\0\x1e\0\x14\0") + 1, 5, 9)
    struct.pack_into("<HH", data, 6, 64, 48)
    assert error(levels(bytes(data), background=BACKGROUND), expected) == 0


def test_a_small_webp_frame_lies_on_the_background():
    """libwebp trims the clear border off each frame, and then marks the file as opaque."""
    first, second = Image.new("RGBA", (64, 48)), Image.new("RGBA", (64, 48))
    first.paste(photo(31, 21), (6, 10))
    second.paste("red", (6, 10, 20, 20))
    data = encode(first, "WEBP", lossless=True, save_all=True, append_images=[second])
    expected = Image.new("RGB", (64, 48), BACKGROUND)
    expected.paste(first, mask=first)
    assert error(levels(data, background=BACKGROUND), expected) == 0

import contextlib
import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from pixrelay.errors import BadInputError, LimitError
from pixrelay.imaging.preprocess import Preprocessor
from pixrelay.imaging.recipe import Recipe
from tests.imaging.pictures import (
    HEIC,
    encode,
    error,
    exif,
    levels,
    photo,
    png_chunk,
    quadrants,
    tensor,
)

FILES = {
    **{n: encode(photo(), n) for n in ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")},
    "progressive JPEG": encode(photo(), "JPEG", progressive=True),
    "JPEG with restarts": encode(photo(), "JPEG", restart_marker_rows=1),
    "lossless WebP": encode(photo(), "WEBP", lossless=True),
    "LZW TIFF": encode(photo(), "TIFF", compression="tiff_lzw"),
    "BigTIFF": encode(photo(), "TIFF", big_tiff=True),
    "HEIC": (HEIC / "plain.heic").read_bytes(),
}
JPEGS = [name for name in FILES if "JPEG" in name]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL.TiffImagePlugin")


@pytest.fixture(params=[False, True], ids=["strict Pillow", "lenient Pillow"])
def _either_switch(request, monkeypatch):
    """Training code often sets this, and a hook or a model may import such code."""
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", request.param)


@pytest.mark.parametrize("name", FILES)
def test_each_format_decodes(name):
    if name == "HEIC":
        assert error(levels(FILES[name]), quadrants()) < 2
    else:
        assert error(levels(FILES[name]), Image.open(io.BytesIO(FILES[name])).convert("RGB")) < 0.1


@pytest.mark.parametrize("name", ["GIF", "PNG", "WEBP", "AVIF", "TIFF", "MPO"])
def test_the_first_frame_counts(name):
    first, second = (Image.new("RGB", (32, 32), colour) for colour in ((200, 40, 40), "blue"))
    data = encode(first, name, save_all=True, append_images=[second], disposal=2)
    assert error(levels(data), (200, 40, 40)) < 2


@pytest.mark.parametrize("name", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation(name, orientation):
    tagged = quadrants()
    tagged.info["exif"] = exif(orientation)
    upright = ImageOps.exif_transpose(tagged)
    data = encode(quadrants(), name, exif=exif(orientation))
    assert error(levels(data, upright.size[::-1], mode="pad"), upright) < 6


def test_a_heic_is_turned_once():
    assert error(levels((HEIC / "turned.heic").read_bytes(), mode="pad"), quadrants()) < 2


def test_a_heics_damaged_metadata_does_not_matter():
    data = (HEIC / "turned.heic").read_bytes().replace(b"Exif", b"\xffxif", 1)
    assert error(levels(data), quadrants()) < 2


def test_a_recipe_can_ignore_orientation():
    assert error(levels(encode(photo(), exif=exif(6)), upright=False), photo()) == 0


def test_a_little_endian_orientation_stored_as_a_long():
    tags = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 0x0112, 4, 1, 3, 0)
    assert error(levels(encode(photo(), exif=tags)), photo().rotate(180)) == 0


@pytest.mark.parametrize("name", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "tags", [exif(0), exif(9), exif(6)[:20], b"Exif\0\0junk", b"Exif\0\0MM\0*\xff\xff\xff\xff"]
)
def test_broken_exif_counts_as_upright(name, tags):
    assert error(levels(encode(photo(), name, exif=tags)), levels(FILES[name])) == 0


@pytest.mark.usefixtures("_either_switch")
@pytest.mark.parametrize("name", FILES)
def test_a_truncated_file_is_refused(name):
    data = FILES[name]
    for length in range(0, len(data) * 9 // 10, len(data) // 50):
        with pytest.raises(BadInputError):
            levels(data[:length])


@pytest.mark.usefixtures("_either_switch")
@pytest.mark.parametrize("tail", [b"\xff\xd9", bytes(5000)], ids=["end marker", "zeros"])
@pytest.mark.parametrize("name", JPEGS)
def test_part_of_a_jpeg_is_refused_however_it_ends(name, tail):
    with pytest.raises(BadInputError, match="truncated"):
        levels(FILES[name][:-100] + tail)


def test_a_progressive_jpeg_cut_between_scans_is_refused():
    data = FILES["progressive JPEG"]
    with pytest.raises(BadInputError, match="truncated"):
        levels(data[: data.rindex(b"\xff\xc4")])


@pytest.mark.parametrize(
    "alter",
    [
        pytest.param(lambda data: data[:-2], id="no end marker"),
        pytest.param(lambda data: data + bytes(1000), id="zeros after"),
        pytest.param(lambda data: data + random.Random(0).randbytes(200_000), id="video after"),
        pytest.param(lambda data: data[:-2] + b"padding" * 9 + data[-2:], id="junk before the end"),
        pytest.param(lambda data: data[:20] + b"junk" + data[20:], id="junk between segments"),
        pytest.param(lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\7"), id="unknown version"),
    ],
)
@pytest.mark.parametrize("size", [(48, 64), (2, 2)], ids=["full scale", "shrunk"])
@pytest.mark.parametrize("name", JPEGS)
def test_a_jpeg_with_all_its_pixels_is_accepted(name, size, alter):
    assert error(levels(alter(FILES[name]), size), levels(FILES[name], size)) < 0.1


@pytest.mark.parametrize(
    "chunk",
    [
        pytest.param(png_chunk(b"zTXt", b"n\0\0" + zlib.compress(bytes(2**22))), id="huge note"),
        pytest.param(png_chunk(b"tEXt", b"n\0text")[:-4] + b"oops", id="bad checksum"),
        pytest.param(png_chunk(b"iCCP", b"n\0\0junk"), id="bad profile"),
    ],
)
def test_a_pngs_notes_do_not_matter(chunk):
    data = FILES["PNG"]
    assert error(levels(data[:33] + chunk + data[33:]), photo()) == 0


def test_a_png_without_its_end_is_accepted():
    assert error(levels(FILES["PNG"][:-12]), photo()) == 0


@pytest.mark.usefixtures("_either_switch")
def test_a_png_with_damaged_pixels_is_refused():
    data = FILES["PNG"]
    with pytest.raises(BadInputError, match="checksum"):
        levels(data[:500] + b"oops" + data[504:])


@pytest.mark.parametrize("name", FILES)
def test_damage_gives_a_tensor_or_a_refusal(name):
    chance = random.Random(name)
    preprocessor = Preprocessor(max_pixels=1_000_000)
    for _ in range(100):
        data = bytearray(FILES[name])
        for _ in range(chance.randint(1, 4)):
            data[chance.randrange(chance.choice([40, 300, len(data)]))] = chance.randrange(256)
        with contextlib.suppress(BadInputError, LimitError):
            assert np.isfinite(tensor(bytes(data), Recipe(size=8), preprocessor)).all()

import os
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pixrelay.errors import BadInputError, LimitError
from pixrelay.imaging.preprocess import NeedsMemoryError, Preprocessor
from pixrelay.imaging.recipe import Recipe
from tests.imaging.pictures import (
    HEIC,
    PREPROCESSOR,
    adobe_rgb_profile,
    encode,
    error,
    exif,
    levels,
    photo,
    png,
    tensor,
)

FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF"]
# VmHWM, because ru_maxrss starts from the parent's.
MEASURE = """
import sys
from pixrelay.errors import LimitError
from pixrelay.imaging.formats import import_decoders
from pixrelay.imaging.preprocess import Preprocessor, Recipe

def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1024

data, recipe = sys.stdin.buffer.read(), Recipe(mode=sys.argv[1])
import_decoders()
preprocessor, before = Preprocessor(256_000_000), peak()
try:
    preprocessor.prepare(data, recipe)
except LimitError:
    print("refused", peak() - before)
else:
    print("answered", peak() - before)
"""


def peak_mib(data, outcome="answered", mode="crop"):
    if not Path("/proc/self/status").exists():
        pytest.skip("peak memory is read from /proc")
    command = [sys.executable, "-c", MEASURE, mode]
    # Otherwise glibc keeps freed blocks for each thread, and they would count as held.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(2**20)}
    said, peak = subprocess.check_output(command, input=data, env=env).decode().split()
    assert said == outcome
    return int(peak)


def flat_jpeg(width, height):
    """A mid-grey colour JPEG, made without its pixels: every row of blocks is the same."""
    data = encode(Image.new("RGB", (width, 16), (128,) * 3), "JPEG")
    frame, scan = data.index(b"\xff\xc0") + 5, data.index(b"\xff\xda") + 14
    header = data[:frame] + struct.pack(">H", height) + data[frame + 2 : scan]
    return header + data[scan:-2] * (height // 16) + data[-2:]


@pytest.mark.parametrize("name", [*FORMATS, "HEIC"])
def test_the_pixel_limit_is_exact(name):
    data = (HEIC / "plain.heic").read_bytes() if name == "HEIC" else encode(photo(), name)
    tensor(data, Recipe(), Preprocessor(64 * 48))
    with pytest.raises(LimitError, match=r"64 x 48 pixels.*3,071 \(--max-pixels\)"):
        tensor(data, Recipe(), Preprocessor(64 * 48 - 1))


@pytest.mark.parametrize("name", ["JPEG", "PNG", "AVIF", "GIF", "BMP"])
def test_pillows_own_limit_plays_no_part(name, monkeypatch):
    data = encode(photo(), name)
    expected = levels(data)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert error(levels(data), expected) == 0


def test_where_pillows_limit_does_apply_it_is_named(monkeypatch):
    data = encode(photo(), "TIFF")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with pytest.raises(LimitError, match="MAX_IMAGE_PIXELS"):
        levels(data)


def test_bombs_are_refused_from_their_headers():
    gif = bytearray(encode(photo(), "GIF", disposal=2))
    frame = gif.index(b",\0\0\0\0\x40\0\x30\0")
    gif[frame + 5 : frame + 9] = struct.pack("<HH", 20_000, 20_000)
    for bomb in (png(60_000, 60_000, 8, 6, []), bytes(gif)):
        assert peak_mib(bomb, "refused") < 20


def test_a_side_has_a_limit():
    with pytest.raises(LimitError, match="a side"):
        levels(png(1, 200_000_000, 8, 0, []))


def test_a_flood_of_scans_is_refused():
    data = encode(photo(), "JPEG", progressive=True)
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    with pytest.raises(BadInputError, match="scans"):
        levels(data[:-2] + last_scan * 500 + data[-2:])


def test_a_200_megapixel_jpeg_takes_little_memory():
    assert peak_mib(flat_jpeg(16_320, 12_240)) < 40


@pytest.mark.parametrize("mode", ["crop", "squash", "pad"])
@pytest.mark.parametrize("size", [(1, 60_000), (60_000, 1), (1, 1)], ids=str)
def test_strips(size, mode):
    for name in ("PNG", "JPEG"):
        data = encode(Image.new("RGB", size, (90, 90, 90)), name)
        assert error(levels(data, 224, mode=mode, background=90), 90) < 1


def test_a_strip_takes_little_memory():
    assert peak_mib(encode(Image.new("RGB", (1, 60_000))), mode="squash") < 20


def estimated_mib(data):
    with pytest.raises(NeedsMemoryError) as needed:
        PREPROCESSOR.prepare(data, Recipe(), memory=0)
    return needed.value.size / 2**20


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        *(("PNG", mode, {}) for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")),
        ("PNG", "RGB", {"transparency": (0, 0, 0), "icc_profile": adobe_rgb_profile()}),
        ("PNG", "I;16", {"transparency": 0}),
        ("PNG", "RGBA", {"icc_profile": adobe_rgb_profile()}),
        ("WEBP", "RGB", {"lossless": True}),
        ("WEBP", "RGBA", {"lossless": True}),
        ("AVIF", "RGBA", {"speed": 10, "subsampling": "4:4:4"}),
        ("GIF", "P", {}),
        ("TIFF", "RGBA", {"compression": "tiff_lzw", "strip_size": 2**30, "exif": exif(6)}),
        ("TIFF", "F", {"compression": "tiff_lzw", "strip_size": 2**30}),
        ("JPEG", "CMYK", {"progressive": True}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value,
)
def test_a_decode_takes_no_more_memory_than_its_header_told(name, mode, options):
    """With 12 megapixels, each byte a pixel is 11 MiB."""
    clear_half = np.zeros((3000, 4000, 4), np.uint8)
    clear_half[:1500] = 255
    image = Image.fromarray(clear_half)
    image = image if "A" in mode else image.convert("L")
    data = encode(image.convert(mode), name, **options)
    assert peak_mib(data) < estimated_mib(data) + 10


def test_a_tiffs_tile_counts_however_small_its_image():
    tags = {256: 16, 257: 16, 258: 8, 259: 8, 262: 1, 322: 2**14, 323: 2**14, 324: 8, 325: 1}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    assert estimated_mib(b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)) > 256


def test_threads_get_their_own_answers():
    files = [encode(photo(200 + n, 150), FORMATS[n % len(FORMATS)]) for n in range(28)]
    with ThreadPoolExecutor(4) as pool:
        for data, result in zip(files, pool.map(levels, files), strict=True):
            assert error(result, levels(data)) == 0

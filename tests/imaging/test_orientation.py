"""Wherever a file keeps its orientation, it is turned as Pillow turns it."""

import io
import struct
import tracemalloc
import zlib

import pytest
from PIL import Image, ImageOps

from tests.imaging.pictures import encode, error, exif, levels, png_chunk, quadrants

FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"]
XMP, HEX_EXIF = b"XML:com.adobe.xmp", b"Raw profile type exif"
PNG = encode(quadrants())


def xmp(orientation):
    return b'<rdf:Description tiff:Orientation="%d"/>' % orientation


def hex_exif(orientation):
    tags = exif(orientation)
    return b"\nexif\n%8d\n%s\n" % (len(tags), tags.hex("\n", -12).encode())


def tagged(name, packet, tags=None):
    tags = tags or {}
    if name == "TIFF":
        return encode(quadrants(), name, tiffinfo=tags | {700: packet})
    block = Image.Exif()
    block.update(tags)
    options = {"exif": block.tobytes()} if tags else {}
    data = encode(quadrants(), name, xmp=packet, **options)
    return data[:33] + text("iTXt", XMP, packet) + data[33:] if name == "PNG" else data


def text(kind, keyword, value):
    content = {
        "tEXt": value,
        "zTXt": b"\0" + zlib.compress(value),
        "iTXt": b"\0\0en\0word\0" + value,
        "iTXt, compressed": b"\1\0\0\0" + zlib.compress(value),
    }[kind]
    return png_chunk(kind[:4].encode(), keyword + b"\0" + content)


def assert_as_pillow(data, size=None):
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    assert size in (None, upright.size)
    assert error(levels(data, upright.size[::-1], mode="pad"), upright) < 0.1


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("orientation", range(10))
def test_xmp(name, orientation):
    assert_as_pillow(tagged(name, xmp(orientation)), (48, 64) if 5 <= orientation <= 8 else None)


@pytest.mark.parametrize("name", FORMATS)
def test_xmp_as_an_element(name):
    assert_as_pillow(tagged(name, b"<tiff:Orientation>6</tiff:Orientation>"), (48, 64))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("tags", [{274: 1}, {274: 3}, {274: 8}, {271: "a maker"}], ids=str)
def test_exif_beside_xmp(name, tags):
    assert_as_pillow(tagged(name, xmp(6), tags))


@pytest.mark.parametrize("at", [33, -12], ids=["before the pixels", "after the pixels"])
@pytest.mark.parametrize("kind", ["tEXt", "zTXt", "iTXt", "iTXt, compressed"])
@pytest.mark.parametrize("note", [(XMP, xmp(6)), (HEX_EXIF, hex_exif(6))], ids=["XMP", "EXIF"])
def test_a_pngs_text(note, kind, at):
    assert_as_pillow(PNG[:at] + text(kind, *note) + PNG[at:], (48, 64))


@pytest.mark.parametrize(
    "chunks",
    [
        png_chunk(b"eXIf", exif(6)[6:]),
        text("tEXt", b"exif", exif(6)),
        png_chunk(b"eXIf", exif(6)[6:]) + text("zTXt", HEX_EXIF, hex_exif(3)),
        text("zTXt", HEX_EXIF, hex_exif(6)) + text("iTXt", XMP, xmp(3)),
        text("iTXt", XMP, xmp(3)) + text("iTXt", XMP, xmp(6)),
    ],
    ids=["eXIf", "EXIF as text", "eXIf over hex", "hex over XMP", "the last XMP"],
)
def test_which_of_a_pngs_notes_wins(chunks):
    assert_as_pillow(PNG[:-12] + chunks + PNG[-12:], (48, 64))


def test_a_jpegs_exif_in_two_segments():
    parts = [b"Exif\0\0" + part for part in (exif(6)[6:14], exif(6)[14:])]
    segments = b"".join(b"\xff\xe1" + struct.pack(">H", len(part) + 2) + part for part in parts)
    assert_as_pillow(b"\xff\xd8" + segments + encode(quadrants(), "JPEG")[2:], (48, 64))


@pytest.mark.parametrize("keyword", [XMP, HEX_EXIF])
@pytest.mark.parametrize("name", [b"tEXt", b"zTXt", b"iTXt"])
@pytest.mark.parametrize("content", [b"", b"\1\0\xff junk"])
def test_damaged_text_counts_as_upright(keyword, name, content):
    data = PNG[:33] + png_chunk(name, keyword + b"\0" + content) + PNG[33:]
    assert error(levels(data), quadrants()) == 0


def test_compressed_text_is_bounded():
    data = PNG[:33] + text("zTXt", XMP, xmp(3) + bytes(2**26)) * 20 + PNG[33:]
    tracemalloc.start()
    try:
        assert error(levels(data), quadrants().rotate(180)) == 0
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()

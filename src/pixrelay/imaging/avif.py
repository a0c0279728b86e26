"""AVIF. Pillow reports the container's rotation and mirror, but not the crop that precedes them."""

import io
import struct
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from pixrelay.imaging.pillow import load
from pixrelay.imaging.source import Source, from_pillow

_MAX_BOXES = 10_000


def open_avif(data: bytes) -> Source:
    from PIL.AvifImagePlugin import AvifImageFile

    image = AvifImageFile(io.BytesIO(data))  # first, so that libavif has checked the boxes
    source = from_pillow(image, decoder_bytes=12)
    properties = dict(_primary_properties(memoryview(data)))
    if b"clap" not in properties:
        return source
    if next(name for name in properties if name in (b"clap", b"irot", b"imir")) != b"clap":
        raise ValueError("its crop (clap) follows its rotation, which AVIF doesn't allow")
    box = _crop_box(properties[b"clap"], image.size)
    return replace(source, decode=lambda _: load(image).crop(box))


def _boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """The name and content of each box at one level of the file."""
    for _ in range(_MAX_BOXES):
        if len(data) < 8:
            return
        (size, name), header = struct.unpack_from(">I4s", data), 8
        if size == 1:
            size, header = int.from_bytes(data[8:16], "big"), 16
        end = max(size, header) if size else len(data)
        yield name, data[header:end]
        data = data[end:]
    raise ValueError(f"it has more than {_MAX_BOXES:,} boxes")


def _child(data: memoryview, wanted: bytes) -> memoryview:
    return next((content for name, content in _boxes(data) if name == wanted), data[:0])


def _primary_properties(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """In their order. Tiles, thumbnails and gain maps have properties of their own."""
    meta = _child(data, b"meta")[4:]  # after a version and flags
    primary = int.from_bytes(_child(meta, b"pitm")[4:], "big")
    group = _child(meta, b"iprp")
    properties = dict(enumerate(_boxes(_child(group, b"ipco")), 1))
    for table in (content for name, content in _boxes(group) if name == b"ipma"):
        entry = struct.Struct(">IB" if table[0] else ">HB")
        code, mask = ("H", 0x7FFF) if table[3] & 1 else ("B", 0x7F)  # the top bit is a flag
        at = 8
        for _ in range(int.from_bytes(table[4:8], "big")):
            item, count = entry.unpack_from(table, at)
            links = struct.Struct(f">{count}{code}")
            if item == primary:
                indexes = [link & mask for link in links.unpack_from(table, at + entry.size)]
                yield from (properties[index] for index in indexes if index)
            at += entry.size + links.size


def _crop_box(clap: memoryview, size: tuple[int, int]) -> tuple[int, int, int, int]:
    """`clap` holds four fractions: a width, a height, and how far its centre is off the image's."""
    terms = struct.unpack_from(">4IiIiI", clap)
    width, height, across, down = map(Fraction, terms[::2], terms[1::2])
    left, top = across + (size[0] - width) / 2, down + (size[1] - height) / 2
    if min(left, top, width - 1, height - 1, size[0] - left - width, size[1] - top - height) < 0:
        raise ValueError("its crop (clap) is empty or reaches outside the picture")
    return int(left), int(top), int(left + width), int(top + height)

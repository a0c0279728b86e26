"""JPEG, the fast path.

libjpeg fills a file's missing parts with grey and only warns. Pillow hides those warnings, so we
decode with simplejpeg, and fall back to Pillow for valid files that simplejpeg can't read.
"""

import io
import re
import struct
from collections.abc import Iterator
from functools import partial

import numpy as np
import simplejpeg
from PIL import Image

from pixrelay.imaging.pillow import load, view
from pixrelay.imaging.source import Source, orientation

_APP1, _APP2, _SOS = 0xE1, 0xE2, 0xDA
_FRAMES = {0xC0, 0xC1, 0xC2, 0xC3, 0xC9, 0xCA}
_UNSUPPORTED = {
    **dict.fromkeys([0xC5, 0xC6, 0xC7, 0xCD, 0xCE, 0xCF, 0xDE], "hierarchical JPEG"),
    0xCB: "lossless JPEG with arithmetic coding",
    0xF7: "JPEG-LS",
}
_PROGRESSIVE = {0xC2, 0xCA}
_SCALABLE = {0xC0, 0xC1, 0xC9} | _PROGRESSIVE
_END = b"\xff\xd9"
_XMP = b"http://ns.adobe.com/xap/1.0/\0"
_COLOURS = {1: "GRAY", 3: "RGBA", 4: "CMYK"}

# A marker that has a length. As in libjpeg, stray bytes before it are skipped.
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_SCAN = re.compile(rb"\xff\xda\0(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")
# A scan can be ten bytes long and still cost a pass over the whole image. Encoders write about ten.
_MAX_SCANS = 100
_MAX_SEGMENTS = 10_000
_LOST_PIXELS = re.compile("premature end|instead of RST|bad (Huffman|arithmetic) code", re.I)


def open_jpeg(data: bytes) -> Source:
    """Of a phone's multi-picture file or motion photo, this is the main picture."""
    frame, kind, exif, xmp, profile = b"", 0, [], None, {}
    for marker, start, end in _segments(data):
        if marker in _FRAMES and not frame:
            frame, kind = data[start:end], marker
        elif marker == _APP1 and data.startswith(b"Exif\0\0", start):
            exif.append(data[start + 6 : end])
        elif marker == _APP1 and data.startswith(_XMP, start):
            xmp = data[start:end]
        elif marker == _APP2 and data.startswith(b"ICC_PROFILE\0", start):
            profile[data[start + 12 : start + 13]] = data[start + 14 : end]
        elif marker in _UNSUPPORTED:
            raise ValueError(f"{_UNSUPPORTED[marker]} is not supported")
    if len(frame) < 6:
        raise ValueError("it has no frame header")
    bits, height, width, components = struct.unpack_from(">BHHB", frame)
    if bits != 8:
        raise ValueError(f"it has {bits} bits a sample, and only 8 are supported")
    if not height or not width:
        raise ValueError("its header gives no size (a later DNL marker is not supported)")
    if components not in _COLOURS:
        raise ValueError(f"it has {components} components, and only 1, 3 or 4 are supported")

    coefficients = 0
    if kind in _PROGRESSIVE or data[start] < components:
        _check_scans(data, start - 4, components)
        # With several scans, libjpeg keeps every coefficient until the last.
        blocks = [(factors >> 4) * (factors & 15) for factors in frame[7::3]]
        coefficients = 2 * width * height * sum(blocks) // max([1, *blocks])
    return Source(
        size=(width, height),
        decode=partial(_decode, data, width, height, _COLOURS[components]),
        bytes_per_pixel={1: 1, 3: 4, 4: 8}[components],
        fixed_bytes=coefficients,
        shrinks=(8, 4, 2, 1) if kind in _SCALABLE else (1,),
        orientation=orientation(b"".join(exif), xmp),
        profile=b"".join(part for _, part in sorted(profile.items())),
    )


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Each segment's marker and the bounds of its content, up to the first scan's header."""
    end = 2
    for _ in range(_MAX_SEGMENTS):
        found = _MARKER.search(data, end)
        if found is None:
            raise EOFError
        marker, start = found[0][1], found.end() + 2
        end = start + max(0, int.from_bytes(data[start - 2 : start], "big") - 2)
        if end >= len(data):
            raise EOFError
        yield marker, start, end
        if marker == _SOS:
            return
    raise ValueError(f"its header has more than {_MAX_SEGMENTS:,} segments")


def _check_scans(data: bytes, first: int, components: int) -> None:
    finished = 0
    for count, scan in enumerate(_SCAN.finditer(data, first), 1):
        if count > _MAX_SCANS:
            raise ValueError(f"it has more than {_MAX_SCANS} scans")
        width = scan[0][-1]
        at = scan.end() + 2 * width
        low, high, precision = data[at : at + 3].ljust(3, b"\xff")
        if precision & 15 == 0:
            finished += width * (high - low + 1)
    # A file that was cut between two scans decodes without a warning, blurred or discoloured.
    if finished < 64 * components and data.rfind(_END, first) < 0:
        raise EOFError


def _decode(data: bytes, width: int, height: int, colours: str, shrink: int) -> Image.Image:
    size = -(-width // shrink), -(-height // shrink)
    try:
        pixels = simplejpeg.decode_jpeg(
            _ended(data),
            colours,
            min_width=size[0] if shrink > 1 else 0,
            min_height=size[1] if shrink > 1 else 0,
            min_factor=shrink,
            buffer=np.empty(size[0] * size[1] * (1 if colours == "GRAY" else 4), np.uint8),
        )
    except ValueError as error:
        if _LOST_PIXELS.search(str(error)):
            raise EOFError from None
        return _decode_unusual(data, (width // shrink, height // shrink))
    if colours == "CMYK":
        # Adobe stores ink inverted, and so does everyone else.
        return Image.frombuffer("CMYK", size, np.invert(pixels, out=pixels), "raw", "CMYK", 0, 1)
    return view(pixels)


def _ended(data: bytes) -> bytes:
    """Appends a missing end marker, so that an otherwise complete file decodes cleanly."""
    if data.endswith(_END):
        return data
    # Zeros where a download stopped would decode as noise.
    return (data.rstrip(b"\0") if data.endswith(bytes(64)) else data) + _END


def _decode_unusual(data: bytes, size: tuple[int, int]) -> Image.Image:
    from PIL.JpegImagePlugin import JpegImageFile

    image = JpegImageFile(io.BytesIO(data))
    if image.width // size[0] > 1:
        image.draft(None, size)
    return load(image)

"""An image tensor as JSON, in a third of the time that writing each number would take.

A plane that was made from 8-bit pixels holds at most 256 values, so each is spelt once and then
looked up. The spellings are padded to one width, which also makes them quicker to parse.
"""

import numpy as np

from pixrelay.protocol import jsontext
from pixrelay.protocol.binary import Buffer
from pixrelay.tensors import Array

_KEYS = 1 << 16  # a value's upper half: sign, exponent and seven bits, which tell levels apart
_MOST_PLANES = 4
_SMALLEST_PLANE = 128 * 128
_MOST_VALUES = 1024


def image_pieces(image: Array) -> list[Buffer]:
    """Joined, they read back exactly as `jsontext.dumps(image)` does."""
    suits = image.dtype == np.float32 and 0 < len(image) <= _MOST_PLANES
    if not (suits and image[0].size >= _SMALLEST_PLANE):
        return [jsontext.dumps(image)]
    pieces: list[Buffer] = []
    for plane in image:
        pieces += b"," if pieces else b"[", *_plane_pieces(plane)
    return [*pieces, b"]"]


def _plane_pieces(plane: Array) -> list[Buffer]:
    bits = np.hstack((plane, plane[:, :1])).view(np.uint32)  # a spare cell will end each row
    keys = (bits >> 16).astype(np.intp, order="C")
    values = np.zeros(_KEYS, np.uint32)
    values[keys] = bits
    used = np.append(0, np.flatnonzero(values != 0))  # zero's bits look like an unused key's
    if len(used) > _MOST_VALUES or not np.array_equal(values.take(keys), bits):
        return [jsontext.dumps(plane)]
    spelt = _cells(values[used].view(np.float32))
    cells = np.empty(_KEYS, spelt.dtype)
    cells[used] = spelt
    rows = cells.take(keys).view(np.uint8)
    rows[:, 0] = ord("[")
    rows[:, -cells.itemsize :] = list(b"],".rjust(cells.itemsize))
    rows[-1, -1] = ord("]")
    return [b"[", rows.reshape(-1).data]


def _cells(values: Array) -> Array:
    """For each value, a comma and its spelling."""
    words = jsontext.dumps(values)[1:-1].split(b",")
    words = [(b"," if word.startswith(b"-") else b", ") + word for word in words]
    width = max(map(len, words))
    padded = [w.ljust(width, b"0" if b"." in w and b"e" not in w else b" ") for w in words]
    return np.frombuffer(b"".join(padded), f"V{width}")

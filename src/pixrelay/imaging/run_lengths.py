"""COCO's compressed run lengths, the form of an instance's mask. Nothing here is photo-sized.

COCO reads a mask column by column, and gives the lengths of its runs, beginning with a run outside
the mask. An *edge* is the position, in that order, of a pixel that differs from the one before it.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from pixrelay.tensors import Array

Size = tuple[int, int]  # a photo's width and height
RunLengths = dict[str, Any]  # {"size": [height, width], "counts": text}

# Each character holds five bits of a signed number, the lowest first.
_BITS, _DIGIT, _SIGN, _MORE, _FIRST_CHARACTER = 5, 0x1F, 0x10, 0x20, ord("0")
_MOST_DIGITS = 12  # of a number that fits in 64 bits


class Window(NamedTuple):
    """A mask as a rectangle of booleans, and that rectangle's place in the photo."""

    pixels: Array  # [rows, columns]
    left: int = 0
    top: int = 0


def encode(window: Window, size: Size) -> RunLengths:
    """Whatever the window has outside the photo is cut off."""
    pixels, left, top = window
    width, height = size
    pixels = pixels[max(0, -top) : max(0, height - top), max(0, -left) : max(0, width - left)]
    outside = np.False_
    changes = np.diff(pixels.T.astype(bool, copy=False), prepend=outside, append=outside)
    columns, rows = np.nonzero(changes)
    return encode_edges((columns + max(0, left)) * height + rows + max(0, top), size)


def encode_edges(edges: Array, size: Size) -> RunLengths:
    """`edges` are in order. Two that coincide cancel, as where a run goes on in the next column."""
    width, height = size
    firsts = np.flatnonzero(np.diff(edges, prepend=-1))
    edges = edges[firsts[np.diff(firsts, append=len(edges)) % 2 == 1]]
    counts = np.diff(edges[edges < width * height], prepend=0, append=width * height)
    return {"size": [height, width], "counts": _text(counts.astype(np.int64))}


def empty(size: Size) -> RunLengths:
    return encode_edges(np.zeros(0, int), size)


def decode(mask: Mapping[str, Any]) -> Window:
    """The smallest window that holds the mask. Raises ValueError if the counts are malformed."""
    height, _ = mask["size"]
    if not len(runs := _runs(mask)):
        return Window(np.zeros((0, 0), bool))
    columns, rows = np.divmod(runs - (0, 1), height)  # of each run's first and last pixel
    left, right = int(columns[0, 0]), int(columns[-1, 1]) + 1
    wraps = (columns[:, 0] != columns[:, 1]).any()
    top, bottom = (0, height) if wraps else (int(rows.min()), int(rows.max()) + 1)
    edges = (columns - left) * (bottom - top) + rows - top + (0, 1)
    lengths = np.diff(edges.ravel(), prepend=0, append=(right - left) * (bottom - top))
    pixels = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
    return Window(pixels.reshape(right - left, bottom - top).T, left, top)


def union(masks: Iterable[tuple[Mapping[str, Any], int, int]], size: Size) -> RunLengths:
    """Of masks over parts of the photo, each with its part's left and top."""
    runs = np.concatenate([_moved_runs(*each, size[1]) for each in masks])
    starts, stops = runs[runs[:, 0].argsort()].T
    reach = np.maximum.accumulate(stops)
    is_first = starts > np.append(-1, reach[:-1])
    return encode_edges(
        np.column_stack([starts[is_first], reach[np.roll(is_first, -1)]]).ravel(), size
    )


def _moved_runs(mask: Mapping[str, Any], left: int, top: int, photo_height: int) -> Array:
    """Each run's start and stop in the photo. One that goes on in the next column is cut there."""
    height, runs = mask["size"][0], _runs(mask)
    first, last = ((runs - (0, 1)) // height).T
    pieces = last - first + 1
    columns = np.arange(pieces.sum()) + (first - (pieces.cumsum() - pieces)).repeat(pieces)
    rows = (runs.repeat(pieces, axis=0) - height * columns[:, np.newaxis]).clip(0, height)
    moved: Array = rows + top + photo_height * (columns[:, np.newaxis] + left)
    return moved


def overlap(one: Mapping[str, Any], other: Mapping[str, Any]) -> float:
    """The intersection over the union of two masks of one photo. Two empty ones have 1."""
    runs = np.vstack([_runs(one), _runs(other)])
    order = np.argsort(edges := runs.ravel(), kind="stable")
    depths = np.where(order % 2, -1, 1).cumsum()[:-1]  # how many masks cover each stretch
    lengths = np.diff(edges[order])
    either = lengths[depths > 0].sum()
    return float(lengths[depths == 2].sum() / either) if either else 1


def _runs(mask: Mapping[str, Any]) -> Array:
    """The start and stop of each run inside the mask."""
    height, width = mask["size"]
    counts = _numbers(mask["counts"])
    if (counts < 0).any() or counts.sum() != width * height:
        raise ValueError(f"a mask's run lengths don't add up to its size, {width} x {height}")
    runs = counts.cumsum()[: len(counts) // 2 * 2].reshape(-1, 2)
    filled: Array = runs[runs[:, 1] > runs[:, 0]]
    return filled


def _text(counts: Array) -> str:
    """From the fourth on, each count is written as its difference from the last but one."""
    numbers = counts.copy()
    numbers[3:] -= counts[1:-2]
    bits = np.frexp(np.where(numbers < 0, ~numbers, numbers))[1] + 1  # with the sign
    digits = -(-bits // _BITS)
    ends = digits.cumsum()
    characters = (numbers.repeat(digits) >> _shifts(ends, digits) & _DIGIT | _MORE).astype(np.uint8)
    characters[ends - 1] &= _DIGIT
    return (characters + _FIRST_CHARACTER).tobytes().decode()


def _numbers(text: str) -> Array:
    characters = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - _FIRST_CHARACTER
    ends = np.flatnonzero(characters & _MORE == 0) + 1
    digits = np.diff(ends, prepend=0)
    is_whole = len(ends) and ends[-1] == len(characters) and digits.max() <= _MOST_DIGITS
    if not is_whole or (characters & ~(_MORE | _DIGIT)).any():
        raise ValueError("a mask's counts are not COCO's compressed run lengths")
    numbers: Array = np.add.reduceat((characters & _DIGIT) << _shifts(ends, digits), ends - digits)
    numbers -= (characters[ends - 1] & _SIGN != 0).astype(np.int64) << _BITS * digits
    for first in (1, 2):
        numbers[first::2] = numbers[first::2].cumsum()
    return numbers


def _shifts(ends: Array, digits: Array) -> Array:
    """For each character, the place of its bits in its number."""
    shifts: Array = _BITS * (np.arange(ends[-1]) - (ends - digits).repeat(digits))
    return shifts

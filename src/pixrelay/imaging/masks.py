"""From a model's map of scores to a class for each pixel of the photo.

The scores are upsampled bilinearly before the argmax, as in transformers. Upsampling all of them at
once would take gigabytes, so we go tile by tile, with only the classes that could win there.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pixrelay.imaging.geometry import Placement
from pixrelay.tensors import Array

_TILE = 128


class _Run(NamedTuple):
    """A range of the photo's pixels along one axis, and the map cells on either side of each."""

    pixels: slice
    cells: slice
    before: Array  # counted from the first of `cells`
    after: Array
    weight: Array  # of the cell after


def classes_in_photo(
    scores: Array, placement: Placement, check: Callable[[], None] = lambda: None
) -> Array:
    """From [classes, height, width]. A pixel that a crop cut off gets the dtype's largest value.

    `check` is called before each tile, and may raise to end the work.
    """
    dtype = np.uint8 if len(scores) < 256 else np.uint16
    mask = np.full(placement.size[::-1], np.iinfo(dtype).max, dtype)
    across = _runs(placement, 0, scores.shape[2])
    for y in _runs(placement, 1, scores.shape[1]):
        for x in across:
            check()
            mask[y.pixels, x.pixels] = _tile(scores[:, y.cells, x.cells], y, x)
    return placement.upright(mask)


def plane_in_photo(plane: Array, placement: Placement) -> Array:
    """Each pixel gets its nearest cell of [height, width], and one that a crop cut off gets 0."""
    result = np.zeros(placement.size[::-1], plane.dtype)
    (xs, across), (ys, down) = (_centres(placement, axis, plane.shape[1 - axis]) for axis in (0, 1))
    result[ys, xs] = plane[down.astype(int)][:, across.astype(int)]
    return placement.upright(result)


def _centres(placement: Placement, axis: int, cells: int) -> tuple[slice, Array]:
    """The photo's pixels that the model saw, and where their centres lie in the map."""
    side = placement.tensor[axis]
    centres = (np.arange(placement.size[axis]) + 0.5) / placement.scale[axis]
    centres = (centres + placement.corner[axis]) * (cells / side)
    seen = slice(*np.searchsorted(centres, (0, cells)))
    return seen, centres[seen]


def _runs(placement: Placement, axis: int, cells: int) -> list[_Run]:
    seen, centres = _centres(placement, axis, cells)
    runs = []
    for start in range(0, len(centres), _TILE):
        places = (centres[start : start + _TILE] - 0.5).clip(0, cells - 1)
        before = places.astype(int)
        after, weight = np.minimum(before + 1, cells - 1), (places - before).astype(np.float32)
        pixels = slice(seen.start + start, seen.start + start + len(places))
        first = before[0]
        runs.append(
            _Run(pixels, slice(first, after[-1] + 1), before - first, after - first, weight)
        )
    return runs


def _tile(scores: Array, y: _Run, x: _Run) -> Array:
    # A class that loses to the leader in every cell also loses at every point between cells.
    leader = scores[scores[:, scores.shape[1] // 2, scores.shape[2] // 2].argmax()]
    (rivals,) = np.nonzero((scores >= leader).any((1, 2)))
    if len(rivals) == 1:
        return rivals
    scores = scores[rivals].astype(np.float32, copy=False)
    rows = scores[:, :, x.before] * (1 - x.weight) + scores[:, :, x.after] * x.weight
    down = y.weight[:, np.newaxis]
    winners: Array = rivals[(rows[:, y.before] * (1 - down) + rows[:, y.after] * down).argmax(0)]
    return winners

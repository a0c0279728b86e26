"""From a model's coarse map of one instance to its mask in the photo, as run lengths.

The mask is where the map, enlarged bilinearly, is above a level. Down one column of the photo, the
map is linear between two of its rows, so we solve for each crossing and never make the pixels. A
mask costs its box's width times the map's rows in that box.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image

from pixrelay.errors import ModelError
from pixrelay.imaging.geometry import Placement
from pixrelay.imaging.run_lengths import RunLengths, encode_edges
from pixrelay.tensors import Array

_VALUES_AT_ONCE = 1 << 16  # so that a band of columns stays in the processor's cache


class Patch(NamedTuple):
    """The cells of a map that lie under one box, turned upright. A rectangle is two corners."""

    values: Array  # above 0 inside the instance
    extent: Array  # where its outer cells end, in the photo
    window: Array  # the photo's whole pixels that may be in the mask
    size: tuple[int, int]  # of the photo

    def most_edges(self) -> int:
        """A bound on the mask's run count. It can change only among cells that disagree."""
        inside = np.pad(np.pad(self.values > 0, ((0, 0), (1, 1)), "edge"), ((1, 1), (0, 0)))
        corners = inside[:-1, :-1], inside[:-1, 1:], inside[1:, :-1], inside[1:, 1:]
        are_mixed = np.logical_or.reduce(corners) & ~np.logical_and.reduce(corners)
        before, _ = self._columns(*self.window[:, 0])
        return int(are_mixed.sum(0)[before + 1].sum())

    def run_lengths(self) -> RunLengths | None:
        """None if the mask is empty."""
        (left, _), (right, _) = self.window
        band = max(1, _VALUES_AT_ONCE // len(self.values))
        starts = range(left, right, band)
        edges = np.concatenate([self._edges(x, min(x + band, right)) for x in starts])
        return encode_edges(edges, self.size) if (edges[::2] < edges[1::2]).any() else None

    def _columns(self, start: int, stop: int) -> tuple[Array, Array]:
        """For those columns of the photo, the cell before each, and the weight of the next."""
        (left, _), (right, _) = self.extent
        cells = self.values.shape[1]
        places = (np.arange(start, stop) + 0.5 - left) * (cells / (right - left)) - 0.5
        before = np.floor(places.clip(0, cells - 1))
        return before.astype(int), (places - before).clip(0, 1).astype(np.float32)[:, np.newaxis]

    def _edges(self, start: int, stop: int) -> Array:
        (_, top), (_, bottom) = self.extent
        rows, cells = self.values.shape
        before, weight = self._columns(start, stop)
        first, second = self.values.T[before], self.values.T[np.minimum(before + 1, cells - 1)]
        values = first + (second - first) * weight
        columns, below = np.nonzero(np.diff(values > 0, prepend=np.False_, append=np.False_))
        # Beyond its first and last rows the map is constant, so a run there reaches the window.
        crossings = np.where(below == 0, -np.inf, np.inf)
        inner = (below > 0) & (below < rows)
        upper, lower = (values[columns[inner], below[inner] + step] for step in (-1, 0))
        crossings[inner] = below[inner] - 0.5 + upper / (upper - lower)
        ys = np.ceil(top + crossings * ((bottom - top) / rows) - 0.5).clip(*self.window[:, 1])
        edges: Array = (start + columns) * self.size[1] + ys.astype(np.int64)
        return edges


def patch_of(
    planes: Array,
    weights: Array,
    level: float,
    extent: Array,
    window: Array,
    placement: Placement,
    *,
    cuts_letterbox: bool = False,
) -> Patch | None:
    """The map is the weighted sum of `planes`. None if no pixel of the photo is in the window.

    The map covers `extent`, and is cut to `window`. Both are in the photo as the model saw it.
    """
    window = np.ceil(window.clip(*extent).round(6)).clip(0, placement.size)
    if not (window[1] > window[0]).all():
        return None
    cells = np.array(planes.shape[:0:-1])
    cell = (extent[1] - extent[0]) / cells
    first, last = np.floor((window - extent[0]) / cell - 0.5).astype(int)
    used = np.stack([first - 1, last + 3]).clip(0, cells)  # with neighbours to interpolate from
    under = planes[:, slice(*used[:, 1]), slice(*used[:, 0])]
    values = np.einsum("c,chw->hw", weights, under, dtype=np.float32, casting="same_kind") - level
    if not np.isfinite(values).all():
        raise ModelError("the model's masks are not finite")
    if cuts_letterbox:
        photo = (np.array([(0, 0), placement.size]) - extent[0]) / cell
        values, used = _cut_to(photo.round(6), values, used)
    rectangles = extent[0] + used * cell, window
    extent, window = (np.sort(placement.upright_points(each), 0) for each in rectangles)
    return Patch(placement.upright(values), extent, window.astype(int), placement.upright_size)


def _cut_to(photo: Array, values: Array, used: Array) -> tuple[Array, Array]:
    """Cuts the letterbox off the values, as Ultralytics does. Both rectangles count cells.

    It first enlarges the map until the cut falls between cells, which also smooths it a little.
    """
    if not (zoom := next((each for each in (1, 2, 4) if not (photo * each % 1).any()), None)):
        return values, used
    size = zoom * values.shape[1], zoom * len(values)
    values = np.asarray(Image.fromarray(values).resize(size, Image.Resampling.BILINEAR))
    kept = photo.clip(*used)
    columns, rows = ((kept - used[0]) * zoom).astype(int).T
    return values[slice(*rows), slice(*columns)], kept

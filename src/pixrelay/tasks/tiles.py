"""Cuts a photo into overlapping tiles, and merges the boxes that a detector finds in them.

The tiles and the merging are those of SAHI (Akyon and others, 2022) with its defaults.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any, NamedTuple, Self

import numpy as np

from pixrelay.errors import BadInputError, quoted
from pixrelay.evaluation.agreement import LIKELY
from pixrelay.imaging import run_lengths
from pixrelay.imaging.geometry import EDGES, MAX_SIDE, Rectangle, areas, overlaps
from pixrelay.process.threads import stop_if_abandoned
from pixrelay.protocol.options import Options, share_of
from pixrelay.protocol.schema import INTEGER, optional_parameter, query_parameter
from pixrelay.tensors import Array

Entry = dict[str, Any]  # one box of an answer

_OVERLAP = 0.2
_SAME_OBJECT = 0.5  # the least share of the smaller box that the other covers, or the least IoU
# Below this threshold, merging would swell each box with stray ones, so duplicates are dropped.
_LEAST_MERGED_THRESHOLD = 0.1
_BYTES_TO_MERGE = 400  # for each character of the longest mask, whose tiles repeat it

PARAMETERS = (
    optional_parameter(
        "tile",
        "Also look at square tiles with sides of this many pixels. 0 turns tiles off.",
        INTEGER | {"minimum": 0},
    ),
    query_parameter(
        "overlap", "The share of a tile that the next covers too.", _OVERLAP, minimum=0
    ),
)


class Tiling(NamedTuple):
    side: int
    step: int

    @classmethod
    def asked_in(cls, options: Options) -> Self | None:
        if (overlap := share_of(options, "overlap", default=_OVERLAP)) == 1:
            raise BadInputError("overlap: expected less than 1, or the tiles would never move on")
        with suppress(ValueError):
            if 0 <= (side := int(options.get("tile", "0"))) <= MAX_SIDE:
                return cls(side, side - int(overlap * side)) if side else None
        raise BadInputError(f"tile: expected a side in pixels, got {quoted(options['tile'])}")

    def count(self, size: tuple[int, int]) -> int:
        """The length of `rectangles`, without making them."""
        tiles = math.prod(map(self._along, size))
        return tiles + (tiles > 1)

    def rectangles(self, size: tuple[int, int]) -> list[Rectangle]:
        """The tiles row by row, and last the whole photo. No tile reaches past the photo."""
        across, down = ([*self._spans(length)] for length in size)
        tiles = [(left, top, right, bottom) for top, bottom in down for left, right in across]
        return [*tiles, (0, 0, *size)] if len(tiles) > 1 else tiles

    def _along(self, length: int) -> int:
        return 1 + math.ceil(max(0, length - self.side) / self.step)

    def _spans(self, length: int) -> Iterator[tuple[int, int]]:
        for index in range(self._along(length)):
            stop = min(index * self.step + self.side, length)
            yield max(0, stop - self.side), stop


class Found(NamedTuple):
    """A box in a tile's own pixels, and the tile's place in the photo."""

    entry: Entry
    tile: Rectangle


def merging_memory(found: Sequence[Found]) -> int:
    """The temporary bytes for `merged`, which unpacks one box's masks at a time."""
    lengths = (len(each.entry["mask"]["counts"]) for each in found if "mask" in each.entry)
    return _BYTES_TO_MERGE * max(lengths, default=0)


def merged(
    found: Sequence[Found], size: tuple[int, int], threshold: float, top_k: int
) -> list[Entry]:
    """Greedy non-maximum merging: each box, best first, takes in those of its class that match."""
    if not found:
        return []
    boxes = np.array([[each.entry["box"][edge] for edge in EDGES] for each in found])
    boxes += [each.tile[:2] * 2 for each in found]
    scores, classes = (np.array([each.entry[key] for each in found]) for key in ("score", "index"))
    merges = threshold >= _LEAST_MERGED_THRESHOLD
    left = np.lexsort((*boxes.T[::-1], -scores))
    entries: list[Entry] = []
    while len(left) and len(entries) < top_k:
        stop_if_abandoned()
        best, left = left[0], left[1:]
        matches = classes[left] == classes[best]
        shares = overlaps(boxes[best], boxes[left[matches]], of_smaller=merges)
        matches[matches] = shares >= _SAME_OBJECT
        box, parts = boxes[best], [best]
        for other in left[matches] if merges else ():
            stop_if_abandoned()
            # The box may have grown since it was matched.
            if overlaps(box, boxes[[other]], of_smaller=True)[0] >= _SAME_OBJECT:
                box = np.append(np.fmin(box, boxes[other])[:2], np.fmax(box, boxes[other])[2:])
                parts.append(other)
        left = left[~matches]
        largest = found[parts[areas(boxes[parts]).argmax()]]
        entries.append(_entry([found[part] for part in parts], largest, box, size))
    return entries


def _entry(parts: Sequence[Found], largest: Found, box: Array, size: tuple[int, int]) -> Entry:
    """The best part's label and score, with all the parts' masks and keypoints."""
    entry = parts[0].entry | {"box": dict(zip(EDGES, box.round(2).tolist(), strict=True))}
    if "mask" in entry:
        masks = ((each.entry["mask"], *each.tile[:2]) for each in parts)
        entry["mask"] = run_lengths.union(masks, size)
    if "keypoints" in entry:
        entry["keypoints"] = _keypoints(parts, largest)
    return entry


def _keypoints(parts: Sequence[Found], largest: Found) -> list[Entry]:
    """The largest part's, except for points that another part sees beyond the largest's tile."""
    left, top, right, bottom = largest.tile

    def is_seen_beyond(point: Entry) -> bool:
        is_inside = left <= point["x"] <= right and top <= point["y"] <= bottom
        return point["score"] > LIKELY and not is_inside

    return [
        max(filter(is_seen_beyond, guesses), key=itemgetter("score"), default=own)
        for own, *guesses in zip(*map(_points_in_photo, (largest, *parts)), strict=True)
    ]


def _points_in_photo(part: Found) -> list[Entry]:
    left, top, _, _ = part.tile
    return [
        point | {"x": round(point["x"] + left, 2), "y": round(point["y"] + top, 2)}
        for point in part.entry["keypoints"]
    ]

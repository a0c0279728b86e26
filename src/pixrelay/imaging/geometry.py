"""Which part of a stored image lands where in the tensor. Pure arithmetic, in (x, y) order.

torchvision turns, resizes and then crops. We resample only the window that survives the crop, and
turn it afterwards, so every rounding here repeats one of torchvision's or timm's.
"""

import math
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np

from pixrelay.imaging.recipe import CROP_RATIO, Recipe
from pixrelay.tensors import Array

T = TypeVar("T")

EDGES = ("xmin", "ymin", "xmax", "ymax")  # of a box
Rectangle = tuple[int, int, int, int]  # those edges, in whole pixels
# libpng's limit. Each row has a memory overhead that a limit on pixels doesn't bound.
MAX_SIDE = 1_000_000
# The EXIF orientations in which the upright x, or y, runs against the stored axis that it lies on.
_REVERSE_X, _REVERSE_Y = {2, 3, 6, 7}, {3, 4, 7, 8}


class Span(NamedTuple):
    """Along one axis, the source from `start` to `stop` becomes `length` pixels."""

    start: float
    stop: float
    length: int

    @property
    def ratio(self) -> float:
        return (self.stop - self.start) / self.length

    def shrunk(self, factor: int) -> "Span":
        return Span(self.start / factor, self.stop / factor, self.length)

    def moved(self, offset: int) -> "Span":
        return Span(self.start + offset, self.stop + offset, self.length)


class Placement(NamedTuple):
    """Where a photo lies in its tensor, so that a point of the tensor can be mapped back."""

    size: tuple[int, int]  # of the photo, turned as the model saw it
    scale: tuple[float, float]  # the photo's pixels for each of the tensor's
    corner: tuple[int, int]  # the photo's top left: negative where cropped, positive where padded
    tensor: tuple[int, int]  # its width and height
    turn: int = 1  # the orientation that the recipe ignored

    @classmethod
    def of_tensor(cls, width: int, height: int) -> "Placement":
        """A ready tensor is its own photo."""
        return cls((width, height), (1, 1), (0, 0), (width, height))

    @property
    def upright_size(self) -> tuple[int, int]:
        return turned(self.size, self.turn)

    def boxes_to_photo(self, boxes: Array) -> Array:
        """Rows of xmin, ymin, xmax and ymax, in the upright photo and cut at its edges."""
        points = self.upright_points(self.seen(boxes.reshape(-1, 2, 2)).clip(0, self.size))
        for axis, reverse in enumerate((_REVERSE_X, _REVERSE_Y)):
            if self.turn in reverse:
                points[..., axis] = points[:, ::-1, axis]
        return points.reshape(boxes.shape)

    def seen(self, points: Array) -> Array:
        """Points of the tensor, in the photo as the model saw it. They may lie outside it."""
        in_photo: Array = (points - self.corner) * self.scale
        return in_photo

    def upright_points(self, points: Array) -> Array:
        """Points of the photo as the model saw it, in the upright photo."""
        points = (points[..., ::-1] if self.turn > 4 else points).copy()
        for axis, reverse in enumerate((_REVERSE_X, _REVERSE_Y)):
            if self.turn in reverse:
                points[..., axis] = self.upright_size[axis] - points[..., axis]
        return points

    def upright(self, plane: Array) -> Array:
        """A value for each pixel of the photo as the model saw it, turned upright."""
        down, across = (-1 if self.turn in reverse else 1 for reverse in (_REVERSE_Y, _REVERSE_X))
        return (plane.T if self.turn > 4 else plane)[::down, ::across]


def areas(boxes: Array) -> Array:
    products: Array = (boxes[..., 2:] - boxes[..., :2]).prod(-1)
    return products


def overlaps(box: Array, others: Array, *, of_smaller: bool = False) -> Array:
    """The intersection with each of the others, as a share of their union or of the smaller."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared, own, theirs = sides.clip(0).prod(1), areas(box), areas(others)
    shares: Array = shared / (np.minimum(own, theirs) if of_smaller else own + theirs - shared)
    return shares


def turned(size: tuple[T, T], orientation: int) -> tuple[T, T]:
    """A stored image's upright size, or the reverse. It also turns any other pair of x and y."""
    return size[::-1] if orientation > 4 else size


def as_stored(rectangle: Rectangle, upright: tuple[int, int], orientation: int) -> Rectangle:
    """Where a rectangle of the upright photo lies in the stored image."""
    (left, top, right, bottom), (width, height) = rectangle, upright
    if orientation in _REVERSE_X:
        left, right = width - right, width - left
    if orientation in _REVERSE_Y:
        top, bottom = height - bottom, height - top
    return (top, left, bottom, right) if orientation > 4 else (left, top, right, bottom)


@lru_cache(256)  # cameras make few sizes
def place(stored: tuple[int, int], orientation: int, recipe: Recipe) -> Placement:
    width, height = turned(stored, orientation) if recipe.upright else stored
    across, down = _scaled_size(width, height, recipe)
    tensor = (across, down) if recipe.varies else recipe.size[::-1]
    corner = _corner(across, tensor[0], recipe), _corner(down, tensor[1], recipe)
    turn = 1 if recipe.upright else orientation
    return Placement((width, height), (width / across, height / down), corner, tensor, turn)


def _corner(scaled: int, wanted: int, recipe: Recipe) -> int:
    if recipe.mode == "corner":
        return 0
    if scaled < wanted:
        return (wanted - scaled) // 2
    spare = scaled - wanted
    return -(round(spare / 2) if recipe.rounding == "even" else spare // 2)


@lru_cache(256)
def window(stored: tuple[int, int], orientation: int, recipe: Recipe) -> tuple[Span, Span]:
    """The spans along the stored x and y. They fall short of the recipe's size where it pads."""
    width, height = turned(stored, orientation)
    scaled_width, scaled_height = _scaled_size(width, height, recipe)
    down, across = (scaled_height, scaled_width) if recipe.varies else recipe.size
    x = _span(width, scaled_width, across, orientation in _REVERSE_X, recipe)
    y = _span(height, scaled_height, down, orientation in _REVERSE_Y, recipe)
    return turned((x, y), orientation)


def _span(source: int, scaled: int, wanted: int, reverse: bool, recipe: Recipe) -> Span:
    length = min(scaled, wanted)
    offset = max(0, -_corner(scaled, wanted, recipe))
    if reverse:
        offset = scaled - length - offset
    return Span(offset * source / scaled, (offset + length) * source / scaled, length)


def _scaled_size(width: int, height: int, recipe: Recipe) -> tuple[int, int]:
    """The size of the whole upright image after resizing, before the crop."""
    if recipe.varies:
        short, long = _fitted(min(width, height), max(width, height), recipe)
        across, down = (long, short) if width > height else (short, long)
        step = recipe.multiple
        return max(step, across // step * step), max(step, down // step * step)
    resize = recipe.resize
    if recipe.mode == "crop" and not isinstance(resize, tuple):
        return _cover(width, height, resize, recipe.size)
    box_height, box_width = (resize, resize) if isinstance(resize, int) else resize or recipe.size
    if recipe.mode == "corner":  # rounded down, as by transformers and YOLOX
        scale = min(box_width / width, box_height / height)
        return max(1, int(width * scale)), max(1, int(height * scale))
    if recipe.mode != "pad":
        return box_width, box_height
    ratio = max(width / box_width, height / box_height)
    return max(1, round(width / ratio)), max(1, round(height / ratio))


def _fitted(short: int, long: int, recipe: Recipe) -> tuple[int, int]:
    """Repeats each library's float arithmetic, so that the sides round exactly as theirs do."""
    shortest, longest = sorted(recipe.size)
    scale = min(shortest / short, longest / long)
    if scale > 1 and not recipe.enlarge:
        return short, long
    if recipe.rounding == "down":
        return int(short * scale), int(long * scale)
    side = longest * short / long if long / short * shortest > longest else shortest
    return (short, long) if round(side) == short else (round(side), int(side * long / short))


def _cover(width: int, height: int, shorter: int | None, size: tuple[int, int]) -> tuple[int, int]:
    side = shorter or math.floor(min(size) / CROP_RATIO)
    short = min(width, height)
    scaled = side * width // short, side * height // short
    fits = scaled[0] >= size[1] and scaled[1] >= size[0]
    if size[0] == size[1] or (shorter and (fits or shorter < min(size))):
        return scaled
    # An oblong crop is covered with the same margin on its tighter axis, as in timm.
    box = [n * shorter // min(size) if shorter else math.floor(n / CROP_RATIO) for n in size]
    ratio = min(width / box[1], height / box[0])
    return round(width / ratio), round(height / ratio)

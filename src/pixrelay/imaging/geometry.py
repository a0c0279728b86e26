"""Which part of a stored image lands where in the tensor. Pure arithmetic, in (x, y) order.

torchvision turns, resizes and then crops. We resample only the window that survives the crop, and
turn it afterwards, so every rounding here repeats one of torchvision's or timm's.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from pixrelay.imaging.recipe import CROP_RATIO, Recipe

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


class Placement(NamedTuple):
    """Where a photo lies in its tensor, so that a point of the tensor can be mapped back."""

    size: tuple[int, int]  # of the photo, turned as the model saw it
    scale: tuple[float, float]  # the photo's pixels for each of the tensor's
    corner: tuple[int, int]  # the photo's top left: negative where cropped, positive where padded

    def to_photo(self, x: float, y: float) -> tuple[float, float]:
        return (x - self.corner[0]) * self.scale[0], (y - self.corner[1]) * self.scale[1]


@lru_cache(256)  # cameras make few sizes
def place(stored: tuple[int, int], orientation: int, recipe: Recipe) -> Placement:
    width, height = stored[::-1] if orientation > 4 else stored
    across, down = _scaled_size(width, height, recipe)
    corner = _corner(across, recipe.size[1], recipe), _corner(down, recipe.size[0], recipe)
    return Placement((width, height), (width / across, height / down), corner)


def _corner(scaled: int, wanted: int, recipe: Recipe) -> int:
    if scaled < wanted:
        return (wanted - scaled) // 2
    spare = scaled - wanted
    return -(round(spare / 2) if recipe.rounding == "even" else spare // 2)


@lru_cache(256)
def window(stored: tuple[int, int], orientation: int, recipe: Recipe) -> tuple[Span, Span]:
    """The spans along the stored x and y. They fall short of the recipe's size where it pads."""
    sideways = orientation > 4
    width, height = stored[::-1] if sideways else stored
    scaled_width, scaled_height = _scaled_size(width, height, recipe)
    x = _span(width, scaled_width, recipe.size[1], orientation in _REVERSE_X, recipe)
    y = _span(height, scaled_height, recipe.size[0], orientation in _REVERSE_Y, recipe)
    return (y, x) if sideways else (x, y)


def _span(source: int, scaled: int, wanted: int, reverse: bool, recipe: Recipe) -> Span:
    length = min(scaled, wanted)
    offset = max(0, -_corner(scaled, wanted, recipe))
    if reverse:
        offset = scaled - length - offset
    return Span(offset * source / scaled, (offset + length) * source / scaled, length)


def _scaled_size(width: int, height: int, recipe: Recipe) -> tuple[int, int]:
    """The size of the whole upright image after resizing, before the crop."""
    resize = recipe.resize
    if recipe.mode == "crop" and not isinstance(resize, tuple):
        return _cover(width, height, resize, recipe.size)
    box_height, box_width = (resize, resize) if isinstance(resize, int) else resize or recipe.size
    if recipe.mode != "pad":
        return box_width, box_height
    ratio = max(width / box_width, height / box_height)
    return max(1, round(width / ratio)), max(1, round(height / ratio))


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

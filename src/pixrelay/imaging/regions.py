"""A photo that is decoded once, so that tiles and crops can be cut from it."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Self

from PIL import Image

from pixrelay.imaging import colour
from pixrelay.imaging.geometry import Rectangle, turned
from pixrelay.imaging.source import Source

Colour = tuple[int, int, int]

_BYTES_A_PIXEL = 4  # of an opaque image in Pillow


class Header(NamedTuple):
    """What is known of a photo before it is decoded."""

    size: tuple[int, int]  # upright
    memory: int  # to decode it whole

    @classmethod
    def of(cls, source: Source, backgrounds: Collection[Colour]) -> Self:
        width, height = source.size
        # Only a file that takes more than an opaque image can be transparent.
        copies = len(backgrounds) - 1 if source.bytes_per_pixel > _BYTES_A_PIXEL else 0
        memory = source.memory(1) + copies * _BYTES_A_PIXEL * width * height
        return cls(turned(source.size, source.orientation), memory)


class DecodedPhoto(NamedTuple):
    """Every pixel, as stored. A transparent photo has a copy on each model's background."""

    images: Mapping[Colour, tuple[Image.Image, colour.Correction | None]]
    orientation: int
    size: tuple[int, int]  # upright

    @classmethod
    def of(cls, source: Source, backgrounds: Collection[Colour]) -> Self:
        image, (first, *others) = source.decode(1), backgrounds
        images = dict.fromkeys(backgrounds, colour.flatten(image, source.profile, first))
        if image.has_transparency_data:
            images |= {each: colour.flatten(image, source.profile, each) for each in others}
        return cls(images, source.orientation, turned(image.size, source.orientation))

    @property
    def whole(self) -> Rectangle:
        return 0, 0, *self.size


class Region(NamedTuple):
    """A rectangle of the upright photo, which a model is to see as a photo of its own."""

    photo: DecodedPhoto
    rectangle: Rectangle
    is_exact: bool = False  # resized by Pillow, to match the model's own library to the level

"""What a hook's method is told of a request, if it has a keyword-only parameter `request`."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from pixrelay.imaging.geometry import Placement
from pixrelay.imaging.masks import plane_in_photo
from pixrelay.imaging.preprocess import Preprocessor
from pixrelay.imaging.recipe import Recipe
from pixrelay.tensors import Array

_FULL_SIZE = Recipe(mode="fit", size=(16384, 16384), enlarge=False)  # the most that a recipe allows


class HookImage:
    """One photo that the built-in preprocessing made into the model's input."""

    def __init__(self, placement: Placement, max_pixels: int) -> None:
        self._max_pixels = max_pixels
        self._placement = placement
        self.size = placement.upright_size
        self.tensor_size = placement.tensor

    def open(self, file: bytes) -> Image.Image:
        """The photo in its file, upright and in sRGB. Pillow alone can't read HEIC."""
        pixels = Preprocessor(self._max_pixels).prepare(file, _FULL_SIZE).pixels
        return Image.fromarray(pixels.transpose(1, 2, 0)).resize(self.size)

    def boxes(self, boxes: ArrayLike) -> Array:
        """Maps boxes (xmin, ymin, xmax, ymax) from the tensor's pixels to the photo's."""
        if (array := np.asarray(boxes, np.float64)).size and array.shape[-1:] != (4,):
            raise ValueError(f"expected boxes as [..., 4], got {list(array.shape)}")
        return self._placement.boxes_to_photo(array)

    def mask(self, mask: ArrayLike) -> Array:
        """Maps a mask of any size that covers the tensor to a mask of the photo's size."""
        if (array := np.asarray(mask)).ndim != 2:
            raise ValueError(f"expected a mask as [height, width], got {list(array.shape)}")
        return plane_in_photo(array, self._placement)


@dataclass(frozen=True)
class HookRequest:
    model: str
    version: str
    headers: dict[str, str]
    options: dict[str, str]
    images: tuple[HookImage, ...] = ()

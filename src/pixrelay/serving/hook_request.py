"""What a hook's method is told of a request, if it has a keyword-only parameter `request`."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pixrelay.imaging.geometry import Placement
from pixrelay.imaging.masks import plane_in_photo
from pixrelay.tensors import Array


class HookImage:
    """One photo that the built-in preprocessing made into the model's input."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self.size = placement.upright_size
        self.tensor_size = placement.tensor

    def boxes(self, boxes: ArrayLike) -> Array:
        """From xmin, ymin, xmax and ymax in the tensor's pixels to those in the photo's."""
        if (array := np.asarray(boxes, np.float64)).size and array.shape[-1:] != (4,):
            raise ValueError(f"expected boxes as [..., 4], got {list(array.shape)}")
        return self._placement.boxes_to_photo(array)

    def mask(self, mask: ArrayLike) -> Array:
        """From a map of any size that covers the tensor to one of the photo's size."""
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

"""A tensor as a picture, to show what the model really saw."""

import io

import numpy as np
from PIL import Image

from pixrelay.imaging.recipe import Recipe


def to_png(tensor: np.ndarray, recipe: Recipe) -> bytes:
    """Undoes the normalisation of one image's tensor."""
    pixels = tensor.transpose(1, 2, 0) if recipe.layout == "CHW" else tensor
    levels = (pixels * np.array(recipe.std) + recipe.mean) / recipe.scale
    levels = np.nan_to_num(levels).clip(0, 255).round().astype(np.uint8)
    if recipe.channels == "BGR":
        levels = levels[..., ::-1]
    file = io.BytesIO()
    image = Image.fromarray(levels[..., 0] if recipe.channels == "L" else levels)
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()

"""The pictures on which a model is tried when it loads.

Noise shows little: a detector finds nothing in it, and neither it nor a smooth picture shows how a
photo was resized. coffee.jpg is by Rachel Michetti (CC0), from scikit-image's sample data.
"""

import io
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from pixrelay.errors import PixrelayError, StartupError
from pixrelay.imaging.preprocess import Preprocessor, normalise
from pixrelay.imaging.recipe import Recipe
from pixrelay.settings import ServerSettings
from pixrelay.tensors import FLOATS, Array, Tensors, datatype_of

SAMPLE_PHOTO = Path(__file__).with_name("coffee.jpg")
_WHOLE = Recipe(mode="fit", size=(768, 1024), enlarge=False)


def trial_photos(own: Path | None = None) -> Iterator[bytes]:
    """Yields three image files, made from the user's `trial_photo` or else from ours.

    They are the photo itself, a large and wide mosaic of it, and a narrow portrait version.
    """
    path = own or SAMPLE_PHOTO
    try:
        pixels = _pixels(path.read_bytes(), _WHOLE).transpose(1, 2, 0)
    except (OSError, PixrelayError) as error:
        raise StartupError(f"trial_photo {path}: {error}") from None
    height, width, _ = pixels.shape
    photo = Image.fromarray(pixels)
    yield _file(photo)
    yield _file(Image.fromarray(np.pad(pixels, ((0, height), (0, 3 * width), (0, 0)), "symmetric")))
    yield _file(
        photo.transpose(Image.Transpose.FLIP_LEFT_RIGHT).resize((height * 3 // 4 + 1, height))
    )


def tensor_of(photo: bytes, recipe: Recipe) -> Array:
    return normalise(_pixels(photo, recipe), recipe)


def can_show_photo(inputs: Tensors, recipe: Recipe) -> bool:
    images = next(iter(inputs.values()))
    return (
        images.ndim in (3, 4)
        and images.shape[-3:] == recipe.shape_at(*recipe.sides_in(images.shape))
        and datatype_of(images) in {*FLOATS, "UINT8"}
    )


def with_photo(inputs: Tensors, photo: bytes, recipe: Recipe | None) -> Tensors:
    """The same inputs, with the photo in every row of the first input. No shape changes."""
    if not (recipe and can_show_photo(inputs, recipe)):
        return inputs
    name, images = next(iter(inputs.items()))
    if (sides := recipe.sides_in(images.shape)) != recipe.size or recipe.varies:
        recipe = recipe.updated({"mode": "squash", "size": sides})
    rows = np.broadcast_to(tensor_of(photo, recipe), images.shape)
    return {**inputs, name: rows.astype(images.dtype, order="C")}


@lru_cache(4)  # a load tries each photo several times
def _pixels(photo: bytes, recipe: Recipe) -> Array:
    return Preprocessor(ServerSettings.max_pixels).prepare(photo, recipe).pixels


def _file(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "BMP")  # lossless, and far quicker than PNG
    return file.getvalue()

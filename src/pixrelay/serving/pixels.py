"""Photos that cross the hop as pixels, a quarter of their tensors' size: `--wire-dtype UINT8`.

The predictor normalises them just as it would its own, so the answers are the same to the bit.
"""

import numpy as np

from pixrelay.errors import BadInputError
from pixrelay.imaging.preprocess import normalise
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.contract import TensorSpec, conform
from pixrelay.tensors import DTYPES, Array

# Its name tells it from a caller's UINT8 tensor, which is never normalised.
PIXELS = TensorSpec("UINT8", (-1, -1, -1, -1), name="pixrelay.pixels")


def empty_batch(rows: int, size: tuple[int, ...], recipe: Recipe, spec: TensorSpec) -> Array:
    """An uninitialised batch for photos of this height and width."""
    shape = (len(recipe.channels), *size) if spec is PIXELS else recipe.shape_at(*size)
    return np.empty((rows, *shape), DTYPES[spec.dtype])


def fill(row: Array, pixels: Array, recipe: Recipe, spec: TensorSpec) -> None:
    if spec is PIXELS:
        row[:] = pixels
    elif row.dtype == np.float32:
        normalise(pixels, recipe, row)
    else:
        levels = normalise(pixels, recipe)
        row[:] = levels if row.dtype.kind == "f" else np.rint(levels)


def as_input(batch: Array, spec: TensorSpec) -> Array:
    """Drops the batch dimension for a model that takes a single photo without one."""
    return batch[0] if len(spec.shape) == 3 and len(batch) == 1 else batch


def normalised(photos: Array, recipe: Recipe, spec: TensorSpec) -> Array:
    """Normalises a batch that arrived as PIXELS."""
    rows, channels, *size = conform(photos, PIXELS).shape
    if channels != len(recipe.channels) or not photos.size:
        raise BadInputError(f"expected {recipe.channels} pixels, got {list(photos.shape)}")
    batch = empty_batch(rows, tuple(size), recipe, spec)
    for row, pixels in zip(batch, photos, strict=True):
        fill(row, pixels, recipe, spec)
    return as_input(batch, spec)
